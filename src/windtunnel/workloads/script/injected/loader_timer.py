"""Times a script's DataLoader without training, once a profile has its trace and the script is about to be ended.

This takes the script's own next batches, so it needs a few of them for each worker to be left in the epoch.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections import Counter, defaultdict
from typing import Any

from windtunnel.workloads.script.injected.protocol import Timing

_LEAST_WAIT = 0.05  # of a step. Workers that the steps hardly wait for are not timed
_FEWEST_TIMED_CYCLES, _ENOUGH_SECONDS = 2, 0.2  # in a cycle, each worker gives one batch


class LoaderTimer:
    """Learns from the traced steps which loader they wait for most, and how many of its batches a step takes."""

    def __init__(self, first_step: int) -> None:
        self._first_step = first_step
        # All by data set, as each epoch may have a new iterator.
        self._iterators: dict[int, weakref.ref[Any]] = {}
        self._waits: dict[int, float] = defaultdict(float)
        self._batches: Counter[int] = Counter()

    def add_batch(self, seconds: float, iterator: Any) -> None:
        if getattr(iterator, "_num_workers", 0):
            dataset = id(iterator._dataset)
            self._iterators[dataset] = weakref.ref(iterator)
            self._waits[dataset] += seconds
            self._batches[dataset] += 1

    def seconds_per_step(self, timing: Timing | None, last_step: int) -> float | None:
        """Return how long a step's batches take to load, or None if that was not measured."""
        if not self._waits or timing is None or timing.loader_wait_seconds * timing.steps_per_second < _LEAST_WAIT:
            return None
        dataset = max(self._waits, key=self._waits.__getitem__)
        if (iterator := self._iterators[dataset]()) is None:
            return None
        batches_per_step = self._batches[dataset] / (last_step - self._first_step)
        cycle_in_training = iterator._num_workers / batches_per_step / timing.steps_per_second
        seconds = _time_cycles(iterator, cycle_in_training)
        return None if seconds is None else seconds * batches_per_step / iterator._num_workers


def _time_cycles(iterator: Any, cycle_in_training: float) -> float | None:
    """Return the mean seconds of a cycle, after those that the workers may have loaded ahead."""
    ahead, timed = iterator._prefetch_factor, max(_FEWEST_TIMED_CYCLES, math.ceil(_ENOUGH_SECONDS / cycle_in_training))
    ends: list[float] = []

    def take_batches() -> None:
        with contextlib.suppress(Exception):  # the epoch has ended, or a batch that the script never asked for is bad
            for _ in range(ahead + timed):
                for _ in range(iterator._num_workers):
                    next(iterator)
                ends.append(time.perf_counter())

    # A data set may wait for the training to go on, as in reinforcement learning, so the batches may never come.
    thread = threading.Thread(target=take_batches, name="windtunnel-loader-timer", daemon=True)
    thread.start()
    thread.join(1.0 + 2 * (ahead + timed) * cycle_in_training)
    first, *later = ends[ahead - 1 :] or [0.0]
    return (later[-1] - first) / len(later) if len(later) >= _FEWEST_TIMED_CYCLES else None
