"""Reads torch.profiler's trace, and splits a step's time into data wait, copies, compute, communication and gaps.

It reads the trace and not the profiler's tables, because there each kernel is one event and none is counted twice.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from windtunnel.config.outcome import Kernel, StepSplit

TOP_KERNELS = 10
TRACED = "traced steps"  # the label of the profiler's range around them


class Span(NamedTuple):
    start: float  # seconds
    end: float
    name: str
    category: str
    thread: object


def covered(spans: Iterable[Span]) -> float:
    """Return the seconds during which at least one of the spans ran."""
    total, reached = 0.0, float("-inf")
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0.0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total


def since_steps_began(events: list[dict]) -> list[dict]:
    """Drop the events from before the traced steps."""
    began = min(event["ts"] for event in events if event.get("name") == TRACED)
    return [event for event in events if event.get("ts", 0) >= began]


class Trace:
    """The trace of `steps` steps. If one from a GPU has no kernels, CUPTI failed, and the kernels' figures are None."""

    def __init__(self, events: list[dict], steps: int, on_gpu: bool) -> None:
        self.steps, self.on_gpu = steps, on_gpu
        timed = [event for event in events if event.get("ph") == "X"]
        first = min((event["ts"] for event in timed), default=0)
        self.spans = [
            Span(
                (e["ts"] - first) / 1e6,
                (e["ts"] - first + e["dur"]) / 1e6,
                e["name"],
                e.get("cat", ""),
                e["tid"],
            )
            for e in timed
        ]

    def cpu_seconds(self) -> float | None:
        """Return the time of all threads in operators and CUDA calls, without the final wait for the device."""
        if self.on_gpu and not self._of("cuda_runtime", "cuda_driver"):
            return None
        host = self._of("cpu_op", "cuda_runtime", "cuda_driver")
        return sum(map(covered, _by_thread(span for span in host if span.name != "cudaDeviceSynchronize")))

    def cuda_seconds(self) -> float | None:
        spans = self._of("kernel", "gpu_memcpy", "gpu_memset")
        return sum(span.end - span.start for span in spans) if self._of("kernel") else None

    def kernel_calls(self) -> int | None:
        return len(self._of("kernel")) or None

    def seconds_by_kernel(self) -> dict[str, float]:
        """Return each kernel's seconds in a step, by its name."""
        seconds: dict[str, float] = defaultdict(float)
        for span in self._of("kernel"):
            seconds[span.name] += (span.end - span.start) / self.steps
        return seconds

    def top_kernels(self) -> tuple[Kernel, ...]:
        """Return the kernels that took longest. On a CPU they are operators, ranked by their self time."""
        own: dict[str, list[float]] = defaultdict(list)
        if self.on_gpu:
            for span in self._of("kernel"):
                own[span.name].append(span.end - span.start)
        else:
            for thread in _by_thread(self._of("cpu_op")):
                for name, seconds in _self_times(thread):
                    own[name].append(seconds)
        ranked = sorted(own.items(), key=lambda item: -sum(item[1]))[:TOP_KERNELS]
        return tuple(Kernel(name=name, calls=len(t) / self.steps, seconds=sum(t) / self.steps) for name, t in ranked)

    def split(self, step_seconds: float, waited: float) -> StepSplit | None:
        """Split a step that was timed without the profiler, in which the host waited `waited` seconds for its loader.

        The profiler slows the host but hardly the device, so only the device's busy time is taken from the trace.
        Copies and communication count where no computation hides them.
        """
        if not self.on_gpu:
            work = [span for span in self._of("cpu_op") if span.name.startswith("aten::")]
            exposed = (covered(work + self._collectives()) - covered(work)) / self.steps
            wait = min(waited, step_seconds)
            communication = min(max(exposed, 0.0), step_seconds - wait)
            rest = step_seconds - wait - communication
            return StepSplit(data_wait=wait, copies=None, compute=rest, communication=communication, launch_gaps=None)
        if not self._of("kernel"):
            return None
        copies = [span for span in self._of("gpu_memcpy") if "DtoD" not in span.name and "PtoP" not in span.name]
        transfers = {*copies, *self._collectives()}
        work = [span for span in self._of("kernel", "gpu_memset", "gpu_memcpy") if span not in transfers]
        compute = covered(work) / self.steps
        with_copies = covered(work + copies) / self.steps
        busy = covered(work + copies + self._collectives()) / self.steps
        scale = min(1.0, step_seconds / busy) if busy else 1.0  # the traced steps may be slower than the timed one
        idle = max(step_seconds - busy, 0.0)
        return StepSplit(
            data_wait=min(waited, idle),
            copies=(with_copies - compute) * scale,
            compute=compute * scale,
            communication=(busy - with_copies) * scale,
            launch_gaps=idle - min(waited, idle),
        )

    def _of(self, *categories: str) -> list[Span]:
        return [span for span in self.spans if span.category in categories]

    def _collectives(self) -> list[Span]:
        nccl = [span for span in self._of("kernel") if span.name.startswith("nccl")]
        between_gpus = [span for span in self._of("gpu_memcpy") if "PtoP" in span.name]  # DataParallel's
        return nccl + between_gpus + [span for span in self._of("user_annotation") if span.name.startswith("gloo:")]


def _by_thread(spans: Iterable[Span]) -> list[list[Span]]:
    threads = defaultdict(list)
    for span in spans:
        threads[span.thread].append(span)
    return list(threads.values())


def _self_times(thread: list[Span]) -> list[tuple[str, float]]:
    """Return each span's name and its duration without the spans that it contains."""
    spans = sorted(thread, key=lambda span: (span.start, -span.end))
    own = [span.end - span.start for span in spans]
    parents: list[int] = []
    for index, span in enumerate(spans):
        while parents and spans[parents[-1]].end <= span.start:
            parents.pop()
        if parents:
            own[parents[-1]] -= span.end - span.start
        parents.append(index)
    return [(span.name, max(seconds, 0.0)) for span, seconds in zip(spans, own, strict=True)]
