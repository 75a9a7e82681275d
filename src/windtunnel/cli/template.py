"""Windtunnel's own pipeline, adapted to a project that has the package installed and none of its code.

Such a project's stages run the package's scripts, so an upgrade leaves nothing stale behind. DVC can't depend on
files outside the project: a first stage writes their digests, and the others depend on those.
"""

import hashlib
import io
import json
import logging
import re
import runpy
import sys
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from windtunnel.cli.console import plain_errors
from windtunnel.config.environment import PACKAGE
from windtunnel.config.errors import WindtunnelError
from windtunnel.config.files import write_atomically

log = logging.getLogger(__name__)
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parents[1]
STAGES, DIGESTS = "stages/windtunnel", "build/code"
_SOURCE = "src/windtunnel"
_HEADING = re.compile(r"^# Written by `windtunnel init`, edition (\w+)\.", re.MULTILINE)
_RENEW = "Move dvc.yaml away and run `windtunnel init` again."
# Projects keep their copy for ever, so `run_stage` must stay where this imports it from.
_LAUNCHER = '''\
"""Runs a stage of the installed Windtunnel."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

# `.venv/bin/dvc repro` without activating the environment starts the system's Python.
if find_spec("windtunnel") is None:
    project = Path(os.environ.get("DVC_ROOT", ".")).absolute()
    venv = next((path for path in (project / ".venv", project.parent / ".venv") if path.exists()), None)
    if venv and Path(sys.prefix) != venv and (venv / "bin" / "python").exists():
        os.execv(venv / "bin" / "python", [str(venv / "bin" / "python"), *sys.argv])
    sys.exit("Error: this Python lacks Windtunnel. Activate the environment that you installed it in.")

from windtunnel.cli.template import run_stage

run_stage(sys.argv[1])
'''


@cache
def _original() -> dict[str, Any]:
    return YAML(typ="safe").load(TEMPLATE / "dvc.yaml")


def _is_code(path: str) -> bool:
    return path.startswith((_SOURCE, "stages/"))


def _digest_file(path: str) -> str:
    return f"{DIGESTS}/{path.replace('/', '.')}.sha256"


def pipeline() -> dict[str, Any]:
    adapted = deepcopy(_original())
    for stage in adapted["stages"].values():
        stage["cmd"] = re.sub(r"stages/(\w+)\.py", rf"{STAGES}/stage.py \1", stage["cmd"])
        if "deps" in stage:
            stage["deps"] = [_digest_file(path) if _is_code(path) else path for path in stage["deps"]]
    for plot in (plot for entry in adapted["plots"] if isinstance(entry, dict) for plot in entry.values()):
        if "template" in plot:
            plot["template"] = plot["template"].replace("stages/", f"{STAGES}/")
    code = {"cmd": f"python3 {STAGES}/stage.py code", "always_changed": True, "outs": [DIGESTS]}
    return adapted | {"stages": {"code": code} | adapted["stages"]}


def outputs() -> list[str]:
    """What DVC deletes and writes again."""
    entries = [
        out for stage in pipeline()["stages"].values() for key in ("outs", "metrics") for out in stage.get(key, ())
    ]
    return [entry if isinstance(entry, str) else next(iter(entry)) for entry in entries]


def _edition() -> str:
    return hashlib.sha256(json.dumps(pipeline()).encode()).hexdigest()[:8]


def edition_of(path: Path) -> str | None:
    """None for a dvc.yaml that `init` did not write."""
    heading = _HEADING.search(path.read_text(errors="replace")) if path.is_file() else None
    return heading[1] if heading else None


def notice_an_old_edition(path: Path) -> None:
    if edition_of(path) not in (None, _edition()):
        log.warning("%s comes from a release of Windtunnel with other stages. %s", path.name, _RENEW)


@cache
def files() -> dict[str, bytes]:
    """By their paths in the project."""
    text, yaml = io.StringIO(), YAML()
    text.write(f"# Written by `windtunnel init`, edition {_edition()}.\n")
    text.write("# The stage `code` hashes the installed package, so an upgrade reruns the stages that it changes.\n")
    yaml.indent(sequence=4, offset=2)
    yaml.dump(pipeline(), text)
    return {
        "dvc.yaml": text.getvalue().encode(),
        f"{STAGES}/stage.py": _LAUNCHER.encode(),
        **{f"{STAGES}/{path.name}": path.read_bytes() for path in (TEMPLATE / "stages").glob("*.json")},
        **{name: (TEMPLATE / name).read_bytes() for name in ("params.yaml", ".dvc/config", ".dvc/.gitignore")},
    }


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and "__pycache__" not in file.relative_to(path).parts:
            digest.update(f"{file.relative_to(path)} {hashlib.sha256(file.read_bytes()).hexdigest()}\n".encode())
    return digest.hexdigest()


def write_digests(folder: Path) -> None:
    notice_an_old_edition(folder / "dvc.yaml")
    for path in {path for stage in _original()["stages"].values() for path in stage.get("deps", ()) if _is_code(path)}:
        installed = PACKAGE / Path(path).relative_to(_SOURCE) if path.startswith(_SOURCE) else TEMPLATE / path
        write_atomically(folder / _digest_file(path), _digest(installed) + "\n")


def run_stage(name: str) -> None:
    script = TEMPLATE / "stages" / f"{name}.py"
    with plain_errors():
        if name == "code":
            write_digests(Path.cwd())
            return
        if not script.is_file():
            raise WindtunnelError(f"This release of Windtunnel has no stage {name}. {_RENEW}")
    sys.path[0:0] = [str(script.parent)]
    runpy.run_path(str(script), run_name="__main__")
