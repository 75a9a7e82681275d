"""What planning needs to know of a model, found out in another process and cached."""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from pydantic import ValidationError

from windtunnel.config.environment import child_environment
from windtunnel.config.errors import BadInput
from windtunnel.config.files import write_atomically
from windtunnel.config.project import Project
from windtunnel.config.resolved import Frozen, ModelConfig
from windtunnel.models.names import locate


class ModelFacts(Frozen):
    layers: int  # modules with parameters of their own
    flops_per_image: int | None  # forward and backward
    has_batch_norm: bool
    trains_on_one_sample: bool
    takes_channels_last: bool
    files: dict[str, str]  # the SHA-256 of each of the user's files that it imported, by path


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


def model_facts(config: ModelConfig, classes: int, size: int, project: Project, version: str) -> ModelFacts:
    """Builds the model and runs it once, unless that was done with the same files and `version` of the code."""
    arguments = [locate(config, project).name, str(classes), str(size)]
    key = hashlib.sha256(json.dumps([arguments, version]).encode()).hexdigest()[:20]
    cached = project.state / "cache" / "models" / f"{key}.json"
    try:
        facts = ModelFacts.model_validate_json(cached.read_bytes())
        if all(file_digest(Path(path)) == digest for path, digest in facts.files.items()):
            return facts
    except (OSError, ValidationError):
        pass  # not cached, or by another release
    facts = _inspect(config.name, arguments, project)
    write_atomically(cached, facts.model_dump_json())
    return facts


def _inspect(name: str, arguments: list[str], project: Project) -> ModelFacts:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer"
        command = [sys.executable, "-m", "windtunnel.models.inspection", *arguments, str(answer)]
        done = subprocess.run(
            command,
            env=child_environment(),
            cwd=project.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        said = answer.read_text() if answer.exists() else None
    if said and done.returncode == 0:
        return ModelFacts.model_validate_json(said)
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    cause = said or f"its process ended with status {done.returncode}. {last_words}"
    raise BadInput(
        f"model.name {name} can't be trained: {cause.rstrip('. ')}\n"
        f"Windtunnel calls function({arguments[1]}) and needs a module that turns float images "
        f"(N, 3, {arguments[2]}, {arguments[2]}) into scores (N, {arguments[1]}). data.image_size resizes the images."
    )
