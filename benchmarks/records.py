"""A sprint recipe against the script that holds its CIFAR-10 record, which you fetch yourself.

    python benchmarks/records.py sprint94 --peer cifar10-speedrun/cifar10_speedrun.py [-S data.path=...]
    python benchmarks/records.py sprint96 --peer cifar10-airbench/airbench96_faster.py --runs 10

The two take turns, each in its own process. Both clocks cover whitening, augmentation, training and the evaluation of
several views. Both leave out compiling, reading the data and drawing the first weights. Cold times run from starting a
process with empty caches and the data on disk in its own format: to the end of the whole `windtunnel run`, and to the
peer's first result.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from timing import at_least, empty_caches, need_gpu, plan_of, restart, share_data, spread, train_epochs, trainer_of

from windtunnel.cli.console import plain_errors
from windtunnel.config.load import load_params
from windtunnel.config.resolved import Config
from windtunnel.study.planning.plan import Plan
from windtunnel.system.errors import WindtunnelError
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.data.catalog import prepare
from windtunnel.workloads.classifier.data.stored import Dataset
from windtunnel.workloads.classifier.training.trainer import Trainer
from windtunnel.workloads.classifier.training.tta import Views
from windtunnel.workloads.classifier.training.whitening import sample_images, whiten

FIRST_SEEDS = {"sprint94": 100_000, "sprint96": 200_000}  # the recipes were tuned on lower ones
REST_SECONDS = 3.0  # before each run of a pair: hiverge's own loop lets the card cool for about as long


class Run(NamedTuple):
    seconds: float
    accuracy: float
    single_view_accuracy: float


def sprint(trainer: Trainer, seed: int, epochs: int | None = None) -> Run:
    config = trainer.config
    layer = restart(trainer, seed)
    torch.cuda.synchronize()
    began = time.perf_counter()
    if layer is not None:
        whiten(layer, sample_images(trainer.feed, trainer.order, trainer.info.size))
    train_epochs(trainer, epochs or config.train.epochs)
    if trainer.update.ema is not None:
        trainer.update.ema.put_in_model()
    scores = trainer.evaluate(mixed=True, views=Views(config.data.test_views, config.data.view_share))
    seconds = time.perf_counter() - began  # the scores are on the host, so the GPU is done
    return Run(seconds, scores.accuracy, trainer.evaluate(mixed=False).accuracy)


def warmed_up(plan: Plan) -> Trainer:
    trainer = trainer_of(plan)
    trainer.warm_up()
    sprint(trainer, 0, epochs=1)
    return trainer


def cold_seconds(settings: Sequence[str], home: Path) -> float:
    """In a new project that has only the data of this one, with the planning and the report."""

    def command(name: str, given: Iterable[str], *flags: str) -> None:
        words = [sys.executable, "-m", "windtunnel", name, *flags]
        words += [word for setting in given for word in ("-S", setting)]
        if subprocess.run(words, cwd=home, env=os.environ | empty_caches(home), stdout=sys.stderr).returncode:
            raise WindtunnelError(
                f"There is no cold time, as `windtunnel {name}` failed in a new project. Mend the cause that it "
                "gave above, and run again. That project has your -S settings and data.path, but no params.yaml."
            )

    project = Project.here()
    if path := load_params(project, settings).data.path:
        settings = [*settings, f"data.path={json.dumps(str(project.find(path)), ensure_ascii=False)}"]
    share_data(project, Project(home, home))
    command("data", (setting for setting in settings if setting.startswith("data.")))
    command("clean", (), "--caches")  # on a GPU, that has looked up the default model
    began = time.perf_counter()
    command("run", [*settings, "repeats=1", "measure.profile=false"])
    return time.perf_counter() - began


class Peer:
    def __init__(self, recipe: str, script: Path, dataset: Dataset, home: Path, cold: bool) -> None:
        (home / "cifar10").mkdir(parents=True)
        for split in ("train", "test"):
            images, labels = (torch.from_numpy(np.array(part)) for part in dataset.split(split))
            saved = {"images": images, "labels": labels, "classes": list(dataset.info.classes)}
            torch.save(saved, home / "cifar10" / f"{split}.pt")
        command = [sys.executable, str(Path(__file__).with_name("record_holder.py")), recipe, str(script.resolve())]
        began, pipe, caches = time.perf_counter(), subprocess.PIPE, os.environ | empty_caches(home) if cold else None
        self.process = subprocess.Popen(command, cwd=home, env=caches, stdin=pipe, stdout=pipe, text=True)
        self.run()  # in no mean, as it may still compile
        self.cold_seconds = time.perf_counter() - began

    def run(self) -> Run:
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        return Run(*json.loads(self.process.stdout.readline() or sys.exit("The peer's script failed, as above.")))


def describe(name: str, runs: Sequence[Run]) -> None:
    seconds, *accuracies = zip(*runs, strict=True)
    several, single = (f"{statistics.mean(each):.3%} (deviation {np.std(each, ddof=1):.3%})" for each in accuracies)
    print(f"{name}, {len(runs)} runs: {spread(seconds, '.3f')} s; {several}, and from one view {single}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=FIRST_SEEDS)
    parser.add_argument("--peer", type=Path, help="its script; without it, only the recipe runs")
    parser.add_argument("-S", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--runs", type=at_least(2), default=50, help="of the recipe, each with a new seed")
    parser.add_argument("--peer-runs", type=at_least(2), default=10, help="each after one of the recipe's first")
    parser.add_argument("--first-seed", type=at_least(0), help="by default, one that had no part in the tuning")
    parser.add_argument("--warm", action="store_true", help="use the usual caches, and take no cold times")
    options = parser.parse_args()
    if options.peer and not options.peer.is_file():
        parser.error(f"--peer: there is no file {options.peer}")
    need_gpu()
    first_seed = FIRST_SEEDS[options.recipe] if options.first_seed is None else options.first_seed
    settings = [f"study={options.recipe}", "data.name=cifar10", *options.overrides]
    plan = plan_of(settings, None)
    dataset = prepare(plan.variants[0].config_as(Config).data.source, Project.here())
    with tempfile.TemporaryDirectory() as home:
        if cold := None if options.warm else cold_seconds(settings, Path(home, "ours")):
            print(f"{options.recipe}, cold: {cold:.1f} s", flush=True)
        peer = options.peer and Peer(options.recipe, options.peer, dataset, Path(home, "peer"), not options.warm)
        if peer and cold:
            print(f"peer, cold: {peer.cold_seconds:.1f} s; the ratio is {cold / peer.cold_seconds:.3f}", flush=True)
        trainer, ours, theirs = warmed_up(plan), [], []
        for number in range(options.runs):
            rival = peer if number < options.peer_runs else None
            time.sleep(REST_SECONDS if rival else 0)
            ours.append(sprint(trainer, first_seed + number))
            if rival:
                time.sleep(REST_SECONDS)
                theirs.append(rival.run())
            print(ours[-1], f"peer: {theirs[-1]}" if rival else "", file=sys.stderr)
        if peer:
            peer.process.communicate()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: median (range) of times, mean of accuracies")
    describe(options.recipe, ours)
    if theirs:
        describe("peer", theirs)
        ratios = [one.seconds / other.seconds for one, other in zip(ours, theirs, strict=False)]
        print(f"{spread(ratios, '.3f')} x the peer's time; the target is 0.75")


if __name__ == "__main__":
    with plain_errors():
        main()
