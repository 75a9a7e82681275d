"""The `windtunnel` program, in a folder with no git or DVC."""

import hashlib
import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import time

import psutil
import pytest
from builders import make_plan, make_trial, make_variant
from folders import contents, put
from programs import call, environment, mlflow_runs, read, sets, stored

from windtunnel.cli.tune import tune
from windtunnel.cli.tuning.classifier import _confirm
from windtunnel.config.load import load_params
from windtunnel.config.params import Params
from windtunnel.pipeline import stages
from windtunnel.pipeline.report import write_report
from windtunnel.study.results.folder import read_results
from windtunnel.study.results.own_files import MANIFEST
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.tune.candidates import ClassifierProbe
from windtunnel.workloads.classifier.tune.short_trials import Prober


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared, so that MLflow's database is made once."""
    folder = tmp_path_factory.mktemp("commands")
    (folder / "params.yaml").write_text("tracking: {log_model: false}")
    return folder


@pytest.mark.preloaded
@pytest.mark.parametrize(
    "words",
    [
        ["run", "-S", "train.batchsize=1"],
        ["run", "-S", "train.cuda_graph=true"],
        ["run", "-S", "data.name=cifar10", "-S", "data.path=nowhere"],
        ["run", "--out", "/dev/null/results"],
        ["tune", "--start", "tutorail"],
        ["tune", "--max-memory", "4"],
        ["show", "nowhere"],
    ],
    ids=" ".join,
)
def test_bad_input_exits_with_2_before_any_training(folder, words):
    before = stored(folder)
    assert call(folder, "windtunnel", *words, status=2).splitlines()[-1].startswith("Error: ")
    assert stored(folder) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "name"), [("run", "metrics.json"), ("tune", "overrides.txt"), ("train", "model.safetensors")]
)
def test_a_users_file_in_the_out_folder_is_not_overwritten(tmp_path, command, name):
    (tmp_path / name).write_text("mine")
    assert f"overwrite {name}" in call(tmp_path, "windtunnel", command, "--out", ".", status=2)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.slow
def test_a_mistyped_data_path_gets_advice_for_either_kind_of_data(tmp_path):
    said = call(tmp_path, "windtunnel", "data", *sets("data.path=imgs"), status=2)
    assert "no file or folder" in said and "class folders" in said and "data.name" not in said


@pytest.mark.slow
def test_data_prints_json_alone(folder, real_cifar):
    command = ["windtunnel", "data", "--json", *sets(f"data.path={real_cifar('cifar100-slice', 'binary')}")]
    info = json.loads(subprocess.check_output(command, cwd=folder, env=environment()))
    assert (info["name"], info["train"], info["test"], len(info["classes"])) == ("cifar100", 500, 100, 100)


@pytest.mark.preloaded
def test_train_writes_a_trial_and_its_weights_with_bars_on_a_terminal(folder):
    command = ["windtunnel", "train", "--out", "one", *sets("train.epochs=30")]
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, cwd=folder, env=environment() | {"TERM": "xterm"}, stdout=terminal, stderr=terminal):
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # how a terminal's end reads
            while True:
                shown += os.read(screen, 4096)
    assert " left" in shown.decode() and "━" in shown.decode()
    assert "Profiles to run" not in shown.decode() and "=null" not in shown.decode()
    trial = read(folder / "one/trial.json")
    assert trial["weights_sha256"] == hashlib.sha256((folder / "one/model.safetensors").read_bytes()).hexdigest()
    again = call(folder, *command, *sets("study=sprint94"))
    assert "Reused 1" in again and "The study sprint94 is not used" in again and b"is not used" not in shown
    assert read(folder / "one/trial.json") == trial
    assert contents(folder / "one").keys() == {"trial.json", "model.safetensors", MANIFEST}


