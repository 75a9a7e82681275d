"""What model.name may say. This imports no torch, so that planning stays quick."""

from windtunnel.config.errors import BadInput, suggest
from windtunnel.config.project import Project
from windtunnel.config.resolved import ModelConfig

BUILT_IN = ("resnet18", "tiny")


def locate(config: ModelConfig, project: Project) -> ModelConfig:
    """The config as `build_model` takes it: with absolute paths, to files that are on this machine."""
    return config.model_copy(update={"name": _located_name(config.name, project)})


def _located_name(name: str, project: Project) -> str:
    if name in BUILT_IN:
        return name
    file, _, function = name.rpartition(":")
    if not file.endswith(".py") or not function:
        raise BadInput(
            f"model.name is {name!r}; it takes auto, {', '.join(BUILT_IN)} or file.py:function."
            + suggest(name, BUILT_IN)
        )
    path = project.find(file)
    if not path.is_file():
        raise BadInput(f"model.name names {file}, and there is no such file. Give its path from {project.folder}.")
    return f"{path.absolute()}:{function}"
