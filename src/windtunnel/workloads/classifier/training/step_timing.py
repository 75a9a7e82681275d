"""Times a few steps for `auto`, and finds how much of a step each of its switches could shorten."""

import re
import sys
from collections import Counter
from pathlib import Path

from windtunnel.config.choice import StepTiming
from windtunnel.measure.trace import Trace
from windtunnel.workloads.classifier.data.loading.feeds import HostFeed
from windtunnel.workloads.classifier.training.profiling import trace_steps
from windtunnel.workloads.classifier.training.steady_step_time import time_steady_steps
from windtunnel.workloads.classifier.training.switch_evidence import switch_evidence
from windtunnel.workloads.classifier.training.trainer import Trainer

TIMED_SECONDS, TIMED_SECONDS_WITH_LOADER, TRACED_STEPS = 0.25, 1.0, 2
_STARVED = 0.1  # if the GPU waits for data for more of a step, faster kernels would only make it wait longer
# The first that matches a kernel's name decides. What none matches, such as a matrix product, no switch shortens.
_KINDS = {
    "fixed": re.compile(r"^triton_|^nccl|multi_tensor_apply|conv_depthwise|flash|fmha|sdpa"),
    "compilable": re.compile(r"at::native|batchnorm|bn_[fb]w|pooling|[sS]oft[mM]ax"),
    "convolution": re.compile(r"conv|fprop|dgrad|wgrad|cudnn"),
}


def time_steps(trainer: Trainer, setup_seconds: float, warm_up_seconds: float, trace_path: Path) -> StepTiming:
    seconds = TIMED_SECONDS_WITH_LOADER if isinstance(trainer.feed, HostFeed) else TIMED_SECONDS
    (step_seconds, waited), _ = time_steady_steps(trainer, seconds, fewest=2)
    trace = Trace(trace_steps(trainer, TRACED_STEPS, trace_path), TRACED_STEPS, trainer.ranks.on_gpu)
    parts = step_parts(trace, step_seconds, waited, _own_kernels())
    train, seen = trainer.config.train, switch_evidence(trainer)
    idle = {
        "train.fused_kernels": train.fused_kernels and not seen.fused_layers,
        "train.compile": train.compile and not seen.compiled,
    }
    return StepTiming(
        setup_seconds=setup_seconds,
        warm_up_seconds=warm_up_seconds,
        step_seconds=step_seconds,
        convolution_seconds=parts["convolution"],
        own_kernel_seconds=parts["own"],
        compilable_seconds=parts["compilable"],
        idle=tuple(key for key, is_idle in idle.items() if is_idle),
    )


def step_parts(trace: Trace, step_seconds: float, waited: float, own_kernels: set[str]) -> dict[str, float]:
    """Return the seconds of a step by kind of kernel. Compiling also shortens the gaps between their launches."""
    split = trace.split(step_seconds, waited)
    if split is None or split.launch_gaps is None:
        return {"own": 0.0, "convolution": step_seconds, "compilable": step_seconds}
    parts: dict[str, float] = Counter()  # type: ignore[assignment]
    if split.data_wait <= _STARVED * step_seconds:
        parts["compilable"] = split.launch_gaps
        for name, seconds in trace.seconds_by_kernel().items():
            kinds = (kind for kind, pattern in _KINDS.items() if pattern.search(name))
            parts["own" if name in own_kernels else next(kinds, "fixed")] += seconds
    return parts


def _own_kernels() -> set[str]:
    """Triton names a kernel as its function."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("windtunnel.speedups.kernels.")]
    return {name for module in modules for name, value in vars(module).items() if hasattr(value, "warmup")}
