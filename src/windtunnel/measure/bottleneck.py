"""Picks the bottleneck of a profiled training step, and explains it in words.

That is usually the largest overhead. The exception is a DataLoader whose workers need most of a step for their batches.
They load while the host launches kernels, so the wait for them can be short, and a faster step would only lengthen it.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar, cast

# An overhead is the bottleneck from this share of the step; below it, removing it gains little.
_THRESHOLD = 0.2
_LEAST_GAIN = 0.05  # the share of a step that a faster loader could save, before the computation limits it
Part = TypeVar("Part", bound=str)


def find_bottleneck(
    parts: Mapping[Part, float], step_seconds: float, loader_seconds: float | None, spent_on: Callable[[Part], str]
) -> tuple[Part, str]:
    """`parts` has the seconds of "data", "compute" and the other overheads. `loader_seconds` is without training."""
    data, compute = cast(Part, "data"), cast(Part, "compute")
    found, why = max((part for part in parts if part != compute), key=parts.__getitem__), ""
    if parts[found] < min(_THRESHOLD * step_seconds, parts[compute]):
        found = compute
    loading = min(1.0, (loader_seconds or 0.0) / step_seconds)
    if found != data and loading >= max(1 - _THRESHOLD, parts[compute] / step_seconds + _LEAST_GAIN):
        found = data
        why = f" Loading alone takes {loading:.0%} of a step's time, so a faster step would mostly wait longer."
    return found, f"{parts[found] / step_seconds:.0%} of a step is spent {spent_on(found)}.{why}"
