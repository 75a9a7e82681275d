"""The timing of steps that a loader feeds, on a simulated clock."""

import random
from types import SimpleNamespace

import pytest

from windtunnel.workloads.classifier.data.loading.feeds import HostFeed
from windtunnel.workloads.classifier.data.loading.order import StepShape
from windtunnel.workloads.classifier.training import steady_step_time


class Loader(HostFeed):
    """As in a DataLoader, the workers take batches in turn, and each batch that is taken requests another."""

    def __init__(self, workers, batch_seconds, first_delays):
        self.loader, self.most_ahead = SimpleNamespace(num_workers=workers), 2 * workers
        self.batch_seconds, self.first_delays = batch_seconds, list(first_delays)
        self.now = self.waited = 0.0
        self.free_at = [0.0] * workers

    def start(self, batches):
        self.now = max(self.now, *self.free_at)  # it waits for the batches that were requested before
        self.left, self.requested, self.ready_at = batches, 0, []
        for _ in range(self.most_ahead):
            self.request()

    def request(self):
        if self.requested < self.left:
            worker = self.requested % len(self.free_at)
            self.free_at[worker] = max(self.free_at[worker], self.now) + self.batch_seconds
            self.ready_at.append(self.free_at[worker])
            self.requested += 1

    def next(self, size):
        wait = max(0.0, self.ready_at.pop(0) - self.now) + (self.first_delays.pop(0) if self.first_delays else 0.0)
        self.now, self.waited = self.now + wait, self.waited + wait
        self.request()


@pytest.fixture
def trainer_with(monkeypatch):
    def build(workers, batch_seconds, compute_seconds, steps, passes=1, first_delays=()):
        feed = Loader(workers, batch_seconds, first_delays)

        def run_step(shape, feed):
            for size in shape.sizes:
                feed.next(size)
                feed.now += compute_seconds

        monkeypatch.setattr(steady_step_time, "time", SimpleNamespace(perf_counter=lambda: feed.now))
        return SimpleNamespace(
            feed=feed,
            run_step=run_step,
            shapes=[StepShape((256,) * passes, 256 * passes)] * steps,
            order=SimpleNamespace(epoch=lambda number: steps * passes),
            ranks=SimpleNamespace(wait=lambda: None, gather=lambda own: [own]),
        )

    return build


def test_batches_that_were_fetched_during_a_slow_start_do_not_hide_slow_workers(trainer_with):
    """ResNet-50 in fp16 at batch 256 on JPEG files. The host stalls on the first batches."""
    trainer = trainer_with(8, 1.4, 0.086, steps=100, first_delays=[0.25] * 8)
    timed, _ = steady_step_time.time_steady_steps(trainer, 1.0, fewest=3)
    assert timed.step_seconds == pytest.approx(1.4 / 8)
    assert timed.waited == pytest.approx(1.4 / 8 - 0.086)


def test_slow_steps_just_before_the_timed_ones_do_not_shorten_the_wait(trainer_with):
    delays = [0.0] * 25 + [0.06] * 8  # the batches after the discarded ones
    timed, _ = steady_step_time.time_steady_steps(trainer_with(8, 1.4, 0.086, 100, first_delays=delays), 1.0, fewest=3)
    assert timed.step_seconds == pytest.approx(1.4 / 8)


@pytest.mark.parametrize("seed", range(100))
def test_a_long_epochs_step_takes_as_long_as_the_slower_of_the_workers_and_the_device(trainer_with, seed):
    draw = random.Random(seed)
    workers, passes, compute = draw.randint(1, 15), draw.randint(1, 3), 10 ** draw.uniform(-3, 0)
    loading = compute * 2 ** draw.uniform(-2, 3)
    delays = [draw.uniform(0, 2 * loading) for _ in range(draw.randint(0, 4 * workers))]
    trainer = trainer_with(workers, workers * loading, compute, 2000, passes, delays)
    timed, _ = steady_step_time.time_steady_steps(trainer, 1.0, fewest=3)
    assert timed.step_seconds == pytest.approx(passes * max(loading, compute), rel=0.01)
    assert timed.waited == pytest.approx(timed.step_seconds - passes * compute, abs=1e-9)


@pytest.mark.parametrize("steps", [1, 5, 8, 26, 33, 48, 64])
@pytest.mark.parametrize("compute", [0.086, 0.24])
def test_a_short_epochs_step_has_its_share_of_the_wait_for_the_first_batch(trainer_with, steps, compute):
    trainer = trainer_with(8, 1.4, compute, steps)
    epoch = steady_step_time.Steps(trainer, trainer.feed).time(steps).step_seconds
    assert steady_step_time.time_steady_steps(trainer, 1.0, fewest=3)[0].step_seconds == pytest.approx(epoch)


@pytest.mark.parametrize("seed", range(50))
def test_the_loader_alone_takes_its_workers_time_however_much_of_that_the_steps_hide(trainer_with, seed):
    draw = random.Random(seed)
    workers, passes, compute = draw.randint(1, 15), draw.randint(1, 3), 10 ** draw.uniform(-3, 0)
    loading = compute * draw.uniform(1.1, 3)
    trainer = trainer_with(workers, workers * loading, compute, 2000, passes)
    timed, count = steady_step_time.time_steady_steps(trainer, 1.0, fewest=3)
    assert steady_step_time.time_loader_alone(trainer, timed, count) == pytest.approx(passes * loading, rel=0.01)


@pytest.mark.parametrize("steps", [1, 5, 8, 17, 20, 33])
def test_the_loader_alone_takes_no_longer_than_training_does_in_a_short_epoch(trainer_with, steps):
    trainer = trainer_with(8, 1.4, 0.086, steps)
    timed, count = steady_step_time.time_steady_steps(trainer, 1.0, fewest=3)
    alone = steady_step_time.time_loader_alone(trainer, timed, count)
    assert timed.waited - 1e-9 <= alone <= timed.step_seconds


def test_workers_that_keep_up_are_not_timed_alone(trainer_with):
    trainer = trainer_with(8, 0.4, 0.086, 2000)
    assert steady_step_time.time_loader_alone(trainer, *steady_step_time.time_steady_steps(trainer, 1.0, 3)) is None
