"""The new project in which benchmarks/records.py and startup.py take a cold time."""

import subprocess
from itertools import pairwise
from types import SimpleNamespace

import pytest

from windtunnel.config.load import load_params
from windtunnel.config.resolved import DataSource
from windtunnel.system.errors import WindtunnelError
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.data import catalog


@pytest.fixture
def cold(benchmark, tmp_path, monkeypatch):
    """Returns the project and the parameters of each command, which is not run."""
    records = benchmark("records")
    monkeypatch.chdir(tmp_path)

    def commands(*settings, status=0):
        seen = []

        def run(words, cwd, **_):
            given = [word for before, word in pairwise(words) if before == "-S"]
            seen.append((Project(cwd, cwd), load_params(Project(cwd, cwd), given)))
            return subprocess.CompletedProcess(words, status)

        monkeypatch.setattr(records, "subprocess", SimpleNamespace(run=run))
        records.cold_seconds(settings, tmp_path / "cold")
        return seen

    return commands


@pytest.mark.parametrize("in_file", [False, True])
def test_a_relative_data_path_is_found_from_the_new_project(cold, tmp_path, in_file):
    if in_file:
        (tmp_path / "params.yaml").write_text("data: {path: 'copy #1'}")
    data, _, run = cold(*([] if in_file else ["data.path='copy #1'"]))
    assert data[1].data.path == run[1].data.path == str(tmp_path / "copy #1")


@pytest.mark.slow
def test_the_new_project_has_the_data_that_this_one_obtained(cold, monkeypatch):
    stored = catalog.prepare(DataSource("digits"), Project.here())
    monkeypatch.setattr(catalog, "_obtain", lambda name: pytest.fail(f"{name} was obtained again."))
    project, _ = cold("data.name=digits")[-1]
    assert catalog.prepare(DataSource("digits"), project).info == stored.info


def test_a_command_that_fails_is_named(cold):
    with pytest.raises(WindtunnelError, match="`windtunnel data` failed"):
        cold(status=2)
