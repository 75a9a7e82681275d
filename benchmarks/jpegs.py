"""ResNet-50 at 224 px and batch 256 from JPEG files: Windtunnel against its own synthetic rate, and against timm.

    python benchmarks/jpegs.py FOLDER [--compile-timm]

A FOLDER that does not exist is filled with JPEGs of ImageNet's usual size: 500 x 375 pixels and about 110 kB. Each
contender trains whole epochs, with random resized crops and flips, and the files are in the page cache for all.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from peers import TimmLoop
from PIL import Image
from timing import Work, plan_of, print_rates, take_turns, train_epochs, trainer_of

from windtunnel.config.project import Project
from windtunnel.data.catalog import prepare
from windtunnel.data.feeds import FixedFeed
from windtunnel.training.trainer import Trainer

BATCH, CLASSES = 256, 10
SETTINGS = ("model.name=resnet50", "data.image_size=224", "data.stream=true", "data.augment=[crop,flip]")
TARGETS = {"synthetic rate": 0.85, "timm loop": 1.0, "timm loader alone": 1.0}


def write_jpeg(folder: Path, training: int, number: int) -> None:
    """Blots of colour under grain. What decoding costs follows from the pixels and the bytes, not from the motif."""
    random, size = np.random.default_rng(number), (500, 375) if number % 4 else (375, 500)
    blots = Image.fromarray(random.integers(40, 216, (12, 16, 3), dtype=np.uint8)).resize(size)
    pixels = np.asarray(blots) + random.integers(-30, 31, (size[1], size[0], 1), dtype=np.int16)
    file = folder / ("train" if number < training else "val") / f"class{number % CLASSES}" / f"{number}.jpg"
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(file, quality=92)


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
    parser.add_argument("--images", type=int, default=100 * BATCH, help="to write")
    parser.add_argument("--rounds", type=int, default=3, help="0 only writes and checks the files")
    parser.add_argument("--compile-timm", action="store_true", help="its loader alone bounds what that can give")
    options = parser.parse_args()
    if not options.folder.exists():
        with ProcessPoolExecutor() as pool:
            write = partial(write_jpeg, options.folder, options.images)
            list(pool.map(write, range(options.images + BATCH), chunksize=64))
    sizes = [file.stat().st_size for file in (options.folder / "train").glob("*/*")]
    print(f"{len(sizes):,} training files of {np.mean(sizes) / 1e3:.0f} kB on average", flush=True)

    plan = plan_of([*SETTINGS, f"train.batch_size={BATCH}", f"data.path={options.folder}", *options.overrides])
    prepare(plan.variants[0].config.data.source, Project.here())
    if not options.rounds:
        return
    trainer = trainer_of(plan)
    trainer.warm_up()
    print(trainer.config.train, flush=True)
    timm = TimmLoop(options.folder / "train", BATCH, len(os.sched_getaffinity(0)) - 1, options.compile_timm)
    epochs: dict[str, Work] = {"Windtunnel": partial(train_epochs, trainer), "synthetic rate": synthetic(trainer)}
    epochs |= {"timm loop": timm.epoch, "timm loader alone": timm.load}
    timm.epoch()  # untimed: autotuning, and starting the workers
    print_rates(take_turns(epochs, options.rounds), TARGETS)


if __name__ == "__main__":
    main()
