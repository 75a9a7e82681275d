"""The pipeline under real DVC, in a fresh copy of the project. Each test starts from the first run's commit.

A run through all the stages takes many seconds whatever it trains, so one run serves several checks.
"""

import json
import os
import shutil
import signal
import subprocess
import tarfile
import time

import psutil
import pytest
from folders import contents, put
from harness import MODELS
from programs import ROOT, call, environment, mlflow_runs, read, sets, stored
from ruamel.yaml import YAML

from windtunnel.cli.init import init
from windtunnel.config.load import load_params
from windtunnel.config.machine import Machine
from windtunnel.config.params import Params
from windtunnel.pipeline.experiments.cached import read_run
from windtunnel.pipeline.workloads import make_plan
from windtunnel.study.store.store import record_key
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]

PARTS = (
    "src",
    "stages",
    "studies",
    "dvc.yaml",
    "params.yaml",
    ".dvcignore",
    ".gitignore",
    ".dvc/config",
    ".dvc/.gitignore",
)
NO_PROFILE = "measure.profile=false"
METRICS = "build/windtunnel/results/metrics.json"
USERS = dict.fromkeys(
    (
        *("results/figures/accuracy.png", "results/figures/private/patients.csv", "results/traces/x.trace.json.gz"),
        *("results/trials/notes.txt", "build/plan.json", "build/code/main.c"),
    ),
    b"the user's own",
)


def copy_project(folder, **params):
    (folder / ".dvc").mkdir()
    for part in PARTS:
        (shutil.copytree if (ROOT / part).is_dir() else shutil.copy)(ROOT / part, folder / part)
    chosen = Params(measure={"warm_up": False}, tracking={"log_model": False}, **params)
    YAML().dump(chosen.model_dump(), folder / "params.yaml")
    call(folder, "git", "init")


def put_released_results_and_the_users_files(folder):
    with tarfile.open(ROOT / "tests/formats/format-1.tar.xz") as archive:
        archive.extractall(folder, [one for one in archive if one.name.startswith("results")], filter="data")
    put(folder, USERS)


def assert_the_users_files_are_whole_and_were_not_copied(folder):
    assert {name: (folder / name).read_bytes() for name in USERS} == USERS
    for place in (".windtunnel/store", ".windtunnel/mlflow", ".dvc/cache"):
        assert not {*USERS.values()} & {*contents(folder / place).values()}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The project, what its first `dvc repro` printed, and a copy of its results."""
    folder = tmp_path_factory.mktemp("a project")
    copy_project(folder, repeats=1)
    put_released_results_and_the_users_files(folder)
    said = call(folder, "dvc", "repro")
    call(folder, "git", "add", ".")
    call(folder, "git", "commit", "-m", "First run")
    return folder, said, shutil.copytree(folder / "results", tmp_path_factory.mktemp("first") / "results")


@pytest.fixture
def folder(first_run):
    """Whatever DVC is asked to do in it, the user's files must stay."""
    folder = first_run[0]
    changed = call(folder, "git", "status", "--porcelain", "--untracked-files=no")
    (folder / "params.yaml").unlink()  # git can miss an edit by DVC that keeps the file's size
    call(folder, "git", "checkout", ".")
    if changed:
        call(folder, "dvc", "checkout", "--force")
    yield folder
    assert_the_users_files_are_whole_and_were_not_copied(folder)


def newly_trained(folder, *command, status=0):
    before = stored(folder)
    call(folder, *command, status=status)
    return [trial for name, trial in stored(folder).items() if name not in before]


def experiment(folder, name):
    shown = json.loads(call(folder, "dvc", "exp", "show", "--json"))
    (found,) = [each for commit in shown for each in commit["experiments"] or () if each["name"] == name]
    data = found["revs"][0]["data"]
    return data["params"]["params.yaml"]["data"], data["metrics"][METRICS]["data"]


