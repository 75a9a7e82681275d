"""The figures of benchmarks/scripts.py, from results that are made up."""

import math
import runpy
from datetime import datetime

import pytest
from builders import make_trial, make_variant
from programs import ROOT
from scipy import stats

from windtunnel.study.store.records import Origin


@pytest.fixture(scope="module")
def benchmark():
    return runpy.run_path(str(ROOT / "benchmarks/scripts.py"))


def test_the_interval_of_a_geometric_mean_is_welchs(benchmark):
    first, second = [2.0, 2.4, 2.1], [3.0, 5.0, 4.0, 4.4]
    # The sum of two means of logarithms is a difference, with one sign turned.
    welch = stats.ttest_ind([math.log(r) for r in first], [-math.log(r) for r in second], equal_var=False)
    low, high = (math.exp(bound / 2) for bound in welch.confidence_interval())
    assert benchmark["geometric_mean"]([first, second]) == f"{math.sqrt(low * high):.2f}x ({low:.2f} to {high:.2f})"


def test_the_table_has_the_latest_results_counts_no_gain_as_one_and_shows_what_is_missing(benchmark):
    def result(script, ratios, remark=""):
        rounds = {"steps_per_second": ratios, "total_time": ratios}
        return benchmark["Result"](script=script, contender="tune", hardware="GPU", remark=remark, **rounds)

    results = [result("a", [9, 9]), result("a", [4, 4]), result("b", benchmark["UNCHANGED"]), result("c", [], "failed")]
    lines = [" ".join(line.split()) for line in benchmark["table"](results, ["a", "b", "c", "d"])]
    assert {"a 4.00x 4.00x", "c - - failed", "geometric mean 2.00x 2.00x of 2 of the 4 scripts"} <= set(lines)


def test_compiling_is_compared_with_the_last_run_as_written_and_never_with_an_earlier_commands(benchmark):
    def at(minute):
        return f"2026-01-01T12:{minute}:00+00:00"

    def trial(name, seed, minute):
        origin = Origin(started=at(minute), sitting="one", study="tune", overrides={})
        return make_trial(make_variant(name), seed, origin=origin)

    trials = [trial("as-written", 0, 10), trial("as-written", 2, 14), trial("as-written", 1, 12), trial("tuned", 2, 15)]
    assert benchmark["last_as_written"](trials, datetime.fromisoformat(at(11))).seed == 2
    assert benchmark["last_as_written"](trials, datetime.fromisoformat(at(15))) is None
    assert benchmark["last_as_written"]([], datetime.fromisoformat(at(15))) is None
