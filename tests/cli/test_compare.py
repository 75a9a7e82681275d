"""`windtunnel compare`, from the command line to the report. The commands are shell scripts, which start quickly."""

import csv
import os
import shlex
import sys
from pathlib import Path

import pytest
from folders import contents
from programs import ROOT, mlflow_runs, read, stored
from ruamel.yaml import YAML

from windtunnel.cli.main import main
from windtunnel.system.secrets import GENERATED

LOSS = r"val loss (\S+)"
TRAIN = """\
sleep "$1"
echo "val loss 9.9"
echo "val loss $2$3"
"""


@pytest.fixture
def windtunnel(tmp_path, monkeypatch, capfd):
    """Run the program in this process, check its exit status, and return what it printed."""
    (tmp_path / "train.sh").write_text(TRAIN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WINDTUNNEL_DEFER_TRACKING", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("COLUMNS", "200")

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["windtunnel", *words])
        with pytest.raises(SystemExit) as ending:
            main()
        printed = "".join(capfd.readouterr())
        assert (ending.value.code or 0) == status, printed
        return printed

    before = dict(os.environ)
    yield run
    for name in os.environ.keys() - before.keys():
        if name.startswith((GENERATED, "MLFLOW_")):
            del os.environ[name]


def verdicts(folder):
    return {variant["name"]: variant for variant in read(folder / "results/summary.json")["variants"]}


@pytest.mark.slow
def test_commands_get_verdicts_a_report_and_mlflow_runs_and_no_output_holds_their_secrets(
    windtunnel, tmp_path, monkeypatch
):
    monkeypatch.delenv("WINDTUNNEL_DEFER_TRACKING")
    (tmp_path / "params.yaml").write_text("the: script's own\n")
    (tmp_path / "train.sh").write_text(f'{TRAIN}echo "$@" "$WANDB_API_KEY"\ntest "$5" = swordfish-one\n')
    secrets = "--api-key swordfish-one --db=postgres://me:swordfish-two@db/x"
    commands = [
        f"WANDB_API_KEY=swordfish-3 sh train.sh 0 {loss} {{seed}} {secrets}" for loss in ("1.00", "0.90", "1.50")
    ]
    said = windtunnel("compare", "--minimize", LOSS, "--name", "<b>old", "--fail-on", "lost", *commands, status=3)

    summary, judged = read(tmp_path / "results/summary.json"), verdicts(tmp_path)
    assert list(judged) == ["<b>old", "0.90", "1.50"]
    assert summary["metric"].items() >= {"name": "val loss", "goal": "minimize", "tolerance": 0.01}.items()
    assert judged["0.90"]["metric_change"]["estimate"] == pytest.approx(-0.1)
    assert [judged[name]["metric_verdict"] for name in ("0.90", "1.50")] == ["kept", "lost"]
    assert judged["1.50"]["accuracy_verdict"] is None
    assert "Failing because of --fail-on: 1.50 (metric lost)" in said
    with (tmp_path / "results/trials.csv").open() as table:
        assert [row["metric"] for row in csv.DictReader(table)][:3] == ["1.0", "1.001", "1.002"]

    page = (tmp_path / "results/report.html").read_text()
    assert "--api-key ***" in page and "&lt;b&gt;old" in page and "<b>old" not in page
    runs = mlflow_runs(tmp_path)
    trials = [run for run in runs if run.data.tags["kind"] == "trial"]
    assert sorted(run.data.metrics["metric"] for run in trials) == sorted(
        t["metric"] for t in stored(tmp_path).values()
    )
    assert len(runs) == 10
    assert "swordfish" not in said
    assert [name for name, data in contents(tmp_path).items() if b"swordfish" in data] == ["train.sh"]
    assert "1.50" in windtunnel("judge", "results", "--fail-on", "lost", status=3)


@pytest.mark.slow
def test_identical_commands_get_no_winner_and_a_second_run_reuses_their_trials(windtunnel, tmp_path):
    windtunnel("compare", "sleep 0.2", "sleep 0.2", "--repeats", "4", "--fail-on", "slower")
    summary, twin = read(tmp_path / "results/summary.json"), verdicts(tmp_path)["sleep 0.2 (2)"]
    assert (summary["best"], summary["metric"], twin["metric_verdict"]) == (None, None, None)
    assert twin["pairs"] == 4 and twin["time_verdict"] in ("same", "unresolved")
    assert len({trial["seconds"]["total"] for trial in stored(tmp_path).values()}) == 8
    assert "Reused 8 of 8" in windtunnel("compare", "sleep 0.2", "sleep 0.2", "--repeats", "4")


