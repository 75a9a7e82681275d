import hashlib
import os
import shutil
import tarfile
from itertools import count

import pytest
from builders import make_trial, make_variant
from folders import put
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import ROOT
from tracking.fake_study import artifact, files_of, notices, plan_of, runs_of, store, write_results

from windtunnel.cli import sync as sync_command
from windtunnel.config.choice import Attempt, Choice
from windtunnel.pipeline.cleanup import free
from windtunnel.pipeline.tracking import sync
from windtunnel.study.results import folder as results
from windtunnel.study.results.own_files import mark_as_ours
from windtunnel.study.store import merge as merge_module
from windtunnel.study.store.merge import merge
from windtunnel.study.store.records import Profile, Record
from windtunnel.study.store.store import Store
from windtunnel.study.store.studies import keep_study, report_files, stored_studies
from windtunnel.system.errors import BadInput, WindtunnelError
from windtunnel.system.project import Project
from windtunnel.tracking.destination import Destination

VARIANT = make_variant("plain", {"train.epochs": 1})
PLAN = plan_of([VARIANT])
WEIGHTS = hashlib.sha256(b"weights").hexdigest()


def measured(sitting, name="aa-1", seed=0, **fields):
    origin = make_trial(VARIANT).origin.model_copy(update={"sitting": sitting})
    return make_trial(VARIANT, seed, id=name, origin=origin, weights_sha256=WEIGHTS, **fields)


def machine(home, *trials):
    """A project that measured and reported these trials, with a profile."""
    project, out = Project(home, home), write_results(home / "results")
    for trial in trials:
        store(project, trial)
    profile = Profile(**trials[0].model_dump(include=set(Record.model_fields)))
    for folder, name in ((home / "draft", "trace.json.gz"), (out / "traces", "plain.trace.json.gz")):
        folder.mkdir()
        (folder / name).write_text(f"trace of {home.name}")
    Store(project).profiles.add(profile, home / "draft")
    results.write_results(out, PLAN, trials, [profile.model_copy(update={"trace": "traces/plain.trace.json.gz"})])
    mark_as_ours(out)
    keep_study(project, PLAN, trials, out, {})
    return project


def sittings(project):
    return {trial.id: trial.origin.sitting for trial in Store(project).trials.all()}


@pytest.fixture
def theirs(tmp_path):
    return machine(tmp_path / "theirs", measured("theirs"), measured("theirs", "bb-1", 1))


@pytest.fixture
def empty(tmp_path):
    return Project(tmp_path / "empty", tmp_path / "empty")


@pytest.mark.slow
def test_a_merge_keeps_both_measurements_and_fills_mlflow_once(project, theirs, monkeypatch, caplog):
    machine(project.home, measured("ours"))
    before, source = files_of(Store(project).root), files_of(theirs.home)
    monkeypatch.chdir(project.home)
    caplog.set_level("INFO", "windtunnel")
    sync_command.sync(theirs.home)
    assert "trials 2, profiles 1, studies 1." in caplog.text
    after = files_of(Store(project).root)
    assert before.items() <= after.items()
    assert sittings(project) == {"aa-1": "ours", "aa-2": "theirs", "bb-1": "theirs"}
    assert (after["trials/aa-2/model.safetensors"], after["profiles/aa-2/trace.json.gz"]) == (
        b"weights",
        b"trace of theirs",
    )
    assert {study.trials for study in stored_studies(project)} == {("aa-1",), ("aa-2", "bb-1")}

    for place in (".", ".windtunnel", ".windtunnel/store", "results"):
        assert not merge(project, theirs.home / place)
    sync_command.sync(project.home)
    assert (files_of(Store(project).root), files_of(theirs.home)) == (after, source)
    trials, studies = runs_of(project), runs_of(project, kind="study")
    members = [
        sorted(t.data.tags["windtunnel.trial"] for t in trials if s.info.run_id in t.data.tags.values())
        for s in studies
    ]
    assert (len(trials), sorted(members)) == (3, [["aa-1"], ["aa-2", "bb-1"]])
    assert artifact(project, studies[0], "figures/time.png") == "figures/time.png"

    # Their own sync to the same database finds the trial that has another number here.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Destination(project).uri)
    sync(theirs)
    assert (len(runs_of(project)), len(runs_of(project, kind="study"))) == (3, 2)
    assert notices(caplog) == []


