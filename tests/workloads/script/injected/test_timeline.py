import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from windtunnel.workloads.script.injected.timeline import Interval, Timeline, steady_timing

STEP = Interval(1, 0.1)


def test_a_slow_step_is_set_up_before_the_steady_ones_and_a_pause_among_them():
    timing = steady_timing([STEP, STEP, Interval(1, 30.1), *[STEP] * 20, Interval(1, 2.1), *[STEP] * 20], 5.1)
    assert (timing.steps_per_second, timing.setup_seconds, timing.pause_seconds) == approx((10, 35, 2))
    assert timing.steady_steps == 40


def test_a_check_or_a_capture_is_set_up_however_late_or_short():
    timing = steady_timing([*[STEP] * 20, Interval(1, 0.2, prepared=True), STEP], 0.1)
    assert (timing.steps_per_second, timing.setup_seconds, timing.pause_seconds) == approx((10, 0.1, 0))


def test_a_burst_of_waiting_for_the_loader_is_no_pause():
    burst = [*[Interval(1, 0.01)] * 15, Interval(1, 1.45, loader_wait=1.44)]
    timing = steady_timing([STEP, STEP, *burst * 3], 1.0)
    assert (timing.steps_per_second, timing.loader_wait_seconds, timing.pause_seconds) == approx((10, 0.09, 0))


def test_batches_that_were_prefetched_during_set_up_do_not_flatter_a_starved_loader():
    starved = Interval(1, 0.1, loader_wait=0.09)
    assert steady_timing([*[Interval(1, 0.01, prefetched=True)] * 16, *[starved] * 20], 9).steps_per_second == approx(
        10
    )


def test_a_run_that_is_shorter_than_the_loaders_queue_still_has_a_rate():
    assert steady_timing([STEP._replace(prefetched=True)] * 12, 1.0).steady_steps == 6


def test_evaluation_after_most_steps_is_part_of_the_step():
    timing = steady_timing([Interval(1, 0.5, evaluated=True)] * 10, 1.0)
    assert (timing.steps_per_second, timing.pause_seconds) == approx((2, 0))


def test_a_slower_stretch_of_many_steps_is_no_pause():
    timing = steady_timing([STEP, STEP, *[Interval(1000, 1.0)] * 19, Interval(1000, 1.2)], 1.0)
    assert (timing.steady_steps, timing.pause_seconds) == (20_000, 0)


@given(step=st.floats(1e-3, 0.02), every=st.integers(60, 400), count=st.integers(1000, 2000))
def test_pauses_are_found_however_many_quick_steps_share_an_interval(step, every, count):
    """The steps are grouped as the observer groups them, in intervals of 50 ms."""
    intervals, steps, seconds = [Interval(1, step)] * 4, 0, 0.0
    for number in range(1, count + 1):
        steps, seconds = steps + 1, seconds + step + (0.25 if number % every == 0 else 0)
        if seconds >= 0.05 or number == count:
            intervals.append(Interval(steps, seconds))
            steps, seconds = 0, 0.0
    timing = steady_timing(intervals, 1.0)
    assert (timing.steps_per_second, timing.pause_seconds) == approx((1 / step, 0.25 * (count // every)))


@pytest.mark.parametrize("steps_after", [0, 1, 20])
def test_several_gaps_at_the_end_of_an_epoch_are_all_pauses(steps_after):
    """As when cuDNN autotunes for a smaller last batch, and the script then saves a checkpoint and samples."""
    quick, gap = Interval(20, 0.05), Interval(1, 0.3025)
    timing = steady_timing([STEP, STEP, *[quick] * 30, *[gap] * 6, *[quick] * steps_after], 1.0)
    assert (timing.steps_per_second, timing.pause_seconds) == approx((400, 1.8))


def test_steps_are_no_pause_because_the_gpu_hid_a_wait_for_the_loader_in_others():
    busy = Interval(20, 0.2)
    timing = steady_timing([STEP, STEP, *[busy, busy._replace(loader_wait=0.19)] * 20], 1.0)
    assert (timing.steady_steps, timing.pause_seconds) == (800, 0)


def test_a_slower_phase_of_few_steps_is_no_pause():
    timing = steady_timing([STEP, STEP, *[Interval(20, 0.05)] * 80, *[STEP] * 20], 1.0)
    assert (timing.steady_steps, timing.pause_seconds) == (1620, 0)


def test_a_long_step_in_every_few_is_no_pause():
    timing = steady_timing([STEP, STEP, *[*[STEP] * 4, Interval(1, 1.6)] * 10], 1.0)
    assert (timing.steps_per_second, timing.pause_seconds) == approx((2.5, 0))


@pytest.mark.parametrize("count", range(4))
def test_too_few_steps_have_no_rate(count):
    assert steady_timing([STEP] * count, 1.0) is None


@given(
    step=st.floats(1e-4, 10),
    extras=st.lists(st.tuples(st.floats(0, 100), st.booleans(), st.booleans()), max_size=30),
    first_step_at=st.floats(100, 1000),
)
def test_the_parts_add_up_to_the_run(step, extras, first_step_at):
    odd = [Interval(1, step + extra, evaluated=evaluated, prepared=prepared) for extra, evaluated, prepared in extras]
    intervals = [*[Interval(1, step)] * 400, *odd]
    timing = steady_timing(intervals, first_step_at)
    parts = timing.setup_seconds + (1 + len(intervals)) / timing.steps_per_second + timing.pause_seconds
    assert parts == approx(first_step_at + sum(interval.seconds for interval in intervals))


def test_on_a_gpu_an_interval_is_timed_by_events_that_are_read_without_waiting(monkeypatch):
    gpu = {"queued_until": 0.0, "now": 0.0}

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = gpu["queued_until"]

        def query(self):
            return self.at <= gpu["now"]

        def elapsed_time(self, later):
            return 1000 * (later.at - self.at)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    timeline = Timeline()
    for _ in range(5):
        gpu["queued_until"] += 0.25
        timeline.mark(Interval(1, seconds=0.001), torch.device("cuda", 0))
    gpu["now"] = 0.8
    timeline.read_finished()
    assert (timeline.steps_done, timeline.intervals) == (3, [Interval(1, 0.25)] * 2)
