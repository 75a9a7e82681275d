"""MLflow, metrics.json and the report say the same of a study."""

import html
import json
import re
import shlex
from pathlib import Path
from tempfile import mkdtemp

import pytest
from builders import make_machine, make_trial, make_variant
from programs import ROOT
from report.samples import profile_of, rounds_of
from tracking.fake_study import artifact, client_of, notices, plan_of, runs_of, store

from windtunnel.config.load import load_params
from windtunnel.config.params import Params
from windtunnel.pipeline.report import describe
from windtunnel.pipeline.tracking import open_tracker, sync
from windtunnel.pipeline.workloads import make_plan
from windtunnel.report.render.markdown import to_markdown
from windtunnel.report.render.web import to_html
from windtunnel.study.results.folder import read_results, summary_of, write_results
from windtunnel.study.results.metrics import metrics
from windtunnel.study.store.store import Store
from windtunnel.study.store.studies import Study, studies_folder
from windtunnel.system.project import Project
from windtunnel.tracking.names import study_name, trial_name
from windtunnel.tracking.study_run import description
from windtunnel.workloads.classifier.tracking import ClassifierTracking

H100 = make_machine((9, 0))
SHORT = {"train.epochs": 1}


@pytest.fixture
def report(project, caplog):
    """Writes a study's results and logs them. Gives the results, metrics.json and the study's run."""

    def write(plan, trials, profiles=()):
        folder, before = Path(mkdtemp(dir=project.home)), runs_of(project, kind="study")
        write_results(folder, plan, [store(project, trial) for trial in trials], profiles)
        results = read_results(folder)
        page = describe(results)
        (folder / "report.html").write_text(to_html(page))
        open_tracker(project, Params()).log_study(plan, trials, folder)
        assert notices(caplog) == []
        (run,) = [run for run in runs_of(project, kind="study") if run.info not in [old.info for old in before]]
        return results, json.loads((folder / "metrics.json").read_text()), run

    return write


def described(run):
    return html.unescape(run.data.tags["mlflow.note.content"])


@pytest.mark.slow
def test_an_unresolved_speed_up_never_stands_alone(report):
    old, new = make_variant("old", SHORT), make_variant("new", SHORT | {"optim.lr": 0.2}, automatic=("optim.lr",))
    trials = rounds_of(old, 50) + [make_trial(new, *each, noise=("busy_host",)) for each in enumerate((10, 25, 50))]
    results, row, run = report(plan_of([old, new]), trials)
    judged = results.summary.variant("new")
    words = {"variant": "new", "reference": "old", "time_verdict": "unresolved"}
    words |= {"accuracy_verdict": judged.accuracy_verdict, "answer": "no variant is shown to be faster than old; noisy"}
    figures = {"speedup": judged.speedup.estimate, "learning_rate": 0.2}
    figures |= {"speedup_low": judged.speedup_bounds.low, "speedup_high": judged.speedup_bounds.high}
    figures |= {"accuracy_change_low": judged.accuracy_bounds.low, "accuracy_change_high": judged.accuracy_bounds.high}
    assert figures["speedup_low"] < 1 < 2 < figures["speedup"]
    assert (words | figures | {"noisy": True}).items() <= row.items()
    assert (words | {"noisy": "true"}).items() <= run.data.tags.items()
    assert figures.items() <= run.data.metrics.items()
    assert run.info.run_name == "study speedups (new: unresolved)"
    assert (run.data.params["optim.lr"], run.data.params["resolved.optim.lr"]) == ("auto", "0.2")
    mark = next(describe(results).charts()).panels[0].marks[1]
    assert f"| new | old | {mark.value[:-1]}x unresolved ({mark.detail}), noisy |" in described(run)


def test_the_answer_names_the_winner_although_the_figures_are_the_references(tune_results):
    results = read_results(tune_results)
    best = results.summary.variant(results.summary.best)
    row = metrics(results.plan.model_copy(update={"own": "start"}), results.summary)
    assert (row["variant"], row["speedup"], row["time_verdict"]) == ("start", 1, "reference")
    assert re.match(
        rf"{best.name} is {best.speedup.estimate:.2f}x \(.*\) as fast as start; accuracy kept", row["answer"]
    )
    row = metrics(results.plan.model_copy(update={"own": best.name}), results.summary)  # as `tune` reports it
    assert (row["speedup"], row["reference"], row["time_verdict"]) == (best.speedup.estimate, "start", "faster")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "timing_only"),
    [
        ([], False),
        (["measure.timing_only=true"], False),
        (["measure.timing_only=true", "data.name=folder", "data.image_size=32"], True),
        (["measure.timing_only=true", "model.name=resnet18", "model.pretrained=true"], True),
        (["data.name=synthetic"], True),
    ],
    ids=["ordinary", "nothing replaced", "images", "weights", "synthetic"],
)
def test_all_views_agree_on_what_is_timing_only(settings, timing_only, report, project, plan_for):
    plan = plan_for(*settings, "train.epochs=1")
    plan = plan.model_copy(update={"variants": plan.variants[::2]})
    trials = [make_trial(variant, 0, accuracy=0.8765) for variant in plan.variants]
    results, row, run = report(plan, trials)
    page, trial_runs = describe(results), runs_of(project)
    labelled = {
        "plan": plan.timing_only,
        "notice": any("is timing only" in notice for notice in plan.notices),
        "answer": "timing only" in page.answer.lower(),
        "setting": "timing only" in page.setting,
        "summary": "timing only" in str(results.summary.variants[1].notes),
        "metrics.json": row.get("timing_only", False) and row["accuracy_verdict"] == "timing only",
        "study's run": run.data.tags.get("timing_only") == "true" and "| timing only |" in described(run),
        "trials' runs": {each.data.params["timing_only"] for each in trial_runs} == {"true"},
    }
    assert labelled == dict.fromkeys(labelled, timing_only)
    scored = {
        "report": "87.65%" in to_markdown(page),
        "metrics.json": row["accuracy"] is not None,
        "MLflow": any("accuracy" in key for each in (run, *trial_runs) for key in each.data.metrics),
    }
    assert scored == dict.fromkeys(scored, not timing_only)
    idle = "measure.timing_only=true" in settings and not timing_only
    assert any("replaced nothing" in notice for notice in plan.notices) == idle


