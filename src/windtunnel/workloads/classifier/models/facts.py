"""What planning needs to know of a model or a user's function, found out in another process and cached."""

import sysconfig
from pathlib import Path
from typing import Any, TypeVar

from windtunnel.config.load import require_secrets
from windtunnel.config.resolved import Frozen, ModelConfig
from windtunnel.system.files import write_atomically
from windtunnel.system.project import Project
from windtunnel.system.secrets import variables_in
from windtunnel.workloads.classifier.models.cache import cache_path, file_digest, library_versions, read_cached
from windtunnel.workloads.classifier.models.catalog import is_function
from windtunnel.workloads.classifier.models.inputs import ModelInputs, stamp
from windtunnel.workloads.classifier.models.inspection_client import ask, ask_new_process
from windtunnel.workloads.classifier.models.locate import located_name
from windtunnel.workloads.classifier.models.weights import user_weights_path

TIMM = "timm"  # in `files`, with its version: unlike torch's and torchvision's, that is no part of the probe


class CodeFacts(Frozen):
    files: dict[str, str]  # a digest of each of the user's files that it is built from, by path
    inputs: ModelInputs = ModelInputs()  # what else its code looks at
    state: str = ""  # of those inputs, when it was inspected
    reads_own_files: bool = False  # it read a file that it had just written

    def digests(self) -> list[str]:
        """Of all that its code looks at."""
        return [*sorted(self.files.values()), self.inputs.digest()]


class ModelFacts(CodeFacts):
    layers: int  # modules with parameters of their own
    flops_per_image: int | None  # forward and backward
    has_batch_norm: bool
    trains_on_one_sample: bool
    takes_channels_last: bool
    parameters: int | None = None
    has_colour_convolution: bool = True
    notices: tuple[str, ...] = ()  # for the user, such as which part of a checkpoint is loaded


class FunctionFacts(CodeFacts):
    per_sample: bool  # it is a loss that gives a value for each sample, and not their mean


Facts = TypeVar("Facts", bound=CodeFacts)


def model_facts(config: ModelConfig, classes: int, size: int, project: Project, version: str) -> ModelFacts:
    """Builds the model and runs it once, unless that was done with the same inputs and `version` of the code.

    Pretrained weights are not needed for that, and not downloaded.
    """
    require_secrets(config.args, project)
    weights = None if config.weights is None else str(user_weights_path(config.weights, project))
    located = config.model_copy(update={"name": located_name(config.name, project), "weights": weights})
    request = {"name": config.name, "model": located.model_dump(), "classes": classes, "size": size}
    return _cached_or_inspected(ModelFacts, request, is_function(config.name), project, version)


def function_facts(key: str, name: str, classes: int, size: int, project: Project, version: str) -> FunctionFacts:
    """Calls the user's function that the parameter `key` names, unless that was done with the same inputs."""
    request = {"key": key, "name": name, "function": located_name(name, project, key), "classes": classes, "size": size}
    return _cached_or_inspected(FunctionFacts, request, True, project, version)


def _cached_or_inspected(
    kind: type[Facts], request: dict[str, Any], is_users: bool, project: Project, version: str
) -> Facts:
    # A user's code may open files by paths that start at the project's folder, and each node may have its own Python.
    where = is_users and [str(project.folder), stamp(sysconfig.get_path("purelib"))]
    cache_file = cache_path([request, version, where], project)
    facts = read_cached(cache_file, kind)
    if facts is None or facts != _with_digests(facts, project):
        # The shared process has the environment of the time when it started.
        inspect = ask_new_process if is_users or variables_in(request["model"]["args"]) else ask
        facts = kind.model_validate(inspect(request, project))
        if facts.reads_own_files:  # such as a download, which the trials will find and read
            facts = kind.model_validate(inspect(request, project))
        facts = _with_digests(facts, project)
        write_atomically(cache_file, facts.model_dump_json())
    return facts


def _with_digests(facts: Facts, project: Project) -> Facts:
    files = {
        path: f"timm {library_versions()['timm']}" if path == TIMM else file_digest(Path(path), project)
        for path in facts.files
    }
    return facts.model_copy(update={"files": files, "state": facts.inputs.state()})
