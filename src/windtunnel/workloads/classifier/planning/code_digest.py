"""Identifies the code that can change a trial's result. An edit anywhere else reruns no trial."""

import hashlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from windtunnel.config.machine import Machine
from windtunnel.config.resolved import Config, ModelConfig
from windtunnel.system.environment import PACKAGE
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.data.stored import INFO, DatasetInfo
from windtunnel.workloads.classifier.job import Job
from windtunnel.workloads.classifier.models.facts import FunctionFacts, ModelFacts, function_facts, model_facts

# The programs of a trial's processes, the code that starts and times them, and the code that makes the record.
_ENTRY_POINTS = (
    "launch.start",
    "launch.monitor",
    "workloads.classifier.training.entry_point",
    "workloads.classifier.trial_record",
)
# Other nodes import this file to compare their code, which happens before the clock starts.
_NOT_FOLLOWED = ("workloads.classifier.planning.code_digest",)
# A module's full name anywhere, as in import_module or `python -m`, with the names that an import takes from it.
_MENTION = re.compile(rb"windtunnel\.([\w.]+)(?: import (\([^)]*\)|.*))?")


def training_files() -> dict[Path, bytes]:
    """The content of the entry points, and of all our files that they import, directly or not, at any time.

    The sources are searched and not imported, which takes milliseconds and needs no torch.
    """
    sources = {PACKAGE / "__init__.py": (PACKAGE / "__init__.py").read_bytes()}
    pending, seen = list(_ENTRY_POINTS), {""}
    while pending:
        module = pending.pop()
        if module in seen:
            continue
        seen.add(module)
        pending.append(module.rpartition(".")[0])
        if (path := _file_of(module)) is None:
            continue
        sources[path] = path.read_bytes()
        if module not in _NOT_FOLLOWED:
            for package, names in _MENTION.findall(sources[path]):
                pending += [package.decode(), *(f"{package.decode()}.{n.decode()}" for n in re.findall(rb"\w+", names))]
    return dict(sorted(sources.items()))


def _file_of(module: str) -> Path | None:
    stem = f"{PACKAGE}/{module.replace('.', '/')}"
    return next((Path(file) for file in (f"{stem}.py", f"{stem}/__init__.py") if Path(file).is_file()), None)


def training_digest() -> str:
    return hashlib.sha256(b"\0".join(training_files().values())).hexdigest()


class Examined(NamedTuple):
    model: ModelFacts
    digest: str  # of the training code, and of all that the model's code and the user's functions look at
    functions: dict[str, FunctionFacts]  # by key


def examine(
    model: ModelConfig,
    functions: dict[str, str],
    classes: int,
    size: int,
    stored_size: int,
    machine: Machine,
    project: Project,
) -> Examined:
    """The model sees images of `size` pixels a side. A user's transform gets them before they are enlarged."""
    ours = training_digest()
    version = json.dumps([ours, machine.libraries])
    called = {key: function_facts(key, name, classes, stored_size, project, version) for key, name in functions.items()}
    facts = model_facts(model, classes, size, project, version)
    parts = [ours, facts.digests(), *(function.digests() for function in called.values())]
    return Examined(facts, hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20], called)


def config_digest(config: Config, info: DatasetInfo, machine: Machine, project: Project) -> str:
    """The code digest that the config has now, with this node's files, packages and environment."""
    size = config.data.image_size or info.size
    return examine(config.model, config.functions, len(info.classes), size, info.size, machine, project).digest


def job_digest(job: Job, machine: Machine, project: Project) -> str:
    info = DatasetInfo.model_validate_json((job.dataset / INFO).read_bytes())
    return config_digest(job.config, info, machine, project)
