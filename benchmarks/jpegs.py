"""ResNet-50 at 224 px and batch 256 from JPEG files: Windtunnel against its own synthetic rate, and against timm.

    python benchmarks/jpegs.py FOLDER [--compile-timm | --no-timm]

A FOLDER that does not exist is filled with JPEGs of ImageNet's usual size: 500 x 375 pixels and about 110 kB. Each
contender trains whole epochs, with random resized crops and flips, and the files are in the page cache for all.
"""

import argparse
import os
import statistics
from functools import partial
from pathlib import Path

import numpy as np
from made_up import USUAL_COUNT, write_jpegs
from peers import TimmLoop
from timing import Work, at_least, need_gpu, plan_of, print_rates, take_turns, train_epochs, trainer_of

from windtunnel.cli.console import plain_errors
from windtunnel.config.resolved import Config
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.data.catalog import prepare
from windtunnel.workloads.classifier.data.loading.feeds import FixedFeed
from windtunnel.workloads.classifier.job import FOR_GPU_DECODING
from windtunnel.workloads.classifier.training.trainer import Trainer

BATCH = 256
SETTINGS = ("model.name=resnet50", "data.image_size=224", "data.stream=true", "data.augment=[crop,flip]")
TARGETS = {"synthetic rate": 0.85, "timm loop": 1.0, "timm loader alone": 1.0}
SYNTHETIC_TARGET = 7200  # images a second on an H100: MLPerf Training v4.0 has 7,157


def synthetic(trainer: Trainer) -> Work:
    """The same step on one batch that lies on the GPU."""
    shape = trainer.shapes[0]
    trainer.feed.start(trainer.order.rehearsal(shape))
    fixed = FixedFeed([trainer.feed.next(size) for size in shape.sizes])
    trainer.prepare(shape, fixed)

    def steps() -> int:
        for _ in range(count := min(50, len(trainer.shapes))):
            trainer.run_step(shape, fixed)
        return count * shape.samples

    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="with train and val, which hold a folder for each class")
    parser.add_argument("-S", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--images", type=at_least(BATCH), default=USUAL_COUNT, help="to write")
    parser.add_argument("--rounds", type=at_least(0), default=3, help="0 only writes and checks the files")
    parser.add_argument("--compile-timm", action="store_true", help="its loader alone bounds what that can give")
    parser.add_argument("--no-timm", action="store_true", help="leave out timm, which takes most of the time")
    options = parser.parse_args()
    if options.rounds:
        need_gpu()
    os.environ |= FOR_GPU_DECODING  # as the launcher does, before CUDA starts
    write_jpegs(options.folder, options.images)
    if not (sizes := [file.stat().st_size for file in (options.folder / "train").glob("*/*")]):
        raise BadInput(
            f"{options.folder} has no files in class folders below `train`. "
            "Name a folder that has, or one that does not exist yet, which is then filled."
        )
    print(f"{len(sizes):,} training files of {np.mean(sizes) / 1e3:.0f} kB on average", flush=True)

    plan = plan_of([*SETTINGS, f"train.batch_size={BATCH}", f"data.path={options.folder}", *options.overrides])
    prepare(plan.variants[0].config_as(Config).data.source, Project.here())
    if not options.rounds:
        return
    trainer = trainer_of(plan)
    trainer.warm_up()
    print(trainer.config.train, flush=True)
    epochs: dict[str, Work] = {"Windtunnel": partial(train_epochs, trainer), "synthetic rate": synthetic(trainer)}
    if not options.no_timm:
        timm = TimmLoop(options.folder / "train", BATCH, len(os.sched_getaffinity(0)) - 1, options.compile_timm)
        epochs |= {"timm loop": timm.epoch, "timm loader alone": timm.load}
        timm.warm_up()
    train_epochs(trainer)  # untimed too: it pins its memory
    print_rates(rates := take_turns(epochs, options.rounds), TARGETS)
    rate = statistics.median(rates["synthetic rate"])
    print(f"The synthetic rate is {rate:,.0f} images/s; the target on an H100 is {SYNTHETIC_TARGET:,}")


if __name__ == "__main__":
    with plain_errors():
        main()
