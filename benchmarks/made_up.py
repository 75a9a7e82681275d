"""A folder of JPEGs of ImageNet's usual size, 500 x 375 pixels and about 110 kB, for timing."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

USUAL_COUNT, VALIDATION_COUNT, CLASSES = 25_600, 256, 10


def write_jpegs(folder: Path, training: int = USUAL_COUNT) -> None:
    """A folder that exists is left as it is."""
    if folder.exists():
        return
    print(f"Writing {training + VALIDATION_COUNT:,} made-up JPEGs to {folder}.", flush=True)
    unfinished = folder.with_name(f"{folder.name}.{training}.part")
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(_write, unfinished, training), range(training + VALIDATION_COUNT), chunksize=64))
    unfinished.rename(folder)


def _write(folder: Path, training: int, number: int) -> None:
    """Blots of colour under grain. What decoding costs follows from the pixels and the bytes, not from the motif."""
    random, size = np.random.default_rng(number), (500, 375) if number % 4 else (375, 500)
    blots = Image.fromarray(random.integers(40, 216, (12, 16, 3), dtype=np.uint8)).resize(size)
    pixels = np.asarray(blots) + random.integers(-30, 31, (size[1], size[0], 1), dtype=np.int16)
    file = folder / ("train" if number < training else "val") / f"class{number % CLASSES}" / f"{number}.jpg"
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(file, quality=92)