def test_results_give_the_records_and_a_store_adds_their_files_later(empty, theirs, tmp_path):
    pulled = shutil.copytree(theirs.home / "results", tmp_path / "clone" / "results")
    cached = tmp_path / "cache" / "files" / "md5" / "ab" / "cdef"  # as DVC's cache.type=symlink leaves it
    cached.parent.mkdir(parents=True)
    (pulled / "report.html").rename(cached)
    (pulled / "report.html").symlink_to(cached)
    assert merge(empty, pulled.parent) == {"trials": 2, "profiles": 1, "studies": 1}
    assert merge(empty, theirs.state) == {"files": 6}
    ours, original = (files_of(Store(each).root) for each in (empty, theirs))
    assert ours.keys() == original.keys()
    assert [name.rpartition("/")[2] for name in ours if ours[name] != original[name]] == ["study.json"]


def chosen_by(attempts, name, seed=0, started="2026-01-01T00:00:00"):
    trial, choice = measured("theirs", name, seed), Choice(on=(), steps=1, attempts=attempts)
    return trial.model_copy(update={"origin": trial.origin.model_copy(update={"choice": choice, "started": started})})


@pytest.mark.parametrize("source", ["results", ".windtunnel"])
def test_auto_gains_the_latest_measurements_of_the_merged_trials_and_keeps_its_own(empty, tmp_path, source):
    new, shared = "a" * 20, "b" * 20
    own, superseded, finished, rival = (
        Attempt(on=(), seconds=seconds, key=key) for seconds, key in enumerate((shared, new, new, shared))
    )
    ended, ended_rival = (one.model_copy(update={"ended_after": 5.0}) for one in (finished, rival))
    later = chosen_by(
        (finished, ended, rival, ended_rival, Attempt(on=(), seconds=1)), "aa-1", 1, "2026-02-01T00:00:00"
    )
    theirs, table = machine(tmp_path / "theirs", later, chosen_by((superseded,), "bb-1")), Store(empty).attempts
    table.put(own)
    assert merge(empty, theirs.home / source)["attempts"] == 2
    assert [table.get(key, is_ended) for key in (new, shared) for is_ended in (False, True)] == [
        finished,
        ended,
        own,
        None,
    ]
    assert not merge(empty, theirs.home / source)


def test_a_merged_study_links_its_own_trace(project, theirs):
    machine(project.home, measured("ours"))
    merge(project, theirs.home)
    traces = {
        study.trials: report_files(project, study)["traces/plain.trace.json.gz"] for study in stored_studies(project)
    }
    assert traces[("aa-1",)].read_text() == f"trace of {project.home.name}"
    assert traces["aa-2", "bb-1"].read_text() == "trace of theirs"


@pytest.mark.parametrize("source", ["results", ".windtunnel"])
@pytest.mark.parametrize("released", [False, True])
def test_none_of_the_users_files_is_merged_or_offered_to_mlflow(empty, theirs, tmp_path, released, source):
    """The first release copied all of figures/ to the store, so its studies may hold the user's files too."""
    if released:
        theirs = Project(tmp_path / "old", tmp_path / "old")
        with tarfile.open(ROOT / "tests/formats/format-1.tar.xz") as archive:
            archive.extractall(theirs.home, filter="data")
    folder = theirs.home / "results" if source == "results" else next(theirs.state.glob("store/studies/*"))
    names = ("figures/private/patients.csv", "figures/patients.csv", "figures/scan.png", "metrics.json", "notes.txt")
    put(folder, dict.fromkeys(names, b"private"))
    (folder / "figures/link.png").symlink_to(folder / "notes.txt")
    (folder / "trials.csv").unlink()
    (folder / "trials.csv").symlink_to(folder / "notes.txt")
    assert merge(empty, theirs.home / source)["studies"] == 1
    assert b"private" not in files_of(empty.state).values()
    for project in (empty, theirs):
        (study,) = stored_studies(project)
        offered = report_files(project, study)
        assert b"private" not in [path.read_bytes() for path in offered.values()]
        assert {"report.html", "summary.json", "figures/f1.png" if released else "figures/time.png"} <= offered.keys()