@pytest.mark.preloaded
def test_a_diverged_variant_is_shown_and_the_others_go_on(folder):
    (folder / "rates.yaml").write_text("variants: {sane: {}, '<b>wild</b>': {optim.lr: 1e30}}")
    overrides = sets("study=rates.yaml", "repeats=1", "measure.warm_up=false", "measure.profile=false")
    assert "1 of 2 trials" in call(folder, "windtunnel", "run", "--out", "rates", *overrides, status=1)
    trials = [read(path) for path in folder.glob("rates/trials/*.json")]
    assert {trial["variant"]: trial["status"] for trial in trials} == {"sane": "ok", "<b>wild</b>": "diverged"}
    assert "&lt;b&gt;wild" in (folder / "rates/report.html").read_text()


@pytest.mark.preloaded
@pytest.mark.parametrize(
    "stop",
    [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.system), signal.SIGKILL],
    ids=lambda stop: stop.name,
)
def test_stopping_keeps_finished_trials_and_leaves_no_process(folder, stop):
    endless = "{train.epochs: 100000, launch.processes: 2, train.data_on_device: false, train.num_workers: 1}"
    (folder / "stop.yaml").write_text(f"variants: {{{stop.name}: {{train.epochs: 1}}, endless: {endless}}}")
    command = ["windtunnel", "run", *sets("study=stop.yaml", "measure.warm_up=false")]
    events, before = folder / ".windtunnel/store/work/events.jsonl", stored(folder)
    afresh = environment() | {"WINDTUNNEL_TEST_AFRESH": "windtunnel run\n--nproc-per-node=2"}
    with subprocess.Popen(command, cwd=folder, env=afresh, stderr=subprocess.PIPE, text=True) as process:
        assert any("Training endless" in line for line in process.stderr)
        while not (events.exists() and '"eval_loss"' in events.read_text()):
            assert process.poll() is None
            time.sleep(0.1)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
        try:
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert len(family) >= 7  # torchrun, two ranks and their workers
    alive = psutil.wait_procs(family, timeout=20)[1]
    assert [member for member in alive if member.status() != psutil.STATUS_ZOMBIE] == []
    assert [trial["variant"] for name, trial in stored(folder).items() if name not in before] == [stop.name]
    if stop == signal.SIGKILL:
        call(folder, "windtunnel", "sync")
    else:
        assert (process.returncode, "Traceback" in said, "Finished trials are kept" in said) == (130, False, True)
    assert {run.info.status for run in mlflow_runs(folder) if run.data.tags.get("variant") == "endless"} == {"KILLED"}


@pytest.mark.system
def test_tune_confirms_on_held_out_images_and_new_seeds_and_writes_overrides(folder, monkeypatch):
    """From a start that is slow on purpose: tiny passes from one loader worker."""
    monkeypatch.setenv("CXX", "none")  # so compiling, which would take a minute, is refused and passed over
    slow = ("train.batch_size=16", "train.accumulation=8", "train.data_on_device=false", "train.num_workers=1")
    before = stored(folder)
    overrides = sets(*slow, "train.epochs=8", "repeats=2", "measure.profile=false", "measure.warm_up=false")
    call(folder, "windtunnel", "tune", "--out", "tuned", *overrides)
    trials = [trial for name, trial in stored(folder).items() if name not in before]
    assert {trial["eval_samples"] for trial in trials} == {144}  # a tenth of the training images; the test set has 360
    assert {(trial["variant"] == "probe", trial["seed"]) for trial in trials} == {(True, 0), (False, 1), (False, 2)}
    record, summary = read(folder / "tuned/tune.json"), read(folder / "tuned/summary.json")
    assert [probe["status"] for probe in record["probes"]][-2:] == ["ok", "refused"]
    assert record["winner"] == summary["best"]
    assert read(folder / "tuned/metrics.json")["variant"] == (record["winner"] or "start")
    words = shlex.split((folder / "tuned/overrides.txt").read_text())
    params = load_params(Project(folder, folder), words[1::2])
    assert set(words[::2]) == {"-S"}
    assert (params.study, params.train.epochs, params.data.holdout) == ("single", 8, 0)

    assert not any(probe["reused"] for probe in record["probes"])
    said = call(folder, "windtunnel", "tune", "--out", "tuned", *overrides)
    assert "probes, which came from the store" in said
    assert all(probe["reused"] for probe in read(folder / "tuned/tune.json")["probes"] if probe["status"] == "ok")


