"""What a launch and its ranks tell each other, through files in one folder.

The launch writes JOB. The first rank appends to EVENTS while it runs, and writes OUTCOME and WEIGHTS or TRACE at its
end. A rank that fails writes a `Failure`. Both sides import this module, so it imports no torch.
"""

import json
from pathlib import Path
from typing import Literal

from pydantic import JsonValue

from windtunnel.config.outcome import Epoch, Status, StepDown
from windtunnel.config.resolved import Frozen, LaunchConfig

JOB = "job.json"
EVENTS = "events.jsonl"
OUTCOME = "outcome.json"
WEIGHTS = "model.safetensors"
TRACE = "trace.json.gz"
STOP = "stop"

Backend = Literal["nccl", "gloo"]


class Checkpointing(Frozen):
    folder: Path  # of this trial's checkpoints
    seconds: float | Literal["auto"]  # between them
    stop: Path  # when this file appears, the ranks write a checkpoint and end


class Program(Frozen):
    """All that a launch needs to know about what it runs. Other nodes are sent a copy."""

    title: str  # for other nodes' messages, such as "train, seed 0"
    script: Path  # what each rank runs, given the launch's folder and device; absolute, or relative to this package
    job: dict[str, JsonValue]  # the script's input, which the launch writes to JOB and does not read
    launch: LaunchConfig
    backend: Backend | None = None  # None: one process, no process group
    environment: dict[str, str] = {}  # variables that the ranks get besides the user's
    secret_variables: tuple[str, ...] = ()  # the user's variables that other nodes are sent, and that logs hide
    compile_cache: Path | None = None  # torch.compile's folder; None gives the launch an empty one
    kernel_cache: Path | None = None  # Triton's folder; None puts it inside the compile cache
    shared_files: tuple[Path, ...] = ()  # what every node must be able to see
    # Names a function(job, machine, project), as "module:function". It returns a digest of the code that the job would
    # run on the calling node, which must be the same on every node.
    code_digest: str | None = None
    hang_seconds: float = 900.0
    checkpointing: Checkpointing | None = None
    epochs: int = 0  # how many a whole run reports
    writes_outcome: bool = True

    def write_job(self, folder: Path, launched: float) -> None:
        """Write the script's input, with the launch's start on the monotonic clock, which a node's processes share."""
        (folder / JOB).write_text(json.dumps(self.job | {"launched": launched}))


class Resumption(Frozen):
    """Says that the ranks carried on from a checkpoint."""

    count: int
    seconds: float  # of the earlier launches, up to the checkpoint


class Event(Frozen):
    """A line of the first rank's events file. One field is set, or none: then it is only a sign of life."""

    cards: tuple[str, ...] | None = None  # the UUID of each rank's GPU
    progress: float | None = None
    epoch: Epoch | None = None
    resumption: Resumption | None = None
    is_set_up: bool = False  # in a launch that only times a few steps
    notice: str | None = None


class Failure(Frozen):
    """Why a rank, or the whole launch, failed."""

    status: Status
    error: str
    at: float = 0.0  # on the wall clock, which nodes share: the first failure is the cause of the others
    step_down: StepDown | None = None  # the switch that does not work with the model
