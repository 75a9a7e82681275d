"""What takes the disk space in a project's state, and freeing it. No kind holds a record."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from windtunnel.config.errors import WindtunnelError
from windtunnel.config.project import Project
from windtunnel.training.job import TRACE, WEIGHTS


class Kind(NamedTuple):
    patterns: tuple[str, ...]  # under the state's folder
    loss: str  # what freeing it costs


KINDS = {
    "weights": Kind((f"store/trials/*/{WEIGHTS}",), "gone for good; the trials' results stay"),
    "checkpoints": Kind(("store/checkpoints/*", "store/work/*"), "unfinished trials start again"),
    "traces": Kind((f"store/profiles/*/{TRACE}",), "gone for good; the profiles' figures stay"),
    "data": Kind(("data/*",), "downloaded or imported again when needed"),
    "caches": Kind(("cache/*",), "made again when needed"),
    "artifacts": Kind(("mlflow/artifacts/*",), "`windtunnel sync` restores what the store still has"),
}
# Each with who holds it. A lock's file is never removed, or two processes could each hold their own.
LOCKS = {"measuring.lock": "A study", "data/.lock": "An import of data", "mlflow/model.lock": "The logging of a model"}


def usage(project: Project) -> dict[str, int]:
    """Bytes by kind, then all else as `rest`."""
    sizes = {kind: sum(map(_size, _paths(project, kind))) for kind in KINDS}
    known = {path for kind in KINDS for path in _paths(project, kind)}
    return sizes | {"rest": sum(_size(path, known) for path in project.state.glob("*"))}


def free(project: Project, kinds: Sequence[str]) -> dict[str, int]:
    """Returns the bytes freed, by kind."""
    freed = dict.fromkeys(kinds, 0)
    with _nothing_running(project):
        for kind in kinds:
            for path in _paths(project, kind):
                freed[kind] += _size(path)
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
    return freed


@contextmanager
def _nothing_running(project: Project) -> Iterator[None]:
    """Waiting would be worse: the turn would come just as a study has written the weights that it means to log."""
    with ExitStack() as held:
        for name, holder in LOCKS.items():
            try:
                if (project.state / name).parent.is_dir():
                    held.enter_context(FileLock(project.state / name, blocking=False))
            except Timeout:
                raise WindtunnelError(
                    f"{holder} is running in this project, so nothing was removed. Let it end or stop it, "
                    "then clean again: a stopped study carries on where it was."
                ) from None
        yield


def _paths(project: Project, kind: str) -> list[Path]:
    locks = {project.state / name for name in LOCKS}
    return [path for pattern in KINDS[kind].patterns for path in project.state.glob(pattern) if path not in locks]


def _size(path: Path, without: frozenset[Path] | set[Path] = frozenset()) -> int:
    """Links are not followed, and a running study may remove any file meanwhile."""
    with suppress(OSError):
        if path in without:
            return 0
        if path.is_dir() and not path.is_symlink():
            return sum(_size(child, without) for child in path.iterdir())
        return os.lstat(path).st_size
    return 0
