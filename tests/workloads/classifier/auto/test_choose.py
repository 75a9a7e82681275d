"""`auto`'s measurements as real launches. A CPU plans none, so those tests mark the switch as measured themselves."""

import shutil
from types import SimpleNamespace

import pytest
from study.toys import runner_for

from windtunnel.config.choice import StepTiming
from windtunnel.config.load import load_params
from windtunnel.measure.probe import probe
from windtunnel.pipeline import stages
from windtunnel.pipeline.workloads import make_plan
from windtunnel.study.results.folder import read_results
from windtunnel.study.store.merge import merge
from windtunnel.study.store.store import Store
from windtunnel.workloads.classifier import kernel_cache, runner
from windtunnel.workloads.classifier.auto import search
from windtunnel.workloads.classifier.auto.attempts import Attempts
from windtunnel.workloads.classifier.workload import ClassifierWorkload

QUICK = ("study=single", "train.epochs=1", "data.fraction=0.2", "measure.profile=false")


@pytest.fixture
def launches(monkeypatch):
    tasks, launch = [], runner.launch
    monkeypatch.setattr(runner, "launch", lambda task, *rest: (tasks.append(task), launch(task, *rest))[1])
    return tasks


def measuring(plan, key, **changes):
    return plan.model_copy(update={"variants": (plan.variants[0].model_copy(update={"measured": (key,)} | changes),)})


@pytest.mark.slow
@pytest.mark.preloaded
def test_the_choice_is_trained_remembered_and_reported(plan_for, planning_project, launches, monkeypatch, tmp_path):
    monkeypatch.setattr(search, "LEAST_GAIN", -1e6)  # whatever is measured wins, however noisy the machine
    plan = measuring(plan_for(*QUICK, "repeats=1", "launch.processes=2"), search.AUTOTUNING, steps=10**6)
    (trial,) = stages.train(plan, planning_project)
    assert launches == ["time", "time", "train"]
    assert (plan.variants[0].config.train.cudnn_benchmark, trial.config.train.cudnn_benchmark) == (False, True)
    for attempt in trial.origin.choice.attempts:
        assert 0 < attempt.timing.warm_up_seconds < attempt.timing.setup_seconds < attempt.seconds

    assert stages.train(plan, planning_project) == [trial]
    assert len(launches) == 3
    elsewhere = shutil.move(Store(planning_project).root, tmp_path / "cluster")
    merge(planning_project, elsewhere)
    assert (stages.train(plan, planning_project), len(launches)) == ([trial], 3)
    stages.aggregate(plan, [trial], [], tmp_path / "draft")
    results = read_results(tmp_path / "draft")
    assert results.plan.variants[0].config == trial.config
    (note,) = (note.text for note in results.summary.variants[0].notes if note.kind == "chosen")
    assert "chose cudnn_benchmark" in note and f"took {trial.origin.choice.seconds:.0f} s" in note


@pytest.mark.slow
@pytest.mark.preloaded
def test_a_set_up_that_cannot_win_is_ended_and_not_launched_again(plan_for, planning_project, launches):
    plan, workload = measuring(plan_for(*QUICK), search.COMPILE), ClassifierWorkload()
    variant, on = plan.variants[0], frozenset({search.COMPILE})
    trials = runner_for(plan, workload, planning_project)
    attempts = Attempts(variant, workload._dataset(variant, planning_project), trials)
    ended = attempts(on, False, 0.5)
    assert (ended.timing, ended.ended_after) == (None, 0.5)
    assert (attempts(on, False, 0.4), launches) == (ended, ["time"])


@pytest.mark.parametrize(
    ("on", "added", "is_repeated"),
    [
        ((), "warm-ups/a.json", True),
        ((search.COMPILE,), "warm-ups/a.json", False),
        ((search.COMPILE,), "A/_a.cubin", True),
    ],
)
def test_nothing_is_compiled_twice_for_the_sake_of_a_warm_up_record(
    plan_for, project, monkeypatch, on, added, is_repeated
):
    def launch(task, request, dataset):
        (file := kernel_cache.folder(request.project) / added).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        timing = StepTiming(**dict.fromkeys(StepTiming.model_fields.keys() - {"idle"}, 1))
        return SimpleNamespace(failure=None, seconds=2, outcome=timing.model_dump_json())

    monkeypatch.setattr(runner, "launch", launch)
    plan, workload = measuring(plan_for(*QUICK), search.COMPILE), ClassifierWorkload()
    variant, trials = plan.variants[0], runner_for(plan, workload, project)
    attempts = Attempts(variant, workload._dataset(variant, project), trials)
    assert attempts(frozenset(on), False, None).filled_cache == is_repeated


def test_a_cold_compilation_finds_only_our_own_kernels_in_their_cache(project):
    files = [kernel_cache.folder(project) / name for name in ("A/_stats.cubin", "B/triton_poi_fused_add_0.cubin")]
    for file in files:
        file.parent.mkdir(parents=True)
        file.touch()
    assert kernel_cache.own_files(project) == {files[0]}
    kernel_cache.remove_torch_compiles(project)
    assert list(kernel_cache.folder(project).iterdir()) == [files[0].parent]


@pytest.mark.gpu
def test_a_short_run_on_a_gpu_is_measured_without_compiling(project, launches):
    plan = make_plan(
        load_params(project, [*QUICK, "repeats=1", "data.name=digits", "model.name=tiny"]), probe(), project
    )
    (trial,) = stages.train(plan, project)
    attempts = trial.origin.choice.attempts
    assert (trial.status, launches) == ("ok", ["time"] * len(attempts) + ["train"])
    assert not any(search.COMPILE in attempt.on for attempt in attempts)
    first = attempts[0]
    assert first.filled_cache and first.timing.idle == ()
    assert 0 < first.timing.own_kernel_seconds < first.timing.step_seconds
    assert first.timing.convolution_seconds > 0 and first.timing.compilable_seconds > 0
