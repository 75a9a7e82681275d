"""What a launch and its ranks tell each other, through files in one folder. No torch is imported here."""

from pathlib import Path
from typing import Literal

from windtunnel.config.outcome import Epoch, Observed, Status, StepDown
from windtunnel.config.resolved import Config, Frozen, ModelConfig

JOB, EVENTS, OUTCOME, WEIGHTS, TRACE = (
    "job.json",
    "events.jsonl",
    "outcome.json",
    "model.safetensors",
    "trace.json.gz",
)


Task = Literal["train", "profile", "rehearse"]  # a rehearsal stops after the warm-up


class Job(Frozen):
    task: Task
    config: Config  # with any step down applied
    seed: int
    dataset: Path
    model: ModelConfig  # located, as `build_model` takes it
    backend: Literal["nccl", "gloo"] | None  # None: one process, no process group
    address: str | None = None  # launch.address
    launched: float = 0.0  # on the monotonic clock, which all of a machine's processes share


class Event(Frozen):
    """A line of the first rank's events file. One field is set."""

    cards: tuple[str, ...] | None = None  # the UUID of each rank's GPU
    progress: float | None = None
    epoch: Epoch | None = None


class Outcome(Frozen):
    """A training run that came to its end, or diverged."""

    status: Status
    error: str | None
    observed: Observed
    accuracy: float | None
    macro_f1: float | None
    eval_samples: int
    optimizer_steps: int
    setup_seconds: float
    compile_seconds: float | None
    peak_gpu_bytes: int | None
    weights_sha256: str | None


class Failure(Frozen):
    status: Status
    error: str
    at: float = 0.0  # on the monotonic clock: the first failure is the cause of the others
    step_down: StepDown | None = None  # the switch that the model could not take


class CannotUse(Exception):
    """The model does not work with a switch. The launch starts all ranks again without it, if it was `auto`."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key} can't work with this model: {reason}. Set {key}=false, or auto.")
        self.step_down = StepDown(key=key, reason=reason)
