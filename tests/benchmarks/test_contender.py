"""The turns in which benchmarks/models.py times a contender, on a made-up clock."""

from itertools import count
from types import SimpleNamespace

import pytest
import torch

WORKERS = 4


@pytest.mark.parametrize("step", [0.02, 0.04, 0.047, 0.07])
def test_a_turn_gains_nothing_from_batches_that_were_loaded_before_it(benchmark, monkeypatch, step):
    contender, clock, batch = benchmark("contender"), SimpleNamespace(now=0.0), 0.2
    monkeypatch.setattr(contender, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    def steps():
        """As with a DataLoader, each worker is asked for two batches, and for another when one is taken."""
        ready = [clock.now + batch * (1 + number // WORKERS) for number in range(2 * WORKERS)]
        for number in count():
            clock.now = max(clock.now, ready[number])
            ready.append(max(clock.now, ready[-WORKERS]) + batch)
            clock.now += step
            yield

    turns = contender.Turns(steps, WORKERS)
    for _ in range(3):
        clock.now += 5  # the other contenders' turns
        assert turns.take(0.5) == pytest.approx(max(step, batch / WORKERS))
