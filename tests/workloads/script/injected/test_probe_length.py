"""A probe of a script whose loader workers deliver together must find the rate of its whole run."""

import time
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

from windtunnel.workloads.script.injected import probe
from windtunnel.workloads.script.injected.observer import Observer
from windtunnel.workloads.script.injected.protocol import Instructions, RunFolder
from windtunnel.workloads.script.injection import read_observations


@pytest.fixture
def probed(tmp_path, monkeypatch):
    """Probes a loop on a made-up clock, and returns its observation."""
    now = 0.0

    def end(folder, write_observation):
        write_observation()
        raise SystemExit

    monkeypatch.setattr(time, "perf_counter", lambda: now)
    monkeypatch.setattr(probe, "end", end)
    monkeypatch.setattr("multiprocessing.util.Finalize", lambda *args, **kwargs: None)

    def run(workers, batch_seconds, step_seconds, passes=1, start_seconds=0.0, setup_seconds=0.0):
        nonlocal now
        observer = Observer(Instructions(stop_after_seconds=2.0), RunFolder(tmp_path), launched_at=time.time())
        loader, loss = SimpleNamespace(_num_workers=workers, _prefetch_factor=2), torch.ones(())
        ready = [start_seconds + (1 + batch // workers) * batch_seconds for batch in range(2 * workers)]
        with pytest.raises(SystemExit):
            for batch in range(10_000):
                wait = max(0.0, ready[batch] - now)
                now += wait
                ready.append(max(ready[-workers], now) + batch_seconds)  # taking a batch orders the next of its worker
                observer.loader_returned(wait, loader, ended=False)
                now += setup_seconds if batch == 0 else 0.0
                for _ in range(passes):
                    now += step_seconds
                    observer.backward_ended((loss,), accumulates=True)
        (seen,) = read_observations(tmp_path)
        return seen

    return run


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize(
    ("workers", "batch_seconds", "step_seconds"),
    [(16, 30.0, 0.3), (8, 5.0, 0.01), (8, 5.0, 0.1), (14, 0.9, 0.002), (4, 1.5, 0.06), (1, 0.5, 0.1)],
)
def test_a_starved_loader_sets_the_rate(probed, workers, batch_seconds, step_seconds, passes):
    timing = probed(workers, batch_seconds, step_seconds, passes).timing
    seconds_of_a_step = batch_seconds / workers / passes
    assert timing.steps_per_second == approx(1 / seconds_of_a_step, rel=0.01)
    assert timing.loader_wait_seconds == approx(seconds_of_a_step - step_seconds, rel=0.02)


@pytest.mark.parametrize("too_slow", [1.5, 3, 20])
@pytest.mark.parametrize(("workers", "step_seconds"), [(2, 0.5), (8, 0.4), (16, 0.05)])
def test_a_queue_that_filled_during_set_up_does_not_hide_a_slow_loader(probed, workers, step_seconds, too_slow):
    seen = probed(workers, too_slow * workers * step_seconds, step_seconds, setup_seconds=500)
    assert seen.steps_per_second == approx(1 / step_seconds / too_slow, rel=0.1)


def test_workers_that_keep_up_do_not_lengthen_a_probe(probed):
    seen = probed(workers=16, batch_seconds=1.0, step_seconds=2.0)
    assert (seen.steps_per_second, seen.timing.steady_steps) == (approx(0.5), 6)


def test_a_slow_start_of_the_workers_lengthens_a_probe_only_to_eight_batches_of_each(probed):
    seen = probed(workers=4, batch_seconds=0.1, step_seconds=0.5, start_seconds=300)
    assert (seen.steps_per_second, seen.timing.steady_steps) == (approx(2), 32)