def test_the_first_run_ends_with_a_report_on_digits(first_run, folder):
    results = first_run[2]
    for text in (first_run[1], (results / "report.html").read_text(), (results / "report.md").read_text()):
        assert "digits" in text and "tiny CNN" in text
    assert [variant["name"] for variant in read(results / "summary.json")["variants"]] == [
        "tutorial",
        "classic",
        "tuned",
    ]
    trials = [read(path) for path in results.glob("trials/*.json")]
    assert len(trials) == 3
    for trial in trials:
        assert trial["accuracy"] >= 0.95
        assert (trial["eval_samples"], trial["samples_seen"], trial["optimizer_steps"]) == (360, 14_370, 120)
        assert (trial["peak_gpu_bytes"], trial["energy_joules"]) == (None, None)
        seconds = trial["seconds"]
        assert 0 < seconds["setup"] + seconds["train"] + seconds["eval"] < seconds["total"]
    assert len(list(results.glob("traces/*-*.json.gz"))) == 3
    assert "figures/accuracy.2.png" in (results / "report.md").read_text()
    assert "\x1b[" not in first_run[1]


def test_a_second_run_skips_every_stage_that_works_and_restores_the_report(first_run, folder):
    (folder / "results/report.html").unlink()
    said = call(folder, "dvc", "repro")
    assert [line.split("'")[1] for line in said.splitlines() if line.startswith("Running stage")] == [
        "probe",
        "plan",
        "publish",
    ]
    assert contents(folder / "results") == contents(first_run[2])


def test_the_users_own_metrics_stop_the_pipeline_before_it_trains(folder):
    ours = (path := folder / "results/metrics.json").read_bytes()
    path.write_text('{"mine": 1}')
    before = stored(folder)
    said = call(folder, "dvc", "exp", "run", *sets("train.epochs=11"), status=255)
    assert "This would overwrite results/metrics.json" in said
    assert (read(path), stored(folder)) == ({"mine": 1}, before)
    path.write_bytes(ours)


def test_an_edit_of_the_stages_functions_outdates_each_stage_that_imports_them(folder):
    with (folder / "src/windtunnel/pipeline/stages.py").open("a") as code:
        code.write("# An edit\n")
    status = json.loads(call(folder, "dvc", "status", "--json"))
    outdated = {stage for stage, changes in status.items() if "src/windtunnel/pipeline" in str(changes)}
    assert outdated == {"download", "train", "profile", "aggregate", "plot"}


@pytest.mark.parametrize(
    ("override", "touched"),
    [
        ("train.batch_size=256", {"tuned"}),
        ("train.amp=bf16", {"classic", "tuned"}),
        ("train.accumulation=2", {"classic", "tuned"}),
        ("train.pin_memory=true", {"classic", "tuned"}),
    ],
)
def test_a_parameter_changes_the_keys_of_only_the_trials_that_it_touches(folder, override, touched):
    project = Project(folder, folder)
    machine = Machine.model_validate_json((folder / "build/windtunnel/machine.json").read_bytes())
    before, after = (make_plan(load_params(project, given), machine, project) for given in ([], [override]))
    keys = {record_key(variant, 0, "data", machine) for variant in before.variants}
    assert {one.name for one in after.variants if record_key(one, 0, "data", machine) not in keys} == touched


def assert_the_printed_command_compares_it_with_the_commit(folder, said, trial):
    def workspace():
        return call(folder, "git", "status", "--porcelain"), contents(folder / "results"), contents(folder / "build")

    (command,) = [line.strip() for line in said.splitlines() if line.startswith("  windtunnel judge ")]
    before = workspace()
    answer = call(folder, "sh", "-c", command)
    assert answer.startswith("large is not shown to beat ")  # by a single round
    assert f"-> {trial['macro_f1']:.2%}" in answer and "train.batch_size: 128 -> 256 (in tuned)" in answer
    assert "The same stored trials on both sides: tutorial, classic" in answer
    assert workspace() == before


