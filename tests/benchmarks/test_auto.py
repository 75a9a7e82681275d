"""Which explicit choices benchmarks/auto.py sets against `auto`'s."""

import pytest

from windtunnel.workloads.classifier.auto.search import AUTOTUNING, COMPILE, KERNELS

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]


def test_every_combination_has_the_switches_that_the_user_set_on(benchmark, made_up_gpu):
    plan = benchmark("timing").plan_of(["data.name=digits", "model.name=resnet18", f"{AUTOTUNING}=true"])
    choices, timings = benchmark("auto").compare(plan, [1, 10])
    assert timings.keys() == {frozenset({AUTOTUNING, *on}) for on in ([], [KERNELS], [COMPILE], [KERNELS, COMPILE])}
    assert all(frozenset(choice.on) in timings for choice in choices)
