"""The cache of our compiled Triton kernels. They serve every model, so they stay compiled, as a library's kernels do.

A process has one cache for Triton, so torch.compile writes its kernels there too. Their names start with `triton_`.
The cache also keeps the record of each variant's warm-up, which says that those kernels are compiled and checked.
"""

import shutil
from pathlib import Path

from windtunnel.config.machine import Machine
from windtunnel.config.resolved import Config
from windtunnel.system.hashing import hash_json
from windtunnel.system.project import Project

# Variants that differ only in these run the same kernels, so they share a warm-up and its record.
_NO_NEW_KERNELS = {"train": {"epochs", "accumulation", "pin_memory", "num_workers"}, "optim": {"lr", "schedule"}}


def folder(project: Project) -> Path:
    return project.state / "cache" / "kernels"


def warm_up_key(config: Config) -> str:
    return config.model_dump_json(exclude=_NO_NEW_KERNELS)


def warm_up_record(project: Project, config: Config, code_digest: str, data_digest: str, machine: Machine) -> Path:
    name = hash_json([warm_up_key(config), code_digest, data_digest, machine.model_dump(mode="json")])[:20]
    return folder(project) / "warm-ups" / f"{name}.json"


def own_files(project: Project, records: bool = True) -> set[Path]:
    """Return our kernels and the records. A launch that adds one has set up more slowly than later ones will."""
    kernels = {path for path in folder(project).glob("*/*.cubin") if not path.name.startswith("triton_")}
    return kernels | set(folder(project).glob("warm-ups/*.json") if records else ())


def remove_torch_compiles(project: Project) -> None:
    """Call it before a launch with train.compile_cache=cold, which would otherwise find them compiled."""
    for entry in {path.parent for path in folder(project).glob("*/triton_*")}:
        shutil.rmtree(entry, ignore_errors=True)