def test_a_commit_that_kept_its_parents_results_is_not_judged(folder):
    params = folder / "params.yaml"
    params.write_text(params.read_text().replace("epochs: 10", "epochs: 200"))
    with pytest.raises(BadInput, match=r"out of date: its params\.yaml has train\.epochs=200"):
        read_run(call(folder, "git", "stash", "create").strip(), Project(folder, folder))


def test_an_experiment_reruns_only_what_it_touches_and_can_be_applied(first_run, folder):
    before = stored(folder)
    overrides = sets("train.batch_size=256", "verdict.metric=macro_f1", NO_PROFILE)
    said = call(folder, "dvc", "exp", "run", "--name", "large", *overrides)
    (trial,) = [trial for name, trial in stored(folder).items() if name not in before]
    assert (trial["variant"], trial["config"]["train"]["batch_size"]) == ("tuned", 256)
    assert trial["origin"]["dvc_experiment"] == "large"
    params, metrics = experiment(folder, "large")
    assert params["train"]["batch_size"] == 256
    assert metrics["seconds"] == pytest.approx(trial["seconds"]["total"], abs=0.01)
    assert metrics["effective_batch"] == trial["observed"]["effective_batch"]
    assert "seconds" in json.loads(call(folder, "dvc", "metrics", "diff", "--json"))[METRICS]
    logged = [run.data.tags["windtunnel.trial"] for run in mlflow_runs(folder) if run.data.tags["kind"] == "trial"]
    assert sorted(logged) == sorted(stored(folder))  # none is logged twice
    (study,) = [run.data for run in mlflow_runs(folder) if run.data.tags.get("metric_name") == "macro F1"]
    scores = {name: trial[name] for name in ("accuracy", "balanced_accuracy", "macro_f1")}
    for name, value in (scores | {"eval_loss": trial["epochs"][-1]["eval_loss"]}).items():
        assert (metrics[name], study.metrics[name]) == (pytest.approx(value, abs=1e-4), value)
    assert_the_printed_command_compares_it_with_the_commit(folder, said, trial)

    results = contents(folder / "results")
    call(folder, "git", "checkout", "params.yaml")
    assert "'plot' is cached" in call(folder, "dvc", "repro")
    assert (folder / "results/plan.json").read_bytes() == (first_run[2] / "plan.json").read_bytes()
    call(folder, "dvc", "exp", "apply", "large")
    call(folder, "windtunnel", "show")
    assert contents(folder / "results") == results


def test_a_project_of_the_first_releases_init_loses_nothing_and_is_renewed(first_run, folder, tmp_path, monkeypatch):
    """It borrows the first run's store, and so trains nothing."""
    monkeypatch.setenv("WINDTUNNEL_DEFER_TRACKING", "1")
    init(tmp_path)
    shutil.copy(ROOT / "tests/formats/first-release-dvc.yaml", tmp_path / "dvc.yaml")
    shutil.copy(folder / "params.yaml", tmp_path)
    shutil.copytree(folder / ".windtunnel", tmp_path / ".windtunnel", ignore=shutil.ignore_patterns("mlflow"))
    put_released_results_and_the_users_files(tmp_path)
    before = contents(tmp_path / "results")
    assert "Run `windtunnel init`" in call(tmp_path, "dvc", "repro", status=255)
    assert contents(tmp_path / "results") == before
    init(tmp_path)
    put(tmp_path, USERS)  # the old dvc.yaml's first stage claims build/code, before any code of ours runs
    assert newly_trained(tmp_path, "dvc", "repro") == []
    assert contents(tmp_path / "results").keys() == contents(first_run[2]).keys()
    assert_the_users_files_are_whole_and_were_not_copied(tmp_path)


