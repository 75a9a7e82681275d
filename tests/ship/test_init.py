import shutil
import subprocess
from copy import deepcopy

import pytest
from programs import ROOT
from ruamel.yaml import YAML

from windtunnel.cli import template
from windtunnel.cli.init import ASIDE, init
from windtunnel.config.errors import BadInput


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def is_ignored(folder, *paths):
    return subprocess.run(["git", "check-ignore", *paths], cwd=folder, capture_output=True).returncode == 0


def test_every_path_of_the_pipeline_is_in_the_project_or_made_by_a_stage(tmp_path):
    init(tmp_path)
    template.write_digests(tmp_path)
    ours, theirs = (YAML(typ="safe").load(folder / "dvc.yaml") for folder in (ROOT, tmp_path))
    assert list(theirs["stages"]) == ["code", *ours["stages"]]
    for name, stage in ours["stages"].items():
        _, launcher, script = theirs["stages"][name]["cmd"].split()
        assert (tmp_path / launcher).exists() and stage["cmd"].endswith(f"stages/{script}.py")
        deps = theirs["stages"][name].get("deps", [])
        assert len(set(deps)) == len(stage.get("deps", []))
        assert all((tmp_path / path).exists() or path in template.outputs() for path in deps)
    assert (tmp_path / theirs["plots"][0]["accuracy"]["template"]).exists()
    assert (tmp_path / "params.yaml").read_bytes() == (ROOT / "params.yaml").read_bytes()


def test_an_upgrade_changes_the_digest_of_what_it_changed_alone(tmp_path, monkeypatch):
    package = shutil.copytree(template.PACKAGE, tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(template, "PACKAGE", package)
    template.write_digests(tmp_path / "old")
    put(package, {"report/content/new.py": b"", "data/__pycache__/feeds.pyc": b"x"})
    template.write_digests(tmp_path / "new")
    changed = {name for name, _ in contents(tmp_path / "old").items() ^ contents(tmp_path / "new").items()}
    assert [name for name, stage in template.pipeline()["stages"].items() if changed & {*stage.get("deps", ())}] == [
        "plot"
    ]


@pytest.mark.parametrize(
    ("own", "aside"),
    [
        ({"stages/train.py": b"mine", "build/app.o": b"mine", "results/mine.csv": b"mine"}, False),
        ({".dvc/config": b"[core]\n    remote = mine\n"}, False),
        ({"params.yaml": b"repeats: 2\n"}, False),
        ({f"results/{name}": b"" for name in ("plan.json", "summary.json", "report.html")}, True),
        ({"dvc.yaml": b"stages: {}\n", ".dvc/config": b""}, True),
        ({"params.yaml": b"prepare:\n  split: 0.2\n"}, True),
        ({"params.yaml": b"\xff\x00 [not yaml"}, True),
        ({"results/metrics.json": b"{}"}, True),
        ({"results/figures/paper.png": b"mine"}, True),
        ({"build": b"#!/bin/sh\n"}, True),
        ({"stages/windtunnel/stage.py": b"mine"}, True),
    ],
)
def test_nothing_is_overwritten_or_left_for_dvc_to_delete(tmp_path, commit, own, aside):
    put(tmp_path, own)
    commit(tmp_path)
    init(tmp_path)
    after = contents(tmp_path)
    assert own.items() <= after.items()
    place = tmp_path / ASIDE if aside else tmp_path
    assert template.edition_of(place / "dvc.yaml") and (place / ".dvc/config").exists()
    assert not aside or {name.partition("/")[0] for name in after.keys() - own.keys()} == {ASIDE}
    assert not is_ignored(tmp_path, "--no-index", *after)
    assert is_ignored(place, ".windtunnel/store") and is_ignored(place, "results/report.html")
    init(tmp_path)
    assert contents(tmp_path) == after


def test_the_results_of_windtunnel_run_are_no_obstacle(tmp_path):
    put(tmp_path, {f"results/{name}": b"" for name in ("plan.json", "summary.json", "report.html")})
    init(tmp_path)
    assert (tmp_path / "dvc.yaml").exists()


def test_a_picture_of_the_users_among_our_figures_is_kept_from_dvc(tmp_path):
    put(tmp_path, {f"results/{name}": b"" for name in ("plan.json", "summary.json", "report.html", "figures/my.png")})
    init(tmp_path)
    assert not (tmp_path / "dvc.yaml").exists() and (tmp_path / "windtunnel-pipeline/dvc.yaml").exists()


@pytest.mark.parametrize("old", [b"*.log", b"*.log\n", b"*.log\r\n/.windtunnel/\r\n", b"\xef\xbb\xbf*.log\n# caf\xe9"])
def test_an_ignore_file_keeps_its_bytes_and_its_meaning(tmp_path, commit, old):
    put(tmp_path, {".gitignore": old})
    commit(tmp_path)
    init(tmp_path)
    new = (tmp_path / ".gitignore").read_bytes()
    assert new.startswith(old) and new.count(b"/.windtunnel/") == 1
    assert is_ignored(tmp_path, "a.log") and is_ignored(tmp_path, "build/plan.json")


def test_a_second_init_keeps_edits_and_restores_what_is_missing(tmp_path):
    init(tmp_path)
    first = contents(tmp_path)
    edits = {
        "params.yaml": b"typo: 1\n",
        "dvc.yaml": first["dvc.yaml"] + b"# mine\n",
        "dvc.lock": b"",
        "build/plan.json": b"",
    }
    put(tmp_path, edits)
    shutil.rmtree(tmp_path / "stages")
    init(tmp_path)
    assert contents(tmp_path) == first | edits
    (tmp_path / "dvc.yaml").unlink()  # as the notice about an old edition says
    init(tmp_path)
    assert contents(tmp_path) == first | edits | {"dvc.yaml": first["dvc.yaml"]}


def test_a_pipeline_from_another_release_is_pointed_out(tmp_path, monkeypatch):
    notices = []
    monkeypatch.setattr(template.log, "warning", lambda *words: notices.append(words))
    init(tmp_path)
    template.write_digests(tmp_path)
    assert notices == []
    original = deepcopy(template._original())
    original["stages"]["train"]["deps"].append("src/windtunnel/models")
    monkeypatch.setattr(template, "_original", lambda: original)
    template.write_digests(tmp_path)
    assert len(notices) == 1 and "windtunnel init" in str(notices)


def test_dvc_is_told_while_there_is_no_git(tmp_path, commit, capsys):
    put(tmp_path, {".gitignore": b"ignored/\n"})
    for folder in (tmp_path, tmp_path / "ignored/new folder"):
        init(folder)
        assert "no_scm = true" in (folder / ".dvc/config.local").read_text()
        assert "git init" in capsys.readouterr().out
        commit(folder)
        init(folder)
        assert not (folder / ".dvc/config.local").exists()
        assert "git init" not in capsys.readouterr().out


def test_what_cannot_hold_the_pipeline_is_refused_untouched(tmp_path):
    own = {"file": b"", "full/dvc.yaml": b"", f"full/{ASIDE}/dvc.yaml": b""}
    put(tmp_path, own)
    (tmp_path / "dangling").symlink_to("nowhere")
    for name in ("file", "file/below", "full", "dangling"):
        with pytest.raises(BadInput, match=name.partition("/")[0]):
            init(tmp_path / name)
    assert contents(tmp_path) == own