@pytest.fixture(scope="module")
def plan_for(tmp_path_factory):
    """With one state for all, so that each model is inspected once."""
    project = Project(*[tmp_path_factory.mktemp("plans")] * 2)

    def plan(*settings):
        params = load_params(project, ["model.name=tiny", "tracking.log_model=false", *settings])
        return make_plan(params, H100, project)

    return plan


@pytest.mark.preloaded
def test_the_manuals_filters_find_the_runs_of_its_example(report, project, plan_for, monkeypatch):
    section = (
        (ROOT / "docs" / "tracking.md").read_text().partition("## Compare three batch sizes")[2].partition("## ")[0]
    )
    sizes, command = re.search(r"for size in (.*); do dvc exp run (.*); done", section).groups()
    for size in sizes.split():
        words = shlex.split(command.replace("$size", size))
        options = list(zip(words[::2], words[1::2], strict=True))
        name = dict(options)["--name"]
        monkeypatch.setenv("DVC_EXP_NAME", name)
        plan = plan_for(*(value for option, value in options if option == "-S"), "train.epochs=1")
        trials = [make_trial(plan.variants[0], seed, id=f"{size}{seed:04}-1") for seed in range(plan.params.repeats)]
        origin = trials[0].origin.model_copy(update={"dvc_experiment": name})
        report(plan, [trial.model_copy(update={"origin": origin}) for trial in trials])
    filters = re.findall(r"^\| `(.*)` \| (\d+) runs", section, re.MULTILINE)
    assert len(filters) == section.count("\n| `") > 0
    client = client_of(project)
    experiment = client.get_experiment_by_name("windtunnel").experiment_id
    assert [(text, str(len(client.search_runs([experiment], text)))) for text, _ in filters] == filters


@pytest.mark.preloaded
def test_a_name_is_short_and_starts_with_what_differs(plan_for):
    def names(*settings):
        plan = plan_for("model.name=auto", *settings)
        return [
            *(trial_name(make_trial(variant, 2), ClassifierTracking()) for variant in plan.variants),
            study_name(plan, None, ClassifierTracking()),
        ]

    assert names("train.batch_size=256", "repeats=5") == [
        *("tutorial seed=2", "classic seed=2", "tuned batch_size=256 seed=2", "batch_size=256 study speedups")
    ]
    assert names("optim.lr=0.05")[::2] == ["tutorial lr=0.05 seed=2", "tuned lr=0.05 seed=2"]
    many = ("data.name=cifar100", "data.fraction=0.5", "model.name=tiny", "train.amp=bf16")
    start = "amp=bf16 model=tiny data=cifar100"
    assert names("study=single", *many) == [f"{start} single seed=2", f"{start} study single"]


@pytest.mark.slow
def test_every_link_leads_to_an_artifact_and_only_our_files_are_logged(report, project, tmp_path):
    variant = make_variant("tuned", SHORT)
    trial = make_trial(variant)
    profile = profile_of(trial, variant, 1, 0, 4, 0, 1)
    (files := tmp_path / "profile").mkdir()
    (files / "trace.json.gz").write_text("the trace")
    Store(project).profiles.add(profile.model_copy(update={"trace": None}), files)
    _, _, run = report(plan_of([variant]), [trial], [profile])
    assert re.findall(rf"\(#/experiments/\d+/runs/{run.info.run_id}/artifacts/(.*?)\)", described(run)) == [
        *("report.html", profile.trace)
    ]
    assert f"<code>{profile.trace}</code>" in artifact(project, run, "report.html")
    assert "<a " not in artifact(project, run, "report.html")
    assert artifact(project, run, profile.trace) == "the trace"

    (stored,) = studies_folder(project).iterdir()
    (stored / "figures" / "private").mkdir(parents=True)
    (stored / "figures" / "private" / "patients.csv").write_text("private")
    sync(project)
    assert list((project.state / "mlflow").rglob("patients.csv")) == []


def test_a_large_studys_description_is_cut_between_its_lines():
    plan = plan_of([make_variant(f"{number} {'long ' * 40}") for number in range(24)])
    study = Study(id="1", plan=plan, trials=(), reported="2026-01-01", git_commit=None, dvc_experiment=None)
    text = description(study, summary_of(plan, []), "#/run", [], [])
    assert len(text) <= 5000
    assert text.endswith(" |\n\nThe report has the rest.")