def test_pushed_results_reach_a_clone_which_then_trains_nothing(first_run, folder, tmp_path):
    clone, shelf = tmp_path / "clone", tmp_path / "shelf"
    call(folder, "dvc", "remote", "add", "-d", "shelf", shelf)
    call(folder, "dvc", "push")
    call(tmp_path, "git", "clone", folder, clone)
    call(clone, "dvc", "remote", "add", "-d", "shelf", shelf)
    with pytest.raises(BadInput, match="results of HEAD are not in DVC's cache"):
        read_run("HEAD", Project(clone, clone))
    call(clone, "dvc", "pull")
    assert len(read_run("HEAD", Project(clone, clone)).results.trials) == 3
    call(clone, "windtunnel", "show")
    assert (clone / "results/report.html").read_bytes() == (first_run[2] / "report.html").read_bytes()
    call(clone, "windtunnel", "sync", "--from", "results")
    assert len(stored(clone)) == 3 and stored(clone).items() <= stored(folder).items()
    assert newly_trained(clone, "dvc", "repro") == []


def test_plots_diff_draws_each_variant(folder):
    plots = json.loads(call(folder, "dvc", "plots", "diff", "--json", "HEAD", "workspace"))["data"]
    points = plots["accuracy"][0]["content"]["data"]["values"]
    assert {(point["rev"], point["variant"]) for point in points} == {
        (revision, name) for revision in ("HEAD", "workspace") for name in ("tutorial", "classic", "tuned")
    }


def test_a_queued_experiment_runs_its_own_code_on_two_ranks_and_real_cifar(folder, real_cifar):
    models, runs = folder / "src/windtunnel/workloads/classifier/models/builtin.py", len(mlflow_runs(folder))
    models.write_text(models.read_text().replace("64", "48"))
    data = ("data.name=cifar10", f"data.path={real_cifar(train=2500, test=501)}", "data.image_size=16")
    overrides = ("study=single", *data, "launch.processes=2", "train.epochs=3", "train.batch_size=32", NO_PROFILE)
    call(folder, "dvc", "exp", "run", "--queue", "--name", "queued", *sets(*overrides))
    call(folder, "git", "checkout", ".")
    (trial,) = newly_trained(folder, "dvc", "exp", "run", "--run-all")
    assert trial["observed"]["parameters"] == 29_418 - 16 * (32 * 9 + 2 + 10)
    assert (trial["observed"]["backend"], trial["observed"]["processes"]) == ("gloo", 2)
    assert (trial["samples_seen"], trial["optimizer_steps"], trial["eval_samples"]) == (7500, 120, 501)
    assert trial["accuracy"] > 0.25  # chance is 0.1
    for _ in range(30):  # the queue's worker records the experiment after the command returns
        if "queued" in call(folder, "dvc", "exp", "list"):
            break
        time.sleep(1)
    assert experiment(folder, "queued")[1]["accuracy"] == pytest.approx(trial["accuracy"], abs=1e-4)
    tags = [run.data.tags for run in mlflow_runs(folder)]
    assert len(tags) == runs + 2 and "queued" in str(tags)  # the trial and the study


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores to take one away")
def test_the_switches_reach_the_trial_and_other_hardware_is_measured_again(folder, monkeypatch):
    monkeypatch.setenv("WINDTUNNEL_DEFER_TRACKING", "1")
    switches = sets("train.amp=bf16", "train.accumulation=2", "train.pin_memory=true")
    (trial,) = newly_trained(folder, "dvc", "exp", "run", "train", *switches, *sets("study=single", "train.epochs=1"))
    assert [trial["config"]["train"][key] for key in ("amp", "accumulation", "pin_memory")] == ["bf16", 2, True]
    one_core = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
    (again,) = newly_trained(folder, *one_core, "dvc", "repro", "train")
    assert (trial["status"], again["status"], again["machine"]["cores"]) == ("ok", "ok", 1)


def test_a_failed_trial_is_reported_and_tried_again(folder, monkeypatch):
    monkeypatch.setenv("WINDTUNNEL_DEFER_TRACKING", "1")
    overrides = sets("study=single", f"model.name={MODELS}:too_large", NO_PROFILE)
    for command in (["exp", "run", *overrides], ["repro"]):
        (trial,) = newly_trained(folder, "dvc", *command, status=255)
        assert trial["status"] == "out_of_memory"
        assert "Out of memory" in (folder / "results/report.md").read_text()


