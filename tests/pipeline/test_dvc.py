"""The pipeline under real DVC, in a fresh copy of the project. Each test starts from the first run's commit."""

import json
import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from harness import MODELS
from programs import ROOT, call, environment, mlflow_runs, read, sets, stored
from ruamel.yaml import YAML

from windtunnel.config.params import Params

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


def copy_project(folder, **params):
    (folder / ".dvc").mkdir()
    for part in PARTS:
        (shutil.copytree if (ROOT / part).is_dir() else shutil.copy)(ROOT / part, folder / part)
    chosen = Params(measure={"warm_up": False}, tracking={"log_model": False}, **params)
    YAML().dump(chosen.model_dump(), folder / "params.yaml")
    call(folder, "git", "init")


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a project")
    copy_project(folder, repeats=1)
    said = call(folder, "dvc", "repro")
    call(folder, "git", "add", ".")
    call(folder, "git", "commit", "-m", "First run")
    return folder, said


@pytest.fixture
def folder(first_run):
    folder = first_run[0]
    call(folder, "git", "checkout", ".")
    call(folder, "dvc", "checkout", "--force")
    return folder


def newly_trained(folder, *command, status=0):
    before = stored(folder)
    call(folder, *command, status=status)
    return [trial for name, trial in stored(folder).items() if name not in before]


def experiment(folder, name):
    shown = json.loads(call(folder, "dvc", "exp", "show", "--json"))
    (found,) = [each for commit in shown for each in commit["experiments"] or () if each["name"] == name]
    data = found["revs"][0]["data"]
    return data["params"]["params.yaml"]["data"], data["metrics"]["results/metrics.json"]["data"]


def test_the_first_run_ends_with_a_report_on_digits(first_run, folder):
    results = folder / "results"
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
    assert len(list(results.glob("traces/*.json.gz"))) == 3
    assert "\x1b[" not in first_run[1]


def test_a_second_run_only_probes_and_plans(folder):
    said = call(folder, "dvc", "repro")
    assert [line for line in said.splitlines() if line.startswith("Running stage")] == [
        "Running stage 'probe':",
        "Running stage 'plan':",
    ]


@pytest.mark.parametrize(
    ("key", "value", "touched"),
    [
        ("batch_size", 256, ["tuned"]),
        ("amp", "bf16", ["classic", "tuned"]),
        ("accumulation", 2, ["classic", "tuned"]),
        ("pin_memory", True, ["classic", "tuned"]),
    ],
)
def test_an_experiment_reruns_only_what_it_touches(folder, key, value, touched):
    overrides = sets(f"train.{key}={value}", NO_PROFILE)
    trials = newly_trained(folder, "dvc", "exp", "run", "--name", key, *overrides)
    assert sorted(trial["variant"] for trial in trials) == touched
    assert {(trial["config"]["train"][key], trial["origin"]["dvc_experiment"]) for trial in trials} == {(value, key)}
    params, metrics = experiment(folder, key)
    (tuned,) = [trial for trial in trials if trial["variant"] == "tuned"]
    assert params["train"][key] == value
    assert metrics["seconds"] == pytest.approx(tuned["seconds"]["total"], abs=0.01)
    assert metrics["effective_batch"] == tuned["observed"]["effective_batch"]
    assert "seconds" in json.loads(call(folder, "dvc", "metrics", "diff", "--json"))["results/metrics.json"]
    names = [run.info.run_name for run in mlflow_runs(folder)]
    assert names.count("tuned seed=0") == 1  # never logged twice


def test_pushed_results_reach_a_clone_which_then_trains_nothing(folder, tmp_path):
    clone, shelf = tmp_path / "clone", tmp_path / "shelf"
    call(folder, "dvc", "remote", "add", "-d", "shelf", shelf)
    call(folder, "dvc", "push")
    call(tmp_path, "git", "clone", folder, clone)
    call(clone, "dvc", "remote", "add", "-d", "shelf", shelf)
    call(clone, "dvc", "pull")
    assert (clone / "results/report.html").read_bytes() == (folder / "results/report.html").read_bytes()
    call(clone, "windtunnel", "sync", "--from", "results")
    assert len(stored(clone)) == 3 and stored(clone).items() <= stored(folder).items()
    assert newly_trained(clone, "dvc", "repro") == []


def test_plots_diff_draws_each_variant(folder):
    plots = json.loads(call(folder, "dvc", "plots", "diff", "--json", "HEAD", "workspace"))["data"]
    points = plots["accuracy"][0]["content"]["data"]["values"]
    assert {(point["rev"], point["variant"]) for point in points} == {
        (revision, name) for revision in ("HEAD", "workspace") for name in ("tutorial", "classic", "tuned")
    }


def test_a_queued_experiment_runs_its_own_code_and_uses_the_projects_store(folder):
    models = folder / "src/windtunnel/models/builtin.py"
    models.write_text(models.read_text().replace("64", "48"))
    call(folder, "dvc", "exp", "run", "--queue", "--name", "queued", *sets("study=single", NO_PROFILE))
    call(folder, "git", "checkout", ".")
    (trial,) = newly_trained(folder, "dvc", "exp", "run", "--run-all")
    assert trial["observed"]["parameters"] == 29_418 - 16 * (32 * 9 + 2 + 10)
    for _ in range(30):  # the queue's worker records the experiment after the command returns
        if "queued" in call(folder, "dvc", "exp", "list"):
            break
        time.sleep(1)
    assert experiment(folder, "queued")[1]["accuracy"] == pytest.approx(trial["accuracy"], abs=1e-4)
    assert "queued" in str([run.data.tags for run in mlflow_runs(folder)])


def test_two_ranks_train_on_real_cifar(folder, real_cifar):
    copy = real_cifar(train=2500, test=501)
    overrides = ("study=single", "data.name=cifar10", f"data.path={copy}", "launch.processes=2", NO_PROFILE)
    runs = len(mlflow_runs(folder))
    (trial,) = newly_trained(folder, "dvc", "exp", "run", *sets(*overrides, "train.epochs=3", "train.batch_size=32"))
    assert (trial["observed"]["backend"], trial["observed"]["processes"]) == ("gloo", 2)
    assert (trial["samples_seen"], trial["optimizer_steps"], trial["eval_samples"]) == (7500, 120, 501)
    assert trial["accuracy"] > 0.25  # chance is 0.1
    assert len(mlflow_runs(folder)) == runs + 2  # the trial and the study


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores to take one away")
def test_other_hardware_is_measured_again(folder):
    one_core = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
    trials = newly_trained(folder, *one_core, "dvc", "repro", "train")
    assert [trial["machine"]["cores"] for trial in trials] == [1, 1, 1]


def test_a_failed_trial_is_reported_and_tried_again(folder):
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
    models = tmp_path / "src/windtunnel/models/builtin.py"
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
