"""The cache of our compiled Triton kernels. They serve every model, so they stay compiled, as a library's kernels do.

A process has one cache for Triton, so torch.compile writes its kernels there too. Their names start with `triton_`.
"""

import shutil
from pathlib import Path

from windtunnel.system.project import Project


def folder(project: Project) -> Path:
    return project.state / "cache" / "kernels"


def own_kernels(project: Project) -> set[Path]:
    return {path for path in folder(project).glob("*/*.cubin") if not path.name.startswith("triton_")}


def remove_torch_compiles(project: Project) -> None:
    """Call it before a launch with train.compile_cache=cold, which would otherwise find them compiled."""
    for entry in {path.parent for path in folder(project).glob("*/triton_*")}:
        shutil.rmtree(entry, ignore_errors=True)