@pytest.mark.system
def test_a_study_that_probes_memory_gets_through_the_pipeline(tmp_path):
    copy_project(tmp_path, study="probing", repeats=2, data={"name": "digits"}, train={"epochs": 1})
    (tmp_path / "studies" / "probing.yaml").write_text(
        f"""
        tolerates: [out_of_memory]
        variants:
          fits: {{model.name: "{MODELS}:plain"}}
          large: {{model.name: "{MODELS}:too_large"}}
          wide: {{launch.data_parallel: 64}}
        claims:
          - {{text: It takes under a day., published: 1 day, figure: train_seconds, of: fits, at_most: 86400}}
          - {{text: Large is slower., published: 2x, figure: seconds, of: large, against: fits, about: 2}}
          - {{text: Wide is faster., published: 0.5x, figure: seconds, of: wide, against: fits, about: 0.5}}
        """
    )
    said = call(tmp_path, "dvc", "repro")
    assert "Trials: 4. Already stored: 0." in said and "Not run: wide" in said
    assert sorted((t["variant"], t["status"]) for t in stored(tmp_path).values()) == [
        ("fits", "ok"),
        ("fits", "ok"),
        ("large", "out_of_memory"),
    ]
    results = tmp_path / "results"
    assert [profile["variant"] for profile in read(results / "profiles.json")["profiles"]] == ["fits"]
    first, second, third = read(results / "claims.json")["findings"]
    assert first["readings"][0]["samples"] == 2
    assert second["reason"] == "large ran out of memory." and third["reason"].startswith("wide was not run")
    assert "large ran out of memory." in (results / "report.md").read_text()
    assert newly_trained(tmp_path, "dvc", "repro") == []


@pytest.mark.system
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_stopping_dvc_in_the_fifth_trial_keeps_four(tmp_path, stop):
    copy_project(tmp_path, study="single", repeats=5, train={"epochs": 1})
    options = {"cwd": tmp_path, "env": environment(), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(["dvc", "repro", "train"], start_new_session=True, **options) as dvc:
        assert any("[5/5] Training" in line for line in dvc.stderr)
        family = psutil.Process(dvc.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group; a scheduler signals only what it started.
        (os.killpg if stop == signal.SIGINT else os.kill)(dvc.pid, stop)
        dvc.communicate(timeout=60)
    alive = psutil.wait_procs(family, timeout=30)[1]
    assert [member for member in alive if member.status() != psutil.STATUS_ZOMBIE] == []
    assert len(stored(tmp_path)) == 4
    assert [trial["seed"] for trial in newly_trained(tmp_path, "dvc", "repro", "train")] == [4]


@pytest.mark.system
def test_a_temporary_experiment_runs_its_own_code_and_uses_the_projects_store(tmp_path):
    copy_project(tmp_path, study="single", repeats=1, train={"epochs": 1})
    call(tmp_path, "git", "add", ".")
    call(tmp_path, "git", "commit", "-m", "Not yet run")
    models = tmp_path / "src/windtunnel/workloads/classifier/models/builtin.py"
    models.write_text(models.read_text().replace("64", "48"))
    (trial,) = newly_trained(tmp_path, "dvc", "exp", "run", "--temp", *sets(NO_PROFILE))
    assert trial["observed"]["parameters"] == 29_418 - 16 * (32 * 9 + 2 + 10)


@pytest.mark.system
def test_dvc_does_not_restore_trials_that_were_measured_again(folder):
    """Last, because it changes what the first run's plan takes from the store."""
    again = newly_trained(folder, "dvc", "exp", "run", *sets("measure.fresh=2", NO_PROFILE))
    call(folder, "git", "checkout", ".")
    assert newly_trained(folder, "dvc", "repro") == []
    assert len(again) == 3
    assert {read(path)["id"] for path in folder.glob("results/trials/*.json")} == {trial["id"] for trial in again}
