"""In a folder of the user's, only files that we wrote are replaced or deleted."""

import errno
import io
import re
import shutil
import subprocess
import tarfile
from itertools import count

import pytest
from builders import make_plan, make_trial, make_variant
from folders import contents, put
from PIL import Image
from programs import ROOT

from windtunnel.pipeline import out_folder, stages
from windtunnel.pipeline.out_folder import DVC_RESULTS, RESULTS, check_for_results, check_out, publish, write_files
from windtunnel.pipeline.report import write_report
from windtunnel.study.results.folder import read_results
from windtunnel.study.results.own_files import MANIFEST, STUDY_FILES, TRAIN_FILES, TUNE_FILES, mark_as_ours, our_files
from windtunnel.system.errors import BadInput, WindtunnelError


def picture():
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


USERS = {
    "figures/accuracy.png": picture(),
    "figures/private/patients.csv": b"name,diagnosis",
    "traces/x.trace.json.gz": b"mine",
    "trials/my-seeds.json": b"[1, 2]",
    "notes.txt": b"mine",
}


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    """Two studies, as the stages leave them."""
    folders = []
    for name in ("first", "second"):
        folder, variant = tmp_path_factory.mktemp(name), make_variant(name, {"train.epochs": 2})
        put(folder, {f"traces/{name}-0123abcd.trace.json.gz": name.encode()})
        stages.aggregate(make_plan([variant]), [make_trial(variant)], [], folder)
        write_report(read_results(folder), folder)
        mark_as_ours(folder)
        folders.append(folder)
    return folders