def test_bad_records_are_named_and_skipped_and_nothing_is_written_elsewhere(empty, theirs, tmp_path, caplog):
    root = Store(theirs).trials.root
    good = (root / "aa-1" / "trial.json").read_text()
    bad = {
        "bb-1": good[:100],
        "c1-1": good.replace("aa-1", "c1-1").replace('"format": 1', '"format": 2', 1),
        "c2-1": good.replace("aa-1", "../../../../escaped-1"),
        "c3-1": good,
        "c4-1": good.replace("aa-1", "c4-1").replace("2026-01-01T", "noon"),
        "c5-x": good.replace("aa-1", "c5-x"),
        "c6 ..-1": good.replace("aa-1", "c6 ..-1"),
        "c9-1": chosen_by((Attempt(on=(), seconds=1, key="a" * 20),), "c9-1")
        .model_dump_json()
        .replace("a" * 20, "../a"),
    }
    for name, text in bad.items():
        (root / name).mkdir(exist_ok=True)
        (root / name / "trial.json").write_text(text)
    (root / "c7-1").symlink_to(root / "aa-1")
    (root / "c8-1").mkdir()
    os.mkfifo(root / "c8-1" / "trial.json")
    (tmp_path / "private").write_text("private")
    (root / "aa-1" / "log.txt").unlink()
    (root / "aa-1" / "log.txt").symlink_to(tmp_path / "private")
    (root / "aa-1" / "model.safetensors").write_text("weig")
    before = files_of(tmp_path)

    assert merge(empty, theirs.state) == {"trials": 1, "profiles": 1, "skipped": 13}
    for name in (*bad, "c7-1", "c8-1", "log.txt", "model.safetensors", "studies/"):
        assert any(name in notice for notice in notices(caplog)), name
    written = {name for name in files_of(tmp_path).keys() - before.keys() if not name.endswith(".lock")}
    assert written == {"empty/.windtunnel/.gitignore"} | {
        f"empty/.windtunnel/store/{name}"
        for name in (
            "trials/aa-1/trial.json",
            "trials/aa-1/samples.jsonl",
            "profiles/aa-1/profile.json",
            "profiles/aa-1/trace.json.gz",
        )
    }


def test_a_merge_holds_the_lock_and_carries_on_after_a_stop_at_any_file(theirs, tmp_path, monkeypatch):
    whole, copy = files_of(Store(theirs).root), merge_module.copy_hiding
    for stop in (0, 2, 4, 6, 9):
        project, copies = Project(tmp_path / str(stop), tmp_path / str(stop)), count()

        def stopping(source, target, stop=stop, copies=copies, project=project):
            if next(copies) == stop:
                with pytest.raises(WindtunnelError, match="is running"):
                    free(project, [])
                raise KeyboardInterrupt
            copy(source, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(merge_module, "copy_hiding", stopping)
            merge(project, theirs.state)
        part = files_of(Store(project).root)
        begun = {tuple(name.split("/")[:2]) for name in part}
        assert part == {name: content for name, content in whole.items() if tuple(name.split("/")[:2]) in begun}
        merge(project, theirs.state)
        assert files_of(Store(project).root) == whole


@pytest.mark.slow
@settings(max_examples=15)
@given(*[st.dictionaries(st.integers(1, 4), st.sampled_from("wxyz"), min_size=1)] * 2)
def test_merging_both_ways_gives_each_store_every_measurement_once(tmp_path_factory, one, other):
    folder = tmp_path_factory.mktemp("merge")
    projects = [Project(folder / name, folder / name) for name in "ab"]
    for project, numbered in zip(projects, (one, other), strict=True):
        for sitting, number in {sitting: number for number, sitting in numbered.items()}.items():
            store(project, measured(sitting, f"aa-{number}"))
    for project, source in (projects, projects[::-1]):
        before = sittings(project)
        merge(project, source.home)
        assert before.items() <= sittings(project).items()
        assert sorted(sittings(project).values()) == sorted({*one.values(), *other.values()})
        assert not merge(project, source.home)


@pytest.mark.parametrize("name", ["missing", "."])
def test_a_folder_without_records_is_refused(empty, tmp_path, name):
    with pytest.raises(BadInput, match=r"--from is .*Give a project"):
        merge(empty, tmp_path / name)
