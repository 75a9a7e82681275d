"""Times a script's steps without making the host wait for the GPU, and tells steady steps from warm-up and pauses.

The host runs ahead of the GPU, so its own clock says when a step was launched, not when it ran. A mark therefore also
records a CUDA event, which is read later, once the GPU has passed it. The time between two marks is an `Interval`.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from windtunnel.workloads.script.injected.protocol import Timing

WARM_UP_STEPS = 3
_FEWEST_STEADY_STEPS = 2
# A gap is a pause if it is this many times longer than nine steps in ten, and not shorter than a hiccup of the host.
_PAUSE_FACTOR, _SHORTEST_PAUSE = 5.0, 0.05
_NEIGHBOURS = 21  # the intervals around one, and itself


class Interval(NamedTuple):
    steps: int
    seconds: float
    loader_wait: float = 0.0
    evaluated: bool = False  # a module was put into evaluation mode, or a loader was read as in an evaluation
    prepared: bool = False  # a switch ran a check or a capture, or the script captured a CUDA graph
    prefetched: bool = False  # it used batches that a loader's workers may have made during set-up
    batches: int = 0  # that came from a loader's workers
    workers: int = 0  # of that loader
    epoch_start: float = 0.0  # the part of `loader_wait` that was for a new epoch's first batch, after an evaluation
    check_seconds: float = 0.0  # the part of `seconds` that the switches' checks and captures took


class _Mark(NamedTuple):
    interval: Interval  # that ends here, by the host's clock
    event: Any
    previous_event: Any


class Timeline:
    def __init__(self) -> None:
        self.intervals: list[Interval] = []  # from the end of the first step
        self.steps_done = 0  # that the GPU is known to have finished
        self._pending: deque[_Mark] = deque()
        self._last_event: Any = None
        self._last_device: torch.device | None = None

    def mark(self, interval: Interval, device: torch.device) -> None:
        """End an interval, whose seconds are the host's. The first call ends the first step."""
        self.read_finished()
        event = None
        if device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(device))
        self._pending.append(_Mark(interval, event, self._last_event if device == self._last_device else None))
        self._last_event, self._last_device = event, device

    def read_finished(self, patience: float = 0.0) -> None:
        """Read the marks that the GPU has passed. The wait is limited, because a GPU hangs if another rank has died."""
        deadline = time.perf_counter() + patience
        while self._pending:
            interval, event, previous = self._pending[0]
            if event is not None and not event.query():
                if time.perf_counter() >= deadline:
                    return
                time.sleep(0.001)
                continue
            if previous is not None and previous.query():
                interval = interval._replace(seconds=previous.elapsed_time(event) / 1000)
            if self.steps_done:
                self.intervals.append(interval)
            self.steps_done += interval.steps
            self._pending.popleft()


def steady_timing(intervals: Sequence[Interval], first_step_at: float) -> Timing | None:
    """Summarise the intervals that followed a first step, which ended `first_step_at` seconds after the launch."""
    steady, pauses = steady_and_pauses(intervals)
    steady = _whole_cycles(steady)
    steady_steps = sum(interval.steps for interval in steady)
    steady_seconds = sum(interval.seconds for interval in steady)
    if steady_steps < _FEWEST_STEADY_STEPS or not steady_seconds:
        return None
    step_seconds = steady_seconds / steady_steps
    loader_wait = sum(interval.loader_wait for interval in steady) / steady_steps
    pause_seconds = sum(
        one.seconds - one.check_seconds - one.steps * step_seconds - max(0.0, one.epoch_start - loader_wait)
        for one in pauses
    )
    pause_seconds = max(0.0, pause_seconds)
    epoch_start = _epoch_start_per_step(intervals, loader_wait) if evaluation_is_a_pause(intervals) else None
    step_seconds, loader_wait = step_seconds + (epoch_start or 0.0), loader_wait + (epoch_start or 0.0)
    elapsed = first_step_at + sum(interval.seconds for interval in intervals)
    steps = 1 + sum(interval.steps for interval in intervals)
    return Timing(
        steps_per_second=1 / step_seconds,
        setup_seconds=max(0.0, elapsed - pause_seconds - steps * step_seconds),
        pause_seconds=pause_seconds,
        steady_steps=steady_steps,
        loader_wait_seconds=loader_wait,
        epoch_start_seconds=epoch_start,
    )


def evaluation_is_a_pause(intervals: Sequence[Interval]) -> bool:
    """Evaluation that follows most steps is part of the step."""
    return 2 * sum(one.steps for one in intervals if one.evaluated) < sum(one.steps for one in intervals)


