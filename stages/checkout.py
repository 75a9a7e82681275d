"""Imported first by every stage, so that it runs this checkout's code in the project's environment."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

_FOLDER = Path(__file__).absolute().parents[1]
_VENV = Path(os.environ.get("DVC_ROOT", _FOLDER)) / ".venv"

# `.venv/bin/dvc repro` without activating the environment starts the system's Python.
if find_spec("windtunnel") is None and (_VENV / "bin" / "python").exists() and Path(sys.prefix) != _VENV:
    os.execv(_VENV / "bin" / "python", [str(_VENV / "bin" / "python"), *sys.argv])

# A queued experiment is a copy of the project, but an editable install points at the original's code.
sys.path.insert(0, str(_FOLDER / "src"))
