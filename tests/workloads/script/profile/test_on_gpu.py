"""Profiles loops whose bottleneck is known. No other test runs meanwhile, as work on the GPU would change it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from observed_runs import observe
from taking_turns import alone

from windtunnel.measure.probe import probe
from windtunnel.workloads.script.injected.protocol import RunFolder
from windtunnel.workloads.script.profile.diagnosis import Situation, diagnose
from windtunnel.workloads.script.profile.runner import MOST_TIMED_STEPS
from windtunnel.workloads.script.profile.text import profile_lines

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
SCRIPT = Path(__file__).with_name("bottlenecks.py")
BOTTLENECKS = {
    "starved_loader": "data",
    "starved_loader_and_slow_host": "data",
    "launch_bound": "launch",
    "item_in_the_loop": "synchronisation",
    "item_for_each_sample": "synchronisation",
    "compute_bound": "compute",
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, pytestconfig):
    """A future for each case, so that one which fails does not hide the others."""
    folder, cases = tmp_path_factory.mktemp("bottlenecks"), [*BOTTLENECKS, "own_cuda_graph"]

    def run(case):
        command = ("timeout", "60", "python", SCRIPT, case, str(len(cases)))
        limits = {"stop_after_seconds": 0.4, "stop_after_steps": MOST_TIMED_STEPS}
        return observe(folder, *command, on_gpu=True, seed=0, profile=case in BOTTLENECKS, **limits)

    with alone(pytestconfig), ThreadPoolExecutor(len(cases)) as pool:
        return {case: pool.submit(run, case) for case in cases}


def profile_of(runs, case):
    run = runs[case].result()
    (seen,) = run.observations
    assert (seen.on_gpu, seen.problems) == (True, ()), run.output
    return diagnose(Situation("python train.py", {}, seen, 1, probe()), RunFolder(run.folder).trace.read_bytes())


@pytest.mark.parametrize("case", BOTTLENECKS)
def test_the_bottleneck_is_named(runs, case, capsys):
    profile = profile_of(runs, case)
    with capsys.disabled():
        print(f"\n== {case}", *filter(None, profile_lines(profile)), sep="\n")
    assert profile.bottleneck == BOTTLENECKS[case]
    assert sum(seconds for _, seconds in profile.split) == pytest.approx(profile.step_seconds)
    assert len(profile.losses) > 5
    assert all(loss > 0 for _, loss in profile.losses)
    assert profile.peak_gpu_bytes > 0


@pytest.mark.parametrize(("case", "calls"), [("item_in_the_loop", 1), ("item_for_each_sample", 256)])
def test_the_line_that_waits_is_named(runs, case, calls):
    line = profile_of(runs, case).waiting_lines[0]
    file, number = line.place.split(":")
    assert (Path(file).name, line.code, line.operation) == (SCRIPT.name, "loss.item()", "aten::item")
    assert SCRIPT.read_text().splitlines()[int(number) - 1].strip() == line.code
    assert line.calls == pytest.approx(calls, rel=0.1)


@pytest.mark.parametrize("case", ["launch_bound", "compute_bound"])
def test_a_loop_that_never_waits_has_no_waiting_lines(runs, case):
    assert profile_of(runs, case).waiting_lines == ()


def test_each_replay_of_the_scripts_own_graph_is_a_step(runs):
    (seen,) = runs["own_cuda_graph"].result().observations
    assert (seen.stopped, seen.problems) == (True, ())
    assert seen.timing.steady_steps > 100
