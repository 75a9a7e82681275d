"""What the GPU benchmarks share: Windtunnel's trainer in this process, and a synchronised clock."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from windtunnel.config.load import load_params
from windtunnel.config.resolved import Config
from windtunnel.launch.ranks import Ranks
from windtunnel.measure.probe import probe
from windtunnel.pipeline.workloads import load_workload, make_plan
from windtunnel.study.planning.plan import Plan
from windtunnel.study.planning.planner import SINGLE
from windtunnel.study.planning.variants import Study
from windtunnel.study.running.project_lock import lock_project
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.data.catalog import prepare
from windtunnel.workloads.classifier.job import Job
from windtunnel.workloads.classifier.models.build import build_model
from windtunnel.workloads.classifier.models.stems import colour_convolution
from windtunnel.workloads.classifier.training.checkpointer import Checkpointer
from windtunnel.workloads.classifier.training.clock import Clock
from windtunnel.workloads.classifier.training.loop import train_epoch
from windtunnel.workloads.classifier.training.trainer import Trainer

Work = Callable[[], int]  # trains, and returns the samples


def at_least(least: int) -> Callable[[str], int]:
    """An option's type."""

    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return count


def need_gpu() -> None:
    if not probe().gpus:
        raise BadInput("This benchmark needs an NVIDIA GPU. Run it where `windtunnel doctor` lists one.")


def plan_of(overrides: Sequence[str], study: Study | None = SINGLE) -> Plan:
    project = Project.here()
    return make_plan(load_params(project, ["launch.processes=1", "repeats=1", *overrides]), probe(), project, study)


def model_settings(model: str) -> list[str]:
    """For NAME, NAME:BATCH or NAME:BATCH:PIXELS, on synthetic images in CIFAR-10's shape."""
    parts = re.fullmatch(r"(.*?)(?::(\d+))?(?::(\d+))?", model)
    assert parts is not None
    name, batch, side = parts[1], parts[2] or 128, parts[3] or 224
    return ["data.name=synthetic", f"model.name={name}", f"train.batch_size={batch}", f"data.image_size={side}"]


def empty_caches(folder: Path) -> dict[str, str]:
    """The variables that give a process caches of its own. CUDA's holds the kernels that cuDNN compiles."""
    return {name: str(folder / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")}


def share_data(project: Project, new: Project) -> None:
    """Link a new project's stored data to this one's, so that nothing is downloaded or imported twice."""
    (project.state / "data").mkdir(parents=True, exist_ok=True)
    new.state.mkdir(parents=True)
    (new.state / "data").symlink_to(project.state / "data")


def chosen(plan: Plan, project: Project) -> Plan:
    """With the switches that `auto` chooses by measurement, which it does now unless `project` remembers them."""
    with lock_project(Project.here()) as reservation:
        return load_workload(plan.workload).choose(plan, project, reservation)


def trainer_of(plan: Plan) -> Trainer:
    """Not yet warmed up."""
    config = plan.variants[0].config_as(Config)
    dataset = prepare(config.data.source, Project.here())
    job = Job(task="train", config=config, seed=0, dataset=dataset.folder, model=config.model, backend=None)
    return Trainer(job, Ranks(torch.device("cuda", 0)))


def train_epochs(trainer: Trainer, count: int = 1, first: int = 1) -> int:
    """Shuffling, augmentation and every step, without evaluation. Returns the samples trained on."""
    for number in range(first, first + count):
        train_epoch(trainer, number, Checkpointer(trainer, Clock(trainer.ranks, 0.0), lambda _: None))
    return count * trainer.order.samples


class Training:
    """One real training, an epoch at a call."""

    def __init__(self, plan: Plan) -> None:
        self.trainer, self.done = trainer_of(plan), 0
        self.trainer.warm_up()

    def __call__(self) -> int:
        self.done += 1
        return train_epochs(self.trainer, first=self.done)


def restart(trainer: Trainer, seed: int) -> nn.Conv2d | None:
    """Gives a warmed-up trainer new weights, order and optimiser state. Returns the layer that is left to whiten."""
    config, size = trainer.config, trainer.config.data.image_size or trainer.info.size
    trainer.order = replace(trainer.order, seed=seed)
    trainer.passes_in = lru_cache(maxsize=1)(trainer.order.epoch)
    torch.manual_seed(seed)
    with trainer.ranks.device:
        fresh = build_model(config.model, len(trainer.info.classes), size)
    trainer.model.load_state_dict(fresh.state_dict())
    trainer.update.reset()
    return colour_convolution(trainer.model) if config.model.whiten else None


def images_per_second(work: Work) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    samples = work()
    torch.cuda.synchronize()
    return samples / (time.perf_counter() - began)


def take_turns(contenders: Mapping[str, Work], rounds: int) -> dict[str, list[float]]:
    """Each round starts with another one."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in np.roll(list(contenders), -number).tolist():
            rates[name].append(images_per_second(contenders[name]))
    return rates


def print_rates(rates: dict[str, list[float]], targets: dict[str, float]) -> None:
    """`targets` are by peer. Each ratio is taken within a round."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: median (range) of the rounds")
    for name, own in rates.items():
        print(f"{name}: {spread(own, ',.0f')} images/s")
        for peer in () if name in targets else (peer for peer in targets if peer in rates):
            ratios = np.divide(own, rates[peer]).tolist()
            print(f"    {spread(ratios, '.3f')} x the {peer}; the target is {targets[peer]}")


def spread(values: Sequence[float], form: str) -> str:
    """The median, then the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