@pytest.fixture
def released(tmp_path):
    """The results folder of a project that the first release left."""
    with tarfile.open(ROOT / "tests/formats/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, [one for one in archive if one.name.startswith("results")], filter="data")
    return tmp_path / "results"


def test_a_study_replaces_the_last_and_leaves_the_users_files(project, drafts, tmp_path):
    put(out := tmp_path / "results", USERS)
    for draft in (*drafts, drafts[1]):
        check_for_results(out)
        publish(project, draft, out)
    now = contents(out)
    assert USERS.items() <= now.items()
    assert now.keys() == contents(drafts[1]).keys() | USERS.keys() | {"figures/accuracy.2.png"}
    assert now["figures/accuracy.2.png"] == (drafts[1] / "figures/accuracy.png").read_bytes()
    assert set(re.findall(r"figures/[\w.-]+", now["report.md"].decode())) == our_files(out, ["figures/*"]).keys()
    assert read_results(out) == read_results(drafts[1])
    subprocess.run(["sha256sum", "--check", "--quiet", MANIFEST], cwd=out, check=True)
    assert not publish(project, drafts[1], out)


@pytest.mark.parametrize("has_report", [True, False])
def test_the_first_releases_results_are_replaced_but_not_the_users_copies_of_them(
    project, drafts, released, has_report
):
    if not has_report:  # DVC removes the files that are no longer its outputs, but no folder that the user added to
        (released / "report.md").unlink()
    assert our_files(released).keys() == contents(released).keys()
    trace, trial = (next(released.glob(pattern)).read_bytes() for pattern in ("traces/*", "trials/*"))
    copies = {"figures/baseline.png": (released / "figures/f1.png").read_bytes(), "trials/kept-seed0.json": trial}
    put(released, own := USERS | copies | {"traces/baseline.trace.json.gz": trace})
    check_for_results(released)
    publish(project, drafts[0], released)
    assert own.items() <= contents(released).items()
    assert contents(released).keys() == contents(drafts[0]).keys() | own.keys() | {"figures/accuracy.2.png"}


def test_a_folder_that_was_copied_without_its_manifest_is_recognised(drafts, tune_results, tmp_path):
    for number, source in enumerate((drafts[0], ROOT / "docs/example", tune_results)):
        copy = shutil.copytree(source, tmp_path / str(number), ignore=shutil.ignore_patterns(".*", "traces"))
        assert our_files(copy).keys() == contents(copy).keys()


@pytest.mark.parametrize("name", [name for name in (*STUDY_FILES, *TUNE_FILES, *TRAIN_FILES) if "*" not in name])
def test_the_users_file_among_the_first_releases_is_refused(project, released, name):
    put(released, {name: b'{"format": 1, "accuracy": 0.9}'})
    before = contents(released)
    with pytest.raises(BadInput, match=f"overwrite {released / name}, which"):
        check_out(released, (*STUDY_FILES, *TUNE_FILES, *TRAIN_FILES))
    with pytest.raises(WindtunnelError, match=f"overwrite {released / name}, which"):
        write_files(project, released, {name: b"ours"}, STUDY_FILES)
    assert contents(released) == before


def test_a_file_that_the_user_edited_is_theirs(project, drafts, tmp_path):
    publish(project, drafts[0], out := tmp_path / "results")
    edited = {
        name: b"Look: " + contents(out)[name] for name in ("report.md", "figures/f1.png", *our_files(out, ["traces/*"]))
    }
    put(out, edited)
    with pytest.raises(BadInput, match=r"report\.md, which .* edited since"):
        check_for_results(out)
    (out / "report.md").rename(out / "mine.md")
    edited["mine.md"] = edited.pop("report.md")
    publish(project, drafts[1], out)
    assert edited.items() <= contents(out).items()


@pytest.mark.parametrize("name", ["report.md", "figures"])
@pytest.mark.parametrize("target", ["nowhere", "../paper.md"])
def test_the_users_link_is_not_replaced(tmp_path, name, target):
    put(tmp_path, {"paper.md": b"mine", "results/notes.txt": b"mine"})
    (tmp_path / "results" / name).symlink_to(target)
    with pytest.raises(BadInput, match=f"overwrite .*{name}"):
        check_for_results(tmp_path / "results")


def test_figures_may_be_a_link_to_the_users_folder(project, drafts, tmp_path):
    put(tmp_path, {"paper/accuracy.png": b"mine", "results/notes.txt": b"mine"})
    (tmp_path / "results/figures").symlink_to("../paper")
    publish(project, drafts[0], tmp_path / "results")
    assert (tmp_path / "paper/verdicts.png").exists()
    write_files(project, tmp_path / "results", {}, STUDY_FILES)
    assert contents(tmp_path / "paper") == {"accuracy.png": b"mine"}


@pytest.mark.parametrize("stop", [0, 1, 6, 15])
def test_a_write_that_a_full_disk_cut_short_can_be_repeated(project, drafts, released, monkeypatch, stop):
    write, writes = out_folder.write_atomically, count()

    def filling(path, content):
        if next(writes) == stop:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(out_folder, "write_atomically", filling)
        publish(project, drafts[0], released)
    check_for_results(released)
    publish(project, drafts[1], released)
    assert contents(released) == contents(drafts[1])


def test_a_trial_and_a_study_share_a_folder(project, drafts, released):
    write_files(project, released, {"trial.json": b"first", "model.safetensors": b"first"}, TRAIN_FILES)
    publish(project, drafts[0], released)
    write_files(project, released, {"trial.json": b"second"}, TRAIN_FILES)
    assert contents(released).keys() == contents(drafts[0]).keys() | {"trial.json"}


def test_dvcs_results_are_shown_only_when_they_are_whole_and_newer(project, drafts, monkeypatch):
    def shown():
        out_folder.publish_if_dvc_changed(project, RESULTS)
        return read_results(RESULTS).plan.reference

    monkeypatch.chdir(project.folder)
    shutil.copytree(drafts[0], DVC_RESULTS)
    assert shown() == "first"
    publish(project, drafts[1], RESULTS)  # as `windtunnel run` does
    assert shown() == "second"
    publish(project, drafts[0], RESULTS)
    shutil.copy(drafts[1] / MANIFEST, DVC_RESULTS)
    assert shown() == "first"
    shutil.rmtree(DVC_RESULTS)
    shutil.copytree(drafts[1], DVC_RESULTS)
    assert shown() == "second"
    with pytest.raises(BadInput, match="DVC replaces"):
        check_for_results(DVC_RESULTS)
