"""Peak host memory of `windtunnel train` on N and on ten times N streamed images. It needs Linux, and no GPU.

A third run stores the larger set, to show that holding it in memory would miss the target.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

TARGET = 1.5
SIDE = 224
SETTINGS = (
    *("data.name=folder", "data.path=images", f"data.image_size={SIDE}", "model.name=net.py:build"),
    *("train.epochs=1", "train.batch_size=16", "train.num_workers=2", "train.data_on_device=false"),
    *("launch.processes=1", "tracking.log_model=false"),
)
# So small that the memory is the data's and the programs', not the activations'.
MODEL = """
from torch import nn

def build(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, num_classes))
"""


def write_images(folder: Path, count: int) -> None:
    """JPEGs that all differ, in ten classes."""
    random = np.random.default_rng(0)
    for number in range(count):
        file = folder / f"class{number % 10}" / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        blots = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8))
        blots.resize((320, 240), Image.Resampling.BILINEAR).save(file)


def held(top: psutil.Process) -> int:
    """Anonymous and shared memory of a process tree, each page once. The kernel can drop the page cache."""
    total = 0
    with suppress(psutil.Error):
        for process in (top, *top.children(recursive=True)):
            with suppress(OSError):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total


def peak_of(command: list[str], home: Path) -> int:
    most, run = 0, subprocess.Popen(command, cwd=home, stdout=sys.stderr)
    top = psutil.Process(run.pid)
    while run.poll() is None:
        most = max(most, held(top))
        time.sleep(0.01)  # a small import is at its peak for less than a tenth of a second
    if run.returncode:
        sys.exit(f"{' '.join(command[:2])} ended with status {run.returncode}.")
    return most


def windtunnel(*words: str, stream: bool) -> list[str]:
    settings = [word for setting in (*SETTINGS, f"data.stream={str(stream).lower()}") for word in ("-S", setting)]
    return [str(Path(sys.executable).with_name("windtunnel")), *words, *settings]


def peak_of_training(home: Path, count: int, stream: bool) -> int:
    """Train on the `count` images in the folder `images`."""
    most = peak_of(windtunnel("train", "--out", "out", stream=stream), home)
    trial = json.loads((home / "out" / "trial.json").read_text())
    if (read := trial["samples_seen"] + trial["eval_samples"]) != count:
        sys.exit(f"The trial read {read:,} of the {count:,} images.")
    return most


def peak(count: int, stream: bool) -> int:
    """In a new project, so that the import is measured too."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        write_images(home / "images", count)
        (home / "net.py").write_text(MODEL)
        return peak_of_training(home, count, stream)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000, help="N")
    count = parser.parse_args().images
    peaks = []
    print("| images | data.stream | peak host memory | ratio |\n|---|---|---|---|")
    for images, stream in ((count, True), (10 * count, True), (10 * count, False)):
        peaks.append(most := peak(images, stream))
        print(f"| {images:,} | {str(stream).lower()} | {most / 1e6:,.0f} MB | {most / peaks[0]:.2f} |", flush=True)
    if peaks[1] > TARGET * peaks[0]:
        sys.exit(f"Streaming misses the target of {TARGET}.")
    if peaks[2] <= TARGET * peaks[0]:
        sys.exit("Even the stored set meets the target, so this shows nothing. Raise --images.")


if __name__ == "__main__":
    main()
