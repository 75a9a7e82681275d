"""The published studies, and what their files say before anything is planned."""

from functools import cache
from pathlib import Path

from made_up import USUAL_COUNT

from windtunnel.config.load import dotted
from windtunnel.config.params import Params
from windtunnel.study.planning.study_file import study_files
from windtunnel.study.planning.variants import Entry, Study, load_study
from windtunnel.system.project import Project

ROOT = Path(__file__).parents[2]
CHECKOUT = Project(ROOT, ROOT)
MADE_UP = "made-up-jpegs"  # the name of the folder that stands in for an ImageNet-style one
CIFAR_IMAGES = 50_000
USUAL_ROUNDS, MOST_ROUNDS = 3, 5
# Nokhwal's variants. The second takes the number of batches that are accumulated.
ALL_OFF, ALL_ON = "amp=off accumulation=1 pin_memory=false", "amp=fp16 accumulation={} pin_memory=true"


@cache
def study(name: str, scale: str = "full") -> Study:
    return load_study(name, dotted(Params()) | {"scale": scale}, 0, CHECKOUT)


@cache
def published() -> dict[str, Study]:
    return {name: found for name in study_files(CHECKOUT) if (found := study(name)).source}


def sized_for_made_up(name: str) -> str:
    """Return the file that sizes a study for the made-up JPEGs, or else the study's own name."""
    file = ROOT / "benchmarks" / "studies" / f"{name}.yaml"
    return str(file) if name in published() and reads_folder(study(name)) and file.exists() else name


def reads_folder(one: Study) -> bool:
    return one.entries[0].overrides["data.name"] == "folder"


def gpus_for(entry: Entry) -> int:
    values = entry.overrides
    return values["launch.data_parallel"] or values["launch.processes"] * values["launch.nodes"]


def images_for(entry: Entry) -> int:
    """Count the images of an epoch, on the whole of CIFAR or of the made-up JPEGs."""
    values = entry.overrides
    available = USUAL_COUNT if values["data.name"] == "folder" else CIFAR_IMAGES
    return round((available - round(available * values["data.holdout"])) * values["data.fraction"])