@pytest.mark.slow
def test_a_slower_commit_fails_the_manuals_workflow_with_status_3(windtunnel, tmp_path, commit, monkeypatch):
    steps = YAML(typ="safe").load(ROOT / "docs/ci-gate.yml")["jobs"]["gate"]["steps"]
    (gate,) = [shlex.split(step["run"]) for step in steps if step.get("run", "").startswith("windtunnel")]
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for seconds in (0, 0.7):
        (tmp_path / "train.py").write_text(f"import time\ntime.sleep({seconds})\nprint('val loss 1.5')")
        commit(tmp_path)
    (tmp_path / "train.py").write_text("half an edit")
    assert "--fail-on: change (time slower)." in windtunnel(*gate[1:], status=3)
    assert (tmp_path / "train.py").read_text() == "half an edit"
    assert "Git commit" not in (tmp_path / "results/report.md").read_text()  # the checked-out one did not run


@pytest.mark.parametrize(
    ("words", "repeats"),
    [
        ("", 3),
        ("--fail-on slower", "auto"),
        ("--fail-on slower --repeats 4", 4),
        ("--fail-on slower -S repeats=5", 5),
    ],
)
def test_a_gate_adds_rounds_until_it_has_a_verdict_unless_their_number_is_given(
    windtunnel, monkeypatch, words, repeats
):
    plans = []
    monkeypatch.setattr("windtunnel.cli.compare.run_plan", lambda plan, *_: plans.append(plan))
    windtunnel("compare", "true", "sleep 0", *words.split())
    assert [plan.params.repeats for plan in plans] == [repeats]


@pytest.mark.parametrize(
    ("written", "words", "repeats"),
    [(3, "", 3), (3, "--fail-on slower", "auto"), (5, "--fail-on slower", 5), (3, "--fail-on lost -S repeats=3", 3)],
)
def test_a_studys_gate_adds_rounds_unless_their_number_was_chosen(
    windtunnel, tmp_path, monkeypatch, written, words, repeats
):
    (tmp_path / "params.yaml").write_text(f"repeats: {written}\nscript:\n  command: sh train.sh 0 1\n")
    plans = []
    monkeypatch.setattr("windtunnel.cli.run.run_plan", lambda plan, *_: plans.append(plan))
    windtunnel("run", *words.split())
    assert [plan.params.repeats for plan in plans] == [repeats]


@pytest.mark.slow
def test_run_fails_on_a_verdict_for_a_grid_that_fills_placeholders(windtunnel, tmp_path):
    (tmp_path / "params.yaml").write_text(f"study: losses.yaml\nscript:\n  minimize: '{LOSS}'\n")
    study = "base: {script.command: 'sh train.sh 0 {loss}0 {seed}'}\ngrid: {script.placeholders.loss: [1.5, 2.5]}\n"
    (tmp_path / "losses.yaml").write_text(study)
    assert "loss=2.5 (metric lost)" in windtunnel("run", "--fail-on", "lost", status=3)
    assert verdicts(tmp_path)["loss=2.5"]["metric_change"]["estimate"] == pytest.approx(1)
    windtunnel("train", "--out", "one", "-S", "script.command=sh train.sh 0 0.25")
    assert read(tmp_path / "one/trial.json")["metric"] == 0.25


@pytest.mark.slow
def test_a_command_that_fails_ends_with_its_cause_and_not_as_a_verdict(windtunnel, tmp_path):
    said = windtunnel("compare", "true", "sh -c 'echo no such layer; exit 7'", "--fail-on", "unresolved", status=1)
    assert "exited with status 7" in said and "no such layer" in said
    assert len(stored(tmp_path)) == 2  # the later rounds would give no verdict either
    assert "Its last line: no such layer" in (tmp_path / "results/report.md").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["pyhton train.py", "true"], "pyhton, was not found on PATH"),
        (["true", "train.sh 1"], "Write sh train.sh"),
        (["true", " "], "A command is empty"),
        (["python", "train.py"], "Put each command in quotes"),
        (["true", "sh train.sh | tee log"], "no shell runs it"),
        (["true", "sh 'train.sh"], "never closed"),
        (["true", "echo {env:NO_SUCH_VARIABLE}"], "NO_SUCH_VARIABLE is not set"),
        (["true", "--minimize", "loss"], "needs one, around the number"),
        (["true", "--minimize", "loss (\\S+"], "not a regular expression"),
        (["true", "--minimize", LOSS, "--maximize", LOSS], "not both"),
        (["true", "--minimize", LOSS, "--tolerance", "a bit"], "tolerance is 'a bit'"),
        (["true", "--repeats", "0"], "--repeats is 0; it takes"),
        (["true", "--timeout", "1h"], "--timeout is 1h; it takes a number of seconds above 0."),
        (["true", "--input", "no-data"], "no-data"),
        (["true", "true", "--fail-on", "worse"], "one or more of slower,lost,unresolved"),
        (["true", "--fail-on", "slower"], "needs two variants"),
        (["true", "--name", "a", "--name", "b"], "--name is given 2 times"),
        (["true", "true", "--name", "a", "--name", "a"], "same name twice"),
        (["true", "true", "--revisions", "a", "b"], "--revisions takes one command"),
        (["true", "--revisions", "a", "b"], "git"),
        (["true", "-S", "script.command=false"], "has no place here"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(windtunnel, tmp_path, words, cause):
    assert cause in windtunnel("compare", *words, status=2)
    assert not stored(tmp_path) and not (tmp_path / "results").exists()
