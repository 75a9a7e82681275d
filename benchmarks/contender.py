"""One contender of models.py, in a process of its own: it sets itself up, and then answers each line on its input."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from windtunnel.launch.start import importing
from windtunnel.system.environment import die_with_parent

with importing():
    import numpy as np
    import torch
    from torch.profiler import ProfilerActivity, profile

    from windtunnel.config.resolved import Config
    from windtunnel.system.project import Project
    from windtunnel.workloads.classifier.data.catalog import prepare

TRACED_STEPS = 3


class Turns:
    """Times a contender's steps in turns, between which its loader's workers fill their queue."""

    def __init__(self, start: Callable[[], Iterator[None]], workers: int = 0) -> None:
        self._start, self._workers = start, workers
        self.steps = start()
        self._step_seconds = seconds_per_step(self.steps, 1)

    def take(self, seconds: float) -> float:
        """Return the seconds of a step, over about this long."""
        count = max(3, round(seconds / self._step_seconds))
        if self._workers:
            # A new epoch discards the queue. Training on it would not do, as workers that nearly keep up refill it.
            self.steps = self._start()
            seconds_per_step(self.steps, self._workers)
            count += -count % self._workers  # if they can't keep up, only one step in that many waits for them
        self._step_seconds = seconds_per_step(self.steps, count)
        return self._step_seconds


def set_up(name: str, config: Config, record: Path | None) -> Turns:
    """Return the contender, warmed up. It imports only what it needs, as its set-up is timed."""
    dataset = prepare(config.data.source, Project.here())
    if name.startswith("Windtunnel"):
        from windtunnel.launch.ranks import Ranks
        from windtunnel.workloads.classifier.job import Job
        from windtunnel.workloads.classifier.training.preloading import preloading
        from windtunnel.workloads.classifier.training.steady_step_time import Steps
        from windtunnel.workloads.classifier.training.trainer import Trainer

        os.environ["LOCAL_RANK"] = "0"
        job = Job(task="train", config=config, seed=0, dataset=dataset.folder, model=config.model, backend=None)
        job = job.model_copy(update={"warm_up_record": record})
        with preloading(job) as preloaded:  # as a rank does
            trainer = Trainer(job, Ranks(torch.device(config.launch.device, 0)), preloaded.model)
        trainer.warm_up()
        workers = 0 if config.train.data_on_device else config.train.num_workers
        return Turns(partial(Steps, trainer, trainer.feed), workers)

    from peers import StockCeiling, TutorialLoop

    from windtunnel.workloads.classifier.models.build import build_model

    torch.backends.cudnn.benchmark = True
    side, classes = config.data.image_size or dataset.info.size, len(dataset.info.classes)
    model = build_model(config.model, classes, side).cuda()
    if name == "tutorial loop":
        images, labels = dataset.split("train")
        loop = TutorialLoop(model, np.array(images), labels, config.effective_batch, side)
        return Turns(loop.steps, loop.loader.num_workers)
    return Turns(StockCeiling(model, config.effective_batch, side, classes).steps)


def seconds_per_step(steps: Iterator[None], count: int) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        next(steps)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def longest_kernels(steps: Iterator[None], count: int) -> list[tuple[str, float, float]]:
    """Each with its calls and milliseconds in a step. The first row is the sum of all."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        seconds_per_step(steps, TRACED_STEPS)
    rows = [
        (row.key, row.count / TRACED_STEPS, row.self_device_time_total / TRACED_STEPS / 1e3)
        for row in profiler.key_averages()
        if row.self_device_time_total
    ]
    total = ("all kernels, some of which overlap", sum(row[1] for row in rows), sum(row[2] for row in rows))
    return [total, *sorted(rows, key=lambda row: -row[2])[:count]]


def main(name: str, config: Config, record: Path | None) -> None:
    die_with_parent()
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what a library prints goes to the log
    turns = set_up(name, config, record)
    torch.cuda.empty_cache()  # a graph keeps all that its step needs
    next(turns.steps)
    print(json.dumps(torch.cuda.memory_reserved() / 2**20), file=answers)
    for line in sys.stdin:
        request, amount = json.loads(line)
        if request == "time":
            print(json.dumps(config.effective_batch / turns.take(amount)), file=answers)
        else:
            print(json.dumps(longest_kernels(turns.steps, amount)), file=answers)


if __name__ == "__main__":
    main(sys.argv[1], Config.model_validate_json(sys.argv[2]), Path(sys.argv[3]) if sys.argv[3] else None)
