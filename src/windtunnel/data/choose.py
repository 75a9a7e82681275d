"""Decides the data's `auto` values."""

from windtunnel.config.machine import Machine
from windtunnel.config.params import DataParams
from windtunnel.config.project import Project
from windtunnel.config.resolved import DataConfig, Expectations
from windtunnel.data.catalog import identify


def resolve_data(data: DataParams, machine: Machine, project: Project, expects: Expectations) -> DataConfig:
    if data.name != "auto":
        name = data.name
    elif data.path is not None:
        name = identify(data.path, project)
    else:
        name = "cifar10" if machine.gpus else "digits"
    automatic = {
        "augment": ("shift",) if name == "digits" else ("shift", "flip"),  # a mirrored digit is no longer that digit
        "image_size": expects.size,
        "shift_pixels": None,
        "mean": expects.mean,
        "std": expects.std,
        "stream": False,
    }
    values = data.model_dump() | {"name": name}
    values |= {key: value for key, value in automatic.items() if values[key] == "auto"}
    return DataConfig.model_validate(values | {"augment": sorted(set(values["augment"]), reverse=True)})
