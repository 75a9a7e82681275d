"""Identifies the code that can change a trial's result. An edit anywhere else reruns no trial."""

import hashlib
import json

from windtunnel.config.environment import PACKAGE
from windtunnel.config.machine import Machine
from windtunnel.config.project import Project
from windtunnel.config.resolved import ModelConfig
from windtunnel.models.facts import ModelFacts, model_facts

_TRAINING_CODE = (
    "training/**/*.py",
    "kernels/*.py",
    "models/*.py",
    "measure/*.py",
    *(f"data/{name}.py" for name in ("augment", "feeds", "order", "subset", "supply")),
    *(f"data/{name}.py" for name in ("packets", "pictures", "streaming")),
    *(f"study/{name}.py" for name in ("assemble", "launch", "torchrun")),
    "config/resolved.py",
)


def training_digest() -> str:
    files = sorted(path for pattern in _TRAINING_CODE for path in PACKAGE.glob(pattern))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()


def examine(model: ModelConfig, classes: int, size: int, machine: Machine, project: Project) -> tuple[ModelFacts, str]:
    """The model's facts, and a digest of the training code with the user's model files."""
    ours = training_digest()
    facts = model_facts(model, classes, size, project, json.dumps([ours, machine.libraries]))
    return facts, hashlib.sha256(json.dumps([ours, sorted(facts.files.values())]).encode()).hexdigest()[:20]
