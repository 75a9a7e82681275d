"""Measures how fast a script's DataLoader delivers batches when nothing trains on them.

It takes the script's own next batches, so it runs at the very end of a profile.
In a cycle, each worker gives one batch.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from windtunnel.workloads.script.injected.protocol import Timing
from windtunnel.workloads.script.injected.uncounted import uncounted

_LEAST_WAIT = 0.05  # of a step. Workers that the steps hardly wait for are not timed
_FEWEST_TIMED_CYCLES, _ENOUGH_SECONDS = 2, 0.2
_SECONDS_TO_START_WORKERS = 5.0


@dataclass
class _Epoch:
    """The part of a pass over a loader that served the traced steps."""

    iterator: weakref.ref[Any]
    loader: Any  # None if it is a subclass that starts its epochs by itself
    workers: int
    prefetch_factor: int
    first_step: int
    later_steps: int = 0
    later_batches: int = 0  # that those took
    waited: float = 0.0


class LoaderTimer:
    """Learns from the traced steps which loader they wait for most, and how many of its batches a step takes."""

    def __init__(self) -> None:
        self._loaders: dict[int, DataLoader[Any]] = {}  # by the sampler, which a loader shares with its iterators
        self._epochs: list[_Epoch] = []

    def add_call(self, seconds: float, loader: Any, traced_step: int | None) -> None:
        """`loader` is a DataLoader that has started an epoch, or its iterator that has given a batch."""
        if isinstance(loader, DataLoader):
            self._loaders[id(loader._index_sampler)] = loader
        elif traced_step is not None and (workers := getattr(loader, "_num_workers", 0)):
            epoch = next((one for one in self._epochs if one.iterator() is loader), None)
            if epoch is None:
                owner = self._loaders.get(id(loader._index_sampler))
                epoch = _Epoch(weakref.ref(loader), owner, workers, loader._prefetch_factor, traced_step)
                self._epochs.append(epoch)
            epoch.later_steps = traced_step - epoch.first_step
            epoch.later_batches += epoch.later_steps > 0
            epoch.waited += seconds

    def seconds_per_step(self, timing: Timing | None) -> float | None:
        """Return how long a step's batches take to load, or None if that was not measured."""
        epoch = max((one for one in self._epochs if one.later_steps), key=lambda one: one.waited, default=None)
        if epoch is None or timing is None or timing.loader_wait_seconds * timing.steps_per_second < _LEAST_WAIT:
            return None
        batches_per_step = epoch.later_batches / epoch.later_steps
        cycle_in_training = epoch.workers / batches_per_step / timing.steps_per_second
        cycles = epoch.prefetch_factor + max(_FEWEST_TIMED_CYCLES, math.ceil(_ENOUGH_SECONDS / cycle_in_training))
        found: list[float] = []

        def measure() -> None:
            with contextlib.suppress(Exception):  # a batch that the script never asked for is bad
                found.append(batches_per_step * _seconds_per_batch(epoch, cycles))

        # A data set may wait for the training to go on, as in reinforcement learning, so the batches may never come.
        thread = threading.Thread(target=measure, name="windtunnel-loader-timer", daemon=True)
        thread.start()
        thread.join(_SECONDS_TO_START_WORKERS + 4 * cycles * cycle_in_training)
        return found[0] if found else None


def _seconds_per_batch(epoch: _Epoch, cycles: int) -> float:
    """Go on with the script's epoch, or else start another. One that is too short for steady cycles is timed whole."""
    if (iterator := epoch.iterator()) is not None and (seconds := _steady_seconds_per_batch(iterator, cycles)):
        return seconds
    with uncounted():  # the switches then leave the loader as it is
        began, iterator = time.perf_counter(), DataLoader.__iter__(epoch.loader)
    return _steady_seconds_per_batch(iterator, cycles) or (time.perf_counter() - began) / iterator._num_yielded


def _steady_seconds_per_batch(iterator: Any, cycles: int) -> float | None:
    """Leave out the cycles that the workers may have loaded ahead. Return None if too few follow them."""
    ends: list[float] = []
    with contextlib.suppress(StopIteration):
        for _ in range(cycles):
            for _ in range(iterator._num_workers):
                next(iterator)
            ends.append(time.perf_counter())
    timed = len(ends) - iterator._prefetch_factor
    return (ends[-1] - ends[-1 - timed]) / timed / iterator._num_workers if timed >= _FEWEST_TIMED_CYCLES else None
