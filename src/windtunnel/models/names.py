"""What model.name may say. This imports no torch, so that planning stays quick."""

from windtunnel.config.errors import BadInput, suggest
from windtunnel.config.project import Project

BUILT_IN = ("resnet18", "tiny")


def locate(name: str, project: Project) -> str:
    """The name as `build_model` takes it: a built-in one, or file.py:function with an absolute path."""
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
