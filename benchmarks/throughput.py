"""ResNet-18 on real augmented CIFAR-10: Windtunnel against a tutorial's loop and stock PyTorch's ceiling.

    python benchmarks/throughput.py [-S data.path=...]

The contenders take turns, an epoch each, and each ratio is taken within a round.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from peers import StockCeiling, TutorialLoop
from timing import images_per_second, plan_of, spread, train_epochs, trainer_of

from windtunnel.config.project import Project
from windtunnel.data.catalog import prepare

TARGETS = {"tutorial loop": 4.0, "stock ceiling": 0.9}
OURS = {"Windtunnel, defaults": [], "Windtunnel, compile": ["train.compile=true"]}


def contenders(overrides: list[str], also: list[str]) -> dict[str, Callable[[], int]]:
    epochs: dict[str, Callable[[], int]] = {}
    for name, changes in (OURS | {f"Windtunnel, {extra}": extra.split() for extra in also}).items():
        trainer = trainer_of(plan_of(["data.name=cifar10", "model.name=resnet18", *overrides, *changes]))
        trainer.warm_up()
        epochs[name] = partial(train_epochs, trainer)
    data, batch = trainer.config.data, trainer.config.train.batch_size
    images, labels = prepare(data.source, Project.here()).split("train")
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
    epochs["tutorial loop"] = TutorialLoop(np.array(images), labels, batch).epoch
    epochs["stock ceiling"] = StockCeiling(batch, len(labels) // batch).epoch
    return epochs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-S", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--also", action="append", default=[], metavar="'KEY=VALUE ...'", help="one more contender")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    epochs = contenders(options.overrides, options.also)
    for epoch in epochs.values():
        epoch()  # untimed: autotuning, and starting the workers
    names = list(epochs)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for number in range(options.rounds):
        for name in np.roll(names, -number):
            rates[name].append(images_per_second(epochs[name]))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: median (range) of {options.rounds} rounds")
    for name, ours in rates.items():
        print(f"{name}: {spread(ours, ',.0f')} images/s")
        for peer, target in () if name in TARGETS else TARGETS.items():
            print(f"    {spread(np.divide(ours, rates[peer]).tolist(), '.3f')} x the {peer}; the target is {target}")


if __name__ == "__main__":
    main()
