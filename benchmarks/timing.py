"""What the GPU benchmarks share: Windtunnel's trainer in this process, and a synchronised clock."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import torch

from windtunnel.config.load import load_params
from windtunnel.config.project import Project
from windtunnel.data.catalog import prepare
from windtunnel.measure.probe import probe
from windtunnel.models.build import build_model
from windtunnel.models.stems import colour_convolution
from windtunnel.study.definition import Study
from windtunnel.study.plan import Plan
from windtunnel.study.planner import SINGLE, make_plan
from windtunnel.training.job import Job
from windtunnel.training.keeper import Keeper
from windtunnel.training.loop import train_epoch
from windtunnel.training.ranks import Ranks
from windtunnel.training.trainer import Trainer
from windtunnel.training.whitening import some_images, whiten


def plan_of(overrides: Sequence[str], study: Study | None = SINGLE) -> Plan:
    project = Project.here()
    return make_plan(load_params(project, ["launch.processes=1", "repeats=1", *overrides]), probe(), project, study)


def trainer_of(plan: Plan) -> Trainer:
    """Not yet warmed up."""
    config = plan.variants[0].config
    dataset = prepare(config.data.source, Project.here())
    job = Job(task="train", config=config, seed=0, dataset=dataset.folder, model=config.model, backend=None)
    return Trainer(job, Ranks(torch.device("cuda", 0)))


def train_epochs(trainer: Trainer, count: int = 1) -> int:
    """Shuffling, augmentation and every step, without evaluation. Returns the samples trained on."""
    for number in range(1, count + 1):
        train_epoch(trainer, number, Keeper(trainer, 0.0, lambda _: None))
    return count * trainer.order.samples


def restart(trainer: Trainer, seed: int) -> None:
    """A warmed-up trainer with new weights, order and optimiser state. Only its kernels and graphs remain."""
    config, size = trainer.config, trainer.config.data.image_size or trainer.info.size
    trainer.order = replace(trainer.order, seed=seed)
    trainer.passes_in = lru_cache(maxsize=1)(trainer.order.epoch)
    torch.manual_seed(seed)
    with trainer.ranks.device:
        fresh = build_model(config.model, len(trainer.info.classes), size)
    trainer.model.load_state_dict(fresh.state_dict())
    if config.model.whiten and (layer := colour_convolution(trainer.model)):
        whiten(layer, some_images(trainer.feed, trainer.order, size))
    trainer.update.reset()


def images_per_second(work: Callable[[], int]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    samples = work()
    torch.cuda.synchronize()
    return samples / (time.perf_counter() - began)


def spread(values: Sequence[float], form: str) -> str:
    """The median, then the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
