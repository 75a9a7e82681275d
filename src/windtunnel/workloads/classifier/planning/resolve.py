"""Decides each `auto` from the machine, the model and the data. An explicit value is never swapped."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

from windtunnel.config.fields import Auto
from windtunnel.config.load import dotted
from windtunnel.config.machine import Machine
from windtunnel.config.params import LaunchParams, OptimParams, Params
from windtunnel.config.resolved import (
    Config,
    DataConfig,
    LaunchConfig,
    ModelConfig,
    OptimConfig,
    OptimizerName,
    functions_of,
)
from windtunnel.config.switch_row import Situation
from windtunnel.config.switches import SWITCHES, TrainConfig, TrainParams
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.data.catalog import Shape, expected
from windtunnel.workloads.classifier.data.resolve import resolve_data
from windtunnel.workloads.classifier.data.subset import subset_sizes
from windtunnel.workloads.classifier.models.facts import FunctionFacts, ModelFacts
from windtunnel.workloads.classifier.models.resolve import expectations, resolve_model
from windtunnel.workloads.classifier.planning.code_digest import examine

T = TypeVar("T")

FEWEST_AUTO_STEPS = 1900  # that further GPUs must leave a run; docs/clusters.md says how it was chosen


@dataclass(frozen=True)
class Setting:
    """What a variant trains, and on what."""

    machine: Machine
    data: DataConfig
    shape: Shape
    model: ModelConfig
    facts: ModelFacts
    code_digest: str
    functions: dict[str, FunctionFacts]  # the user's, by key

    @property
    def train_samples(self) -> int:
        return subset_sizes(self.shape.train, self.data, self.shape.group_ends)[0]

    @property
    def data_share_of_gpu(self) -> float:
        memory = min((gpu.memory_bytes or math.inf for gpu in self.machine.gpus), default=math.inf)
        return (self.shape.train + self.shape.test) * 3 * self.shape.size**2 / memory

    def situation(self, train: TrainConfig, launch: LaunchConfig) -> Situation:
        """Collect what the rules in the table of switches look at."""
        return Situation(
            train,
            launch,
            self.machine,
            streamed=self.data.stream,
            has_batch_norm=self.facts.has_batch_norm,
            takes_channels_last=self.facts.takes_channels_last,
            stored_resolution=self.shape.size,
            data_share_of_gpu=self.data_share_of_gpu,
        )


def _given(value: T | Auto, otherwise: T) -> T:
    return otherwise if value == "auto" else value


def resolve_inputs(params: Params, machine: Machine, project: Project) -> tuple[DataConfig, Shape, ModelConfig]:
    """The data and the model. Nothing is downloaded."""
    on_gpu = bool(machine.gpus)
    data = resolve_data(params.data, machine, project, expectations(params.model, on_gpu, project))
    shape = expected(data.source, project)
    return data, shape, resolve_model(params.model, on_gpu, data.image_size or shape.size, project)


def setting_for(params: Params, machine: Machine, project: Project) -> Setting:
    data, shape, model = resolve_inputs(params, machine, project)
    size = data.image_size or shape.size
    found = examine(model, functions_of(dotted(params)), shape.classes, size, shape.size, machine, project)
    return Setting(machine, data, shape, model, found.model, found.digest, found.functions)


def resolve(params: Params, setting: Setting) -> Config:
    launch = resolve_launch(params.launch, setting.machine)
    if params.launch.processes == "auto" and params.train.batch_scope == "process":
        most = _most_ranks(params.train, setting.train_samples) // launch.nodes
        launch = launch.model_copy(update={"processes": max(1, min(launch.processes, most))})
    train = _resolve_switches(params.train, setting.situation(_without_auto(params.train), launch))
    batch = train.batch_size * train.accumulation * (launch.ranks if train.batch_scope == "process" else 1)
    return Config(
        data=setting.data,
        model=setting.model,
        train=train,
        optim=resolve_optim(params.optim, batch),
        launch=launch,
    )


def _most_ranks(train: TrainParams, samples: int) -> int:
    """Each further GPU enlarges the effective batch, and no learning rate makes up for too few steps."""
    return train.epochs * samples // (train.batch_size * train.accumulation * FEWEST_AUTO_STEPS)


def resolve_launch(launch: LaunchParams, machine: Machine) -> LaunchConfig:
    """With every GPU that `auto` may take. `resolve` takes fewer for a short run."""
    return LaunchConfig(
        device="cuda" if machine.gpus else "cpu",
        processes=_given(launch.processes, 1 if launch.data_parallel else len(machine.gpus) or 1),
        nodes=launch.nodes,
        data_parallel=launch.data_parallel,
    )


def _without_auto(params: TrainParams) -> TrainConfig:
    """Return the parameters with every `auto` turned off, which is where `_resolve_switches` starts."""
    off = {switch.name: switch.off for switch in SWITCHES if getattr(params, switch.name) == "auto"}
    return TrainConfig.model_validate(params.model_dump() | off)


def _resolve_switches(params: TrainParams, situation: Situation) -> TrainConfig:
    """Decide each `auto` by its row. An explicit value is never changed."""
    train = _without_auto(params)
    for switch in SWITCHES:
        so_far = replace(situation, train=train)
        if switch.auto is not None and getattr(params, switch.name) == "auto" and not switch.blocked_by(so_far):
            train = train.model_copy(update={switch.name: switch.auto(so_far)})
    if not train.compile:  # or a change of the cache would rerun trials that ignore it
        train = train.model_copy(update={"compile_cache": "cold"})
    return train


def measured_switches(params: TrainParams, config: Config, setting: Setting) -> tuple[str, ...]:
    """Return the keys that `auto` will choose by measurement, before the trials.

    Setting train.compile turns that off, so that a comparison of compiling changes nothing else. So does asking for
    deterministic results, which must not depend on a clock.
    """
    situation = setting.situation(config.train, config.launch)
    if params.compile != "auto" or params.deterministic or not situation.on_gpu:
        return ()
    automatic = (switch for switch in SWITCHES if getattr(params, switch.name) == "auto")
    return tuple(
        switch.key for switch in automatic if switch.is_measured(situation) and not switch.blocked_by(situation)
    )


def rate_factor(optimizer: OptimizerName, batch_factor: float) -> float:
    """How `optim.lr` follows the batch: linearly for SGD (Goyal et al., 2017), which it also is beside Muon, and by
    the square root for Adam (Malladi et al., 2022)."""
    return batch_factor if optimizer in ("sgd", "muon") else math.sqrt(batch_factor)


def resolve_optim(optim: OptimParams, effective_batch: int) -> OptimConfig:
    scaled = (0.1 if optim.name in ("sgd", "muon") else 1e-3) * rate_factor(optim.name, effective_batch / 128)
    return OptimConfig.model_validate(optim.model_dump() | {"lr": _given(optim.lr, float(f"{scaled:.12g}"))})
