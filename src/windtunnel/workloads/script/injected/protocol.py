"""What the parent process and the injected code tell each other, as JSON files in one folder for each run.

Both sides import this module, so it needs only the standard library. Unknown is None, never 0.
"""

from __future__ import annotations

import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "WINDTUNNEL_OBSERVATIONS"  # boot/sitecustomize.py repeats this name, and that of `stop`
# Marks in the profiler's trace. What precedes one of the first two, back to the one before, is a step or a pause.
STEP_ENDED, PAUSE_ENDED = "end of a step", "end of a pause"
WAITED_AT = "waited for the GPU at "  # and the place. It follows the wait
_GRACE_SECONDS = 3.0  # for the other ranks to write their observations, once one has ended a probe


@dataclass(frozen=True)
class Instructions:
    switches: dict[str, Any] = field(default_factory=dict)  # only those that are on, by name without "train."
    seed: int | None = None  # None leaves the random number generators alone
    stop_after_seconds: float | None = None  # a probe: exit with status 0 after this long of steady steps
    stop_after_steps: int | None = None  # the same after this many steps. Whichever comes first ends the probe
    profile: bool = False  # at the end of the probe, trace a few more steps before exiting

    @property
    def is_probe(self) -> bool:
        return self.stop_after_seconds is not None or self.stop_after_steps is not None


@dataclass(frozen=True)
class SwitchResult:
    name: str
    acted: bool
    detail: str  # the proof that it acted, or why it was dropped or idle
    dropped: bool = False


@dataclass(frozen=True)
class Timing:
    """From launch to the last step, a run takes `setup_seconds + steps / steps_per_second + pause_seconds`."""

    steps_per_second: float  # steady: without warm-up and pauses, and by the GPU's clock where there is one
    setup_seconds: float  # imports, data, and what warm-up, compilation and the switches' checks added to the steps
    pause_seconds: float  # evaluation, checkpoints and other rare, long gaps between steps
    steady_steps: int  # that the rate was measured over
    loader_wait_seconds: float  # that the host spent in a DataLoader, for each steady step
    # The part of that, and of a step, that is the wait for an epoch's first batch after an evaluation, if one was seen.
    epoch_start_seconds: float | None = None


@dataclass(frozen=True)
class Observation:
    """What one process did. A step is a backward pass."""

    torch_version: str
    rank: int = 0
    device: str | None = None  # the GPU's name, or the type of another device, such as "cpu"
    on_gpu: bool = False
    steps: int = 0
    optimizer_steps: int | None = None  # of all optimisers together
    first_step_at: float | None = None  # when it ended, in seconds since launch
    last_step_at: float | None = None
    timing: Timing | None = None  # None if there were too few steps
    losses: tuple[tuple[int, float | None], ...] = ()  # (step, loss), thinned out. A loss that is not finite is None
    peak_gpu_bytes: int | None = None  # allocated by tensors, on the fullest GPU
    peak_cpu_bytes: int | None = None
    loader_workers: int | None = None  # of the DataLoader that gave the most batches; None without one
    loader_seconds: float | None = None  # in a profile: what a step's batches take to load, without training
    operators: dict[str, int] = field(default_factory=dict)  # in a probe: autograd's nodes in the first step, counted
    seeding: str | None = None  # a sentence on how the seed was applied
    switches: tuple[SwitchResult, ...] = ()
    traced_steps: int = 0  # in `RunFolder.trace`
    waiting_lines: dict[str, str] = field(default_factory=dict)  # the code at each place that the trace's marks name
    stopped: bool = False  # a probe ended the script
    complete: bool = True  # False if the process was killed or observing failed: the rest is then out of date
    problems: tuple[str, ...] = ()  # what the injected code could not do, and why

    @property
    def steps_per_second(self) -> float | None:
        return self.timing.steps_per_second if self.timing else None

    @classmethod
    def from_json(cls, text: str) -> Observation:
        fields = json.loads(text)
        fields["timing"] = Timing(**fields["timing"]) if fields["timing"] else None
        fields["losses"] = tuple(tuple(point) for point in fields["losses"])
        fields["switches"] = tuple(SwitchResult(**result) for result in fields["switches"])
        fields["problems"] = tuple(fields["problems"])
        return cls(**fields)


class RunFolder:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.trace = path / "trace.json"
        self.stop = path / "stop"  # once it exists, every process of a probe exits
        self._instructions = path / "instructions.json"

    def write_instructions(self, instructions: Instructions) -> None:
        """Write them just before the launch, because the observations' times count from now."""
        self._instructions.write_text(json.dumps({"launched_at": time.time(), **asdict(instructions)}))

    def read_instructions(self) -> tuple[Instructions, float]:
        """Return the instructions, and the `time.time()` of the launch."""
        fields = json.loads(self._instructions.read_text())
        launched_at = fields.pop("launched_at")
        return Instructions(**fields), launched_at

    def write_observation(self, observation: Observation) -> None:
        """Replace this process's observation. All processes that took no step share one file."""
        draft = self.path / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(asdict(observation)))
        partial = self.path / f"{os.getpid()}.partial"
        if not observation.steps:
            draft.replace(self.path / "idle.observation")
        elif observation.complete:
            draft.replace(partial)
            partial.replace(partial.with_suffix(".observation"))
        else:
            draft.replace(partial)

    def read_observations(self) -> list[Observation]:
        paths = [*self.path.glob("*.observation"), *self.path.glob("*.partial")]
        return [Observation.from_json(path.read_text()) for path in paths]

    def probe_has_ended(self) -> bool:
        """Return whether a rank has ended the probe, and the others have had their chance to write."""
        if not self.stop.exists():
            return False
        return not any(self.path.glob("*.partial")) or time.time() - self.stop.stat().st_mtime > _GRACE_SECONDS
