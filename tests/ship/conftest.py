import os
import shutil
import subprocess

import pytest
from programs import ROOT


@pytest.fixture(autouse=True)
def plain_host(monkeypatch):
    """These tests also run in the container, and under any git settings."""
    for name in [
        name for name in os.environ if name.startswith(("APPTAINER_", "SINGULARITY_", "GIT_AUTHOR", "GIT_COMM"))
    ]:
        monkeypatch.delenv(name)
    for name in ("IN_CONTAINER", "IMAGE", "CUDA", "MOUNTS", "DEFER_TRACKING"):
        monkeypatch.delenv(f"WINDTUNNEL_{name}", raising=False)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)


@pytest.fixture(scope="session")
def download():
    """Returns a function that copies the project as an archive of it would hold it, with no .git."""

    def copy(to):
        parts = ["src", "stages", "studies", "environment", ".dvc/config", ".dvc/.gitignore", "run", "Dockerfile"]
        parts += [".dockerignore", ".dvcignore", ".gitignore", "README.md", "dvc.yaml", "params.yaml", "pyproject.toml"]
        (to / ".dvc").mkdir(parents=True)
        for part in parts:
            if (ROOT / part).is_dir():
                shutil.copytree(ROOT / part, to / part, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / part, to / part)
        return to

    return copy


@pytest.fixture(scope="session")
def commit():
    """Returns a function that commits all of a folder, in a new repository if need be, and gives the commit."""

    def everything(folder):
        git = ["git", "-c", "user.name=tests", "-c", "user.email=tests", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "--allow-empty", "-m", "All"], ["rev-parse", "HEAD"]):
            done = subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True, text=True)
        return done.stdout.strip()

    return everything
