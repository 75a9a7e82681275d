"""The records in which the ranks report a trial or a profile to the parent process. Unknown is None, never 0."""

from typing import Literal

from windtunnel.config.resolved import Frozen
from windtunnel.config.switches import SwitchEvidence

Status = Literal["ok", "diverged", "out_of_memory", "unsupported", "failed"]


class Epoch(Frozen):
    epoch: int  # from 1
    samples_seen: int  # so far, by all ranks
    train_loss: float | None  # None when not finite
    train_accuracy: float
    eval_loss: float | None
    accuracy: float
    seconds: float  # of training in this epoch
    eval_seconds: float
    elapsed: float  # from launch to the end of this epoch's evaluation
    lr: float  # of the epoch's last step
    loss_scale: float | None = None  # fp16 only
    skipped_steps: int = 0  # so far
    energy_joules: float | None = None  # from launch to `elapsed`


class Confusion(Frozen):
    """The confusion matrix of the last evaluation, without its zeros."""

    classes: tuple[str, ...]
    counts: tuple[dict[int, int], ...]  # counts[a][p] images of class a were predicted as class p

    @property
    def images(self) -> tuple[int, ...]:
        """How many evaluation images each class has."""
        return tuple(sum(row.values()) for row in self.counts)


class StepDown(Frozen):
    """A switch that `auto` turned on and the model could not take."""

    key: str
    reason: str


class AmpDiagnostics(Frozen):
    """The final weights on one evaluation batch, in float32 and in mixed precision."""

    quantisation_error: float | None  # mean |w - Q(w)| over the weights
    loss_ratio: float | None  # float32 loss over mixed-precision loss


class Observed(SwitchEvidence):
    """What really ran, read back from PyTorch. Counts are the first rank's, without warm-up."""

    device: str  # the GPU's name, or "cpu"
    processes: int
    backend: str | None  # "nccl" or "gloo"
    threads: int
    parameters: int
    effective_batch: int
    passes: int  # forward and backward
    skipped_steps: int  # by fp16's loss scaler
    step_downs: tuple[StepDown, ...] = ()
    amp: AmpDiagnostics | None = None
    nodes: int = 1  # `processes` counts those of all nodes
    data_parallel: int = 0  # the GPUs that nn.DataParallel used
    muon_weights: int = 0  # tensors that took orthogonalised steps


class Kernel(Frozen):
    name: str
    calls: float  # per step
    seconds: float  # per step


class StepSplit(Frozen):
    """Seconds of one step, adding up to its unprofiled time. A CPU has no copies or launch gaps."""

    data_wait: float
    copies: float | None
    compute: float
    communication: float
    launch_gaps: float | None


class StepProfile(Frozen):
    """A short run of the first rank: timed without the profiler first, then traced with it."""

    steps: int  # traced; the next three figures are totals over them
    cpu_seconds: float | None  # None where the profiler missed the CUDA calls
    cuda_seconds: float | None
    kernel_calls: int | None
    peak_cpu_bytes: int | None  # the process's peak resident size
    peak_gpu_bytes: int | None
    step_seconds: float
    split: StepSplit | None  # None where the profiler missed the kernels
    top_kernels: tuple[Kernel, ...]  # operators, on a CPU
    images_per_second: float
    ceiling_images_per_second: float  # the same step on one batch that already lies on the device
    # The most memory that one kind of operator allocated in a step. This is traffic: the peaks are above.
    operator_cpu_bytes: int | None = None
    operator_gpu_bytes: int | None = None
    loader_seconds: float | None = None  # what a step's batches take to load without training, if that was timed
