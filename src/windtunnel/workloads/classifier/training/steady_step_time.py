"""Measures how long a training step takes in steady state, and how long its DataLoader takes alone.

A loader's workers make that hard in two ways. They fetch batches ahead, which hides that they are too slow until those
are used up. And they deliver their batches at about the same time, so that only one step in that many waits for them.
"""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from windtunnel.workloads.classifier.data.loading.feeds import Feed, HostFeed
from windtunnel.workloads.classifier.training.trainer import Trainer

MOST_TIMED_STEPS = 300
_BATCHES_OF_A_SLOW_WORKER = 3  # that are timed at least
_LEAST_WAIT = 0.05  # of a step. Workers that the steps hardly wait for are not timed alone


class Timing(NamedTuple):
    step_seconds: float
    waited: float  # for the loader, in the mean step


class Steps:
    """Runs one full step for each `next`, in epochs without end."""

    def __init__(self, trainer: Trainer, feed: Feed) -> None:
        self._trainer, self._feed, self._shape = trainer, feed, trainer.shapes[0]
        self.in_epoch, self.done = trainer.shapes.count(self._shape), 0

    def __iter__(self) -> Iterator[None]:
        return self

    def __next__(self) -> None:
        self._begin_step()
        self._trainer.run_step(self._shape, self._feed)

    @property
    def waited(self) -> float:
        """The seconds that the host has waited for its loader so far."""
        return self._feed.waited if isinstance(self._feed, HostFeed) else 0.0

    def discard(self, count: int) -> None:
        """Take the batches of this many steps without training on them."""
        for _ in range(count):
            self._begin_step()
            for size in self._shape.sizes:
                self._feed.next(size)

    def make_whole(self, count: int, workers: int) -> int:
        """Round a number of steps up, so that each worker serves equally many.

        If the epoch is too short for them, skip its rest and round up to whole epochs. The wait for the first batch is
        a large part of such an epoch.
        """
        if self.done + (rounded := count + -count % workers) <= self.in_epoch:
            return rounded
        self.discard(-self.done % self.in_epoch)
        return count + -count % self.in_epoch

    def time(self, count: int) -> Timing:
        ranks, waited = self._trainer.ranks, self.waited
        ranks.wait()
        began = time.perf_counter()
        for _ in range(count):
            next(self)
        ranks.wait()
        return Timing((time.perf_counter() - began) / count, (self.waited - waited) / count)

    def _begin_step(self) -> None:
        epochs, position = divmod(self.done, self.in_epoch)
        if position == 0 and self._feed is self._trainer.feed:
            self._feed.start(self._trainer.order.epoch(epochs + 1))
        self.done += 1


def time_steady_steps(trainer: Trainer, seconds: float, fewest: int) -> tuple[Timing, int]:
    """Time about `seconds` of steps, or more if the loader needs it. Also return how many steps fit in `seconds`."""
    feed, steps = trainer.feed, Steps(trainer, trainer.feed)
    workers, ahead = (max(1, feed.loader.num_workers), feed.most_ahead) if isinstance(feed, HostFeed) else (1, 0)
    steps.time(1)  # starting the epoch is no part of a step
    guess = max(trainer.ranks.gather(steps.time(max(2, workers)).step_seconds))
    count = max(fewest, min(MOST_TIMED_STEPS, round(seconds / guess)))
    if not ahead:
        return steps.time(count), count

    # Training would not use up the batches that were fetched ahead, as workers that nearly keep up replace them.
    waited, steps_ahead = steps.waited, math.ceil(ahead / len(trainer.shapes[0].sizes))
    steps.discard(steps_ahead)
    after = steps.time(workers)
    # By now the host has waited at least as long as a worker takes for a batch, so workers that are slow have shown.
    working, timed = workers * (after.step_seconds - after.waited), count
    if any(trainer.ranks.gather(steps.waited - waited > working / 2)):
        steps.discard(steps_ahead)  # if the host stalled the first time, the workers got ahead again
        steps.time(workers)
        timed = max(count, _BATCHES_OF_A_SLOW_WORKER * workers)
    return steps.time(steps.make_whole(timed, workers)), count


def time_loader_alone(trainer: Trainer, timing: Timing, count: int) -> float | None:
    """Return the mean wait for a step's batches when nothing trains on them, over at least `count` steps.

    Return None without workers, or if training hardly waited for them.
    """
    feed, steps = trainer.feed, Steps(trainer, trainer.feed)
    if not isinstance(feed, HostFeed) or not (workers := feed.loader.num_workers):
        return None
    if not any(trainer.ranks.gather(timing.waited >= _LEAST_WAIT * timing.step_seconds)):
        return None
    steps.discard(math.ceil(feed.most_ahead / len(trainer.shapes[0].sizes)))
    timed = steps.make_whole(max(count, 2 * workers), workers)
    waited = steps.waited
    steps.discard(timed)
    return (steps.waited - waited) / timed