def _epoch_start_per_step(intervals: Sequence[Interval], usual_wait: float) -> float | None:
    """Spread the extra wait at the start of each epoch over the steps of the epochs that have ended."""
    steps_before = accumulate(interval.steps for interval in intervals)
    starts = [(one.epoch_start, steps) for one, steps in zip(intervals, steps_before, strict=True) if one.epoch_start]
    return sum(max(0.0, wait - usual_wait) for wait, _ in starts) / starts[-1][1] if starts else None


def steady_and_pauses(intervals: Sequence[Interval]) -> tuple[list[Interval], list[Interval]]:
    """Pick the steady intervals and the pauses. The others are set-up.

    A wait for the loader is never a pause: workers deliver their batches in bursts, so one step in many may carry all
    of a starved loader's delay.
    """
    candidates, pauses = _after_warm_up(intervals)
    if not candidates:
        return [], []
    usual = _usual_step_seconds(candidates)
    steady: list[Interval] = []
    for interval in candidates:
        if not _holds_a_long_gap(interval, usual):
            steady.append(interval)
        elif steady:  # a long step before any steady one is still warm-up
            pauses.append(interval)
    return steady, pauses


def _holds_a_long_gap(interval: Interval, step_seconds: float) -> bool:
    excess = interval.seconds - interval.loader_wait - interval.steps * step_seconds
    return excess >= max(_PAUSE_FACTOR * step_seconds, interval.steps * step_seconds, _SHORTEST_PAUSE)


def _usual_step_seconds(intervals: Sequence[Interval]) -> float:
    """Return a time that nine steps in ten stay within, without their waits for the loader.

    Quick steps share an interval, so gaps after a few steps in a hundred can lengthen more than one interval in ten.
    """
    rank, gaps = int(0.9 * (len(intervals) - 1)), _count_gaps(intervals)
    if 10 * gaps <= sum(interval.steps for interval in intervals):
        rank = min(rank, len(intervals) - 1 - gaps)
    return sorted((interval.seconds - interval.loader_wait) / interval.steps for interval in intervals)[rank]


def _count_gaps(intervals: Sequence[Interval]) -> int:
    """Count the intervals that stand out from their neighbours' lower quartile. Those of a slower phase do not."""
    # These include the waits for the loader, during which a GPU may still have been working.
    step_seconds = [interval.seconds / interval.steps for interval in intervals]
    gaps = 0
    for place, interval in enumerate(intervals):
        first = max(0, min(place - _NEIGHBOURS // 2, len(intervals) - _NEIGHBOURS))
        nearby = sorted(step_seconds[first : first + _NEIGHBOURS])
        gaps += _holds_a_long_gap(interval, nearby[len(nearby) // 4])
    return gaps


def steps_per_cycle(steady: Sequence[Interval]) -> int:
    """Return in how many steps each of the loader's workers gives one batch. A batch may serve several steps."""
    batches = sum(interval.batches for interval in steady)
    if not batches:
        return 1
    steps_per_batch = round(sum(interval.steps for interval in steady) / batches)
    return max(interval.workers for interval in steady) * max(1, steps_per_batch)


def _whole_cycles(steady: list[Interval]) -> list[Interval]:
    """Leave out the first few intervals, so that the rest come closest to a whole number of the workers' cycles.

    A starved loader makes one step of each cycle wait, so part of a cycle would have too much waiting or none.
    """
    cycles, extra = divmod(sum(interval.steps for interval in steady), steps_per_cycle(steady))
    if not cycles:
        return steady
    steps_before = [0, *accumulate(interval.steps for interval in steady[:-1])]
    return steady[min(range(len(steady)), key=lambda first: abs(steps_before[first] - extra)) :]


def _after_warm_up(intervals: Sequence[Interval]) -> tuple[list[Interval], list[Interval]]:
    """Leave out the first steps, and those with checks and captures. Return the others, and the evaluations apart.

    A loader's workers fill their queue during set-up, so even a starved loader delivers those batches at once. The
    steps that use them would flatter a short run, and are left out too, as far as half of the steps remain.
    """
    evaluates_seldom = evaluation_is_a_pause(intervals)
    spare = sum(interval.steps for interval in intervals) // 2
    kept, evaluations, steps, prefetched = [], [], 1, False
    for interval in intervals:
        prefetched = interval.prefetched or (prefetched and not interval.batches)  # a batch may serve several steps
        is_evaluation = interval.evaluated and evaluates_seldom
        if steps < WARM_UP_STEPS or (interval.prepared and not (is_evaluation and interval.check_seconds)):
            spare -= interval.steps
        elif is_evaluation:
            evaluations.append(interval)
            spare -= interval.steps
        elif prefetched and interval.steps <= spare:
            spare -= interval.steps
        else:
            kept.append(interval)
            if prefetched:  # leaving out only the shorter intervals that follow would keep too many waits, or too few
                spare = 0
        steps += interval.steps
    return kept, evaluations
