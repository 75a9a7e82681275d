"""What the GPU benchmarks share: Windtunnel's trainer in this process, and a synchronised clock."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from windtunnel.config.load import load_params
from windtunnel.config.project import Project
from windtunnel.data.catalog import prepare
from windtunnel.measure.probe import probe
from windtunnel.study.plan import Plan
from windtunnel.study.planner import SINGLE, make_plan
from windtunnel.training.job import Job
from windtunnel.training.keeper import Keeper
from windtunnel.training.loop import run_steps
from windtunnel.training.ranks import Ranks
from windtunnel.training.trainer import Trainer


def plan_of(overrides: Sequence[str]) -> Plan:
    project = Project.here()
    return make_plan(load_params(project, ["launch.processes=1", "repeats=1", *overrides]), probe(), project, SINGLE)


def trainer_of(plan: Plan) -> Trainer:
    """Not yet warmed up."""
    config = plan.variants[0].config
    dataset = prepare(config.data.source, Project.here())
    job = Job(task="train", config=config, seed=0, dataset=dataset.folder, model=config.model, backend=None)
    return Trainer(job, Ranks(torch.device("cuda", 0)))


def train_epochs(trainer: Trainer, count: int = 1) -> int:
    """Shuffling, augmentation and every step, without evaluation. Returns the samples trained on."""
    for number in range(1, count + 1):
        trainer.feed.start(trainer.order.epoch(number))
        run_steps(trainer, Keeper(trainer, 0.0, lambda _: None))
    return count * trainer.order.samples


def images_per_second(work: Callable[[], int]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    samples = work()
    torch.cuda.synchronize()
    return samples / (time.perf_counter() - began)


def spread(values: Sequence[float], form: str) -> str:
    """The median, then the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
