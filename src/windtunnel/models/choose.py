"""Decides the model's `auto` values."""

from windtunnel.config.params import ModelParams
from windtunnel.config.project import Project
from windtunnel.config.resolved import Expectations, ModelConfig


def expectations(model: ModelParams, on_gpu: bool, project: Project) -> Expectations:
    return Expectations()


def resolve_model(model: ModelParams, on_gpu: bool, size: int, project: Project) -> ModelConfig:
    name = model.name if model.name != "auto" else "resnet18" if on_gpu else "tiny"
    stem = model.stem if model.stem != "auto" else "small" if name == "resnet18" else "original"
    return ModelConfig.model_validate(model.model_dump() | {"name": name, "stem": stem})
