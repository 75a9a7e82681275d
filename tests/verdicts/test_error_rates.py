"""Simulated studies through the real decisions. benchmarks/error_rates.py prints the same rates."""

import runpy
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from builders import make_plan, make_trial, make_variant

from windtunnel.config.params import Params
from windtunnel.study.verdicts.rounds import next_round
from windtunnel.study.verdicts.summarise import summarise

rates = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "error_rates.py")))


@pytest.mark.parametrize("repeats", [3, 5, None], ids=["3", "5", "auto"])
@pytest.mark.parametrize("name", rates.IDENTICAL)
def test_identical_variants_rarely_have_a_winner(name, repeats):
    assert rates.false_winners(rates.IDENTICAL[name], repeats, studies=2000) <= 0.065


@pytest.mark.parametrize("repeats", [3, None], ids=["3", "auto"])
def test_drift_names_no_winner_wherever_the_reference_is_listed(repeats):
    world = rates.World(drift=0.01, noise=0.005, reference="f")
    assert rates.false_winners(world, repeats, studies=300) <= 0.065


def test_a_ten_percent_gain_is_found():
    assert rates.share_called("faster", rates.World(gain=1.1), 5, studies=2000) >= 0.85


def test_a_harmless_switch_is_kept_at_the_default_settings():
    assert rates.share_called("kept", rates.World(), Params().repeats, studies=2000) >= 0.80


def test_a_loss_just_past_the_limit_is_rarely_kept():
    assert rates.share_called("kept", rates.World(loss=0.01001), 3, studies=2000) <= 0.065


def test_the_simulation_decides_as_a_real_study_does():
    world, random = rates.World(gain=1.06), Random(0)
    variants = {name: make_variant(name, {"train.epochs": 1}) for name in rates.NAMES}
    plan = make_plan(list(variants.values()), params=Params(repeats="auto"))
    for expected in rates.verdicts(world, None, 10):
        table, trials, seed = rates.simulate(world, None, random), [], 0
        while names := next_round(plan, trials):
            runs = [table[name][seed] for name in names]
            trials += [make_trial(variants[r.variant], seed, r.seconds, r.accuracy) for r in runs]
            seed += 1
        assert len(trials) == sum(map(len, table.values()))
        found = summarise(plan, trials).variants[1:]
        assert [(v.time_verdict, v.accuracy_verdict) for v in found] == expected
