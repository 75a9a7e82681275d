"""The record of where a script's step goes. A step is a backward pass, and unknown is None, never 0."""

from typing import Literal

from windtunnel.config.outcome import Kernel
from windtunnel.config.resolved import Frozen
from windtunnel.study.store.records import Noise

ScriptBottleneck = Literal["data", "copies", "compute", "communication", "synchronisation", "launch"]


class ScriptSplit(Frozen):
    """Seconds of one step, adding up to its unprofiled time. Only a GPU has the parts that can be None."""

    data_wait: float
    copies: float | None
    compute: float
    communication: float
    synchronisation: float | None  # idle time of the GPU that the host would fill if it did not wait for results
    launch_gaps: float | None  # the rest of its idle time


class WaitingLine(Frozen):
    """A line at which the host waits for the GPU."""

    place: str | None  # FILE:LINE, and "via FILE:LINE" if the wait is in a library that the line calls
    code: str | None
    operation: str  # such as aten::item
    calls: float  # per step
    seconds: float  # per step. The GPU works during most of a wait, so this is not what the line costs


class Advice(Frozen):
    text: str
    switches: tuple[str, ...] = ()  # KEY=VALUE, as `-S` takes them
    exec_command: str | None = None  # runs the script with those switches
    tune_command: str


class ScriptProfile(Frozen):
    """A short run of the first rank: timed without the profiler first, then traced with it."""

    format: Literal[1] = 1
    command: str
    torch_version: str
    device: str
    processes: int
    setup_seconds: float
    steps_per_second: float
    step_seconds: float
    timed_steps: int
    traced_steps: int
    losses: tuple[tuple[int, float | None], ...]  # (step, loss). A loss that is not finite is None
    peak_gpu_bytes: int | None
    peak_cpu_bytes: int | None
    loader_workers: int | None  # None without a DataLoader
    loader_seconds: float | None = None  # what a step's batches take to load without training, if that was timed
    split: ScriptSplit | None  # None where the profiler missed the kernels
    kernel_calls: float | None  # per step
    top_kernels: tuple[Kernel, ...]  # operators, on a CPU
    waiting_lines: tuple[WaitingLine, ...]  # the longest wait first
    bottleneck: ScriptBottleneck | None  # None without a split
    explanation: str
    advice: Advice
    noise: tuple[Noise, ...] = ()
    notes: tuple[str, ...] = ()