@pytest.mark.slow
def test_tune_without_a_finalist_leaves_no_old_report_and_hands_over_all_the_images(
    tune_results, tmp_path, monkeypatch
):
    shutil.copytree(tune_results, out := tmp_path / "tuned")
    write_report(read_results(out), out)
    for mine in ("figures/mine.png", "trials/mine.json", "notes.txt"):
        (out / mine).write_text("mine")
    (tmp_path / "params.yaml").write_text("data: {name: digits, holdout: 0.2}\nmodel: {name: tiny}\n")
    monkeypatch.chdir(tmp_path)

    def equally_fast(_, changes, whole):
        return ClassifierProbe(changes=changes, config=whole.config, status="ok", seconds=10)

    monkeypatch.setattr(Prober, "_measure", equally_fast)
    tune(out=out)
    left = {path.name for path in out.rglob("*.*")}
    assert left == {"mine.png", "mine.json", "notes.txt", "tune.json", "overrides.txt", MANIFEST}
    assert (out / "overrides.txt").read_text() == "-S ++study=single -S data.holdout=0.0\n"


@pytest.mark.slow
def test_tune_reports_its_winners_figures_and_neither_touches_nor_stores_the_users_files(project, monkeypatch):
    monkeypatch.setenv("WINDTUNNEL_DEFER_TRACKING", "1")
    variants = [make_variant(name, {"train.epochs": 2}) for name in ("start", "fast")]
    plan = make_plan(variants, own="start", params=Params(measure={"profile": False}))
    trials = [
        make_trial(variant, seed, seconds + seed / 100, 0.9, id=f"{seconds}{seed}-1")
        for variant, seconds in zip(variants, (60, 10), strict=True)
        for seed in range(3)
    ]
    monkeypatch.setattr(stages, "train", lambda *_: trials)
    names = ("figures/accuracy.png", "figures/private/patients.csv", "traces/x.trace.json.gz")
    put(out := project.folder / "tuned", own := dict.fromkeys(names, b"mine"))
    assert _confirm(plan, project, out, None, False).name == "fast"
    metrics = read(out / "metrics.json")
    assert (metrics["variant"], metrics["speedup"]) == ("fast", pytest.approx(6, abs=0.01))
    assert own.items() <= contents(out).items()
    kept = contents(project.state / "store")
    assert b"mine" not in kept.values() and any(name.endswith("figures/accuracy.png") for name in kept)


@pytest.mark.slow
def test_a_finalist_over_the_memory_cap_is_recommended_nowhere(project, monkeypatch):
    sizes = {"start": (60, 1), "fast": (10, 1), "large": (5, 3)}  # seconds and GiB
    variants = [make_variant(name, {"train.epochs": 2}) for name in sizes]
    plan = make_plan(variants, params=Params(measure={"profile": False}, tracking={"log_model": False}))
    trials = [
        make_trial(variant, seed, seconds + seed / 100, 0.9, id=f"{seconds}{seed}-1", peak_gpu_bytes=size * 2**30)
        for variant, (seconds, size) in zip(variants, sizes.values(), strict=True)
        for seed in range(3)
    ]
    monkeypatch.setattr(stages, "train", lambda *_: trials)
    monkeypatch.setenv("WINDTUNNEL_DEFER_TRACKING", "1")
    assert _confirm(plan, project, out := project.folder / "tuned", 2 * 2**30, False).name == "fast"
    assert read(out / "summary.json")["best"] == "fast"
    assert read(out / "metrics.json")["answer"].startswith("fast is")
    assert "large needs more GPU memory" in (out / "report.md").read_text()


@pytest.mark.preloaded
def test_tune_ends_a_probe_at_its_deadline(folder):
    assert "Raise --minutes" in call(folder, "windtunnel", "tune", "--minutes", "0.005", "--fresh", status=1)
