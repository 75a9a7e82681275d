"""Which commit and which DVC experiment a run belongs to."""

import os
import subprocess

from windtunnel.config.project import Project


def git_commit(project: Project) -> str | None:
    if baseline := os.environ.get("DVC_EXP_BASELINE_REV"):
        return baseline  # a queued experiment's own HEAD is a temporary commit
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], cwd=project.home, capture_output=True, text=True)
    except OSError:
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def dvc_experiment() -> str | None:
    return os.environ.get("DVC_EXP_NAME")
