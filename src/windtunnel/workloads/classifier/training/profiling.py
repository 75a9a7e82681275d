"""Profiles a training step with torch.profiler, to show where its time goes.

The profiler slows its process for good, so all timing is done before it starts.
"""

import gzip
import json
import resource
from pathlib import Path

from torch.profiler import ProfilerActivity, profile, record_function

from windtunnel.config.outcome import StepProfile
from windtunnel.measure.trace import TRACED, Trace, since_steps_began
from windtunnel.workloads.classifier.data.loading.feeds import FixedFeed
from windtunnel.workloads.classifier.training.steady_step_time import Steps, time_loader_alone, time_steady_steps
from windtunnel.workloads.classifier.training.trainer import Trainer

TIMED_SECONDS, MOST_TRACED_STEPS = 1.0, 10


def profile_steps(trainer: Trainer, trace_path: Path) -> StepProfile:
    """Time and trace a few steps after the warm-up. The first rank keeps its trace."""
    shape, ranks = trainer.shapes[0], trainer.ranks
    timing, count = time_steady_steps(trainer, TIMED_SECONDS, fewest=3)
    step_seconds, waited = timing
    peak_gpu = trainer.peak_gpu_bytes()
    peak_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    loader_seconds = time_loader_alone(trainer, timing, count)
    ceiling_seconds = _ceiling(trainer, count)

    traced = min(count, MOST_TRACED_STEPS)
    trace = Trace(trace_steps(trainer, traced, trace_path), traced, ranks.on_gpu)
    operator_cpu, operator_gpu = _operator_bytes(trainer)
    return StepProfile(
        steps=traced,
        cpu_seconds=trace.cpu_seconds(),
        cuda_seconds=trace.cuda_seconds(),
        kernel_calls=trace.kernel_calls(),
        peak_cpu_bytes=peak_cpu,
        peak_gpu_bytes=peak_gpu,
        step_seconds=step_seconds,
        split=trace.split(step_seconds, waited),
        top_kernels=trace.top_kernels(),
        images_per_second=shape.samples / step_seconds,
        ceiling_images_per_second=shape.samples / ceiling_seconds,
        operator_cpu_bytes=operator_cpu,
        operator_gpu_bytes=operator_gpu,
        loader_seconds=loader_seconds,
    )


def _ceiling(trainer: Trainer, count: int) -> float:
    """Time a step on a batch that is already on the device, which no faster loader could beat."""
    shape = trainer.shapes[0]
    trainer.feed.start(trainer.order.rehearsal(shape))
    fixed = FixedFeed([trainer.feed.next(size) for size in shape.sizes])
    trainer.prepare(shape, fixed)
    return Steps(trainer, fixed).time(count).step_seconds


def _activities(trainer: Trainer) -> list[ProfilerActivity]:
    return [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if trainer.ranks.on_gpu else [])]


def _operator_bytes(trainer: Trainer) -> tuple[int | None, int | None]:
    """Return the most that one kind of operator allocates in a step, on the host and on the GPU.

    Recording allocations slows a step, so this takes a trace of its own.
    """
    if trainer.graph is not None:  # a replay runs no operator
        return None, None
    steps = Steps(trainer, trainer.feed)
    steps.time(1)
    with profile(activities=_activities(trainer), profile_memory=True) as profiler:
        next(steps)
    operators = [row for row in profiler.key_averages() if not row.key.startswith("[")]  # not [memory], the rest
    host = max([0, *(row.self_cpu_memory_usage for row in operators)])
    device = max([0, *(row.self_device_memory_usage for row in operators)])
    return host, device or None  # a step on a GPU allocates, so 0 would mean that it went unseen


def trace_steps(trainer: Trainer, count: int, path: Path) -> list[dict]:
    steps = Steps(trainer, trainer.feed)
    steps.time(1)  # starting the epoch is no part of a step
    with profile(activities=_activities(trainer)) as profiler:
        if trainer.ranks.backend:
            trainer.ranks.wait()  # or waiting for another rank's profiler to start would count as communication
        with record_function(TRACED):
            for _ in range(count):
                next(steps)
    plain = path.with_name(f"trace-{trainer.ranks.rank}.json")
    profiler.export_chrome_trace(str(plain))
    content = plain.read_bytes()
    plain.unlink()
    if trainer.ranks.rank == 0:
        path.write_bytes(gzip.compress(content, 5))
    events = json.loads(content)["traceEvents"]
    return since_steps_began(events) if trainer.ranks.backend else events
