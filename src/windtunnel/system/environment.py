"""The environment of the processes that Windtunnel starts."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from windtunnel.system.project import Project

PACKAGE = Path(__file__).parents[1]
_CORES_FOR_ALL_BYTECODE = 4  # a trial imports about half of the source, so fewer cores would gain nothing
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_at_start: list[dict[str, str]] = []


@contextmanager
def remembering_environment() -> Iterator[None]:
    """Note the environment as a command starts, before Windtunnel and libraries such as MLflow add their variables."""
    _at_start.append(dict(os.environ))
    try:
        yield
    finally:
        _at_start.pop()


def users_environment() -> dict[str, str]:
    """Return the variables of the user's shell, which their own script gets."""
    return dict(_at_start[-1] if _at_start else os.environ)


def child_environment() -> dict[str, str]:
    """Children run this very copy of the package: in a queued experiment that is not the installed one."""
    path = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    # They run the user's code, and what they print is stored, so they get no tracking password.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_TRACKING_")}
    # The probe numbers the GPUs as NVML does, by bus; CUDA must read CUDA_VISIBLE_DEVICES the same way.
    return kept | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def bytecode_environment(project: Project) -> dict[str, str]:
    """Where PyTorch came without bytecode and Python won't write it, each child would compile it for seconds."""
    torch = find_spec("torch")
    if sys.pycache_prefix or not (torch and torch.origin and torch.cached) or Path(torch.cached).exists():
        return {}
    if not sys.dont_write_bytecode and os.access(Path(torch.origin).parent, os.W_OK):
        return {}
    return {"PYTHONPYCACHEPREFIX": str(project.state / "cache" / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}


def fill_bytecode_cache(project: Project, cores: int) -> None:
    """Compile PyTorch on all cores, if its bytecode is ours to keep and there is none yet. An import would use one."""
    variables = bytecode_environment(project)
    if not variables or cores < _CORES_FOR_ALL_BYTECODE or Path(variables["PYTHONPYCACHEPREFIX"]).exists():
        return
    specs = map(find_spec, ("torch", "torchvision", "triton", "sympy", "mpmath", "numpy"))
    folders = [str(Path(spec.origin).parent) for spec in specs if spec and spec.origin]
    command = [sys.executable, "-m", "compileall", "-qq", "-j", str(cores), "-x", "/(tests|testing)/", *folders]
    subprocess.run(command, env=child_environment() | variables, check=False)  # an import compiles what is left


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """Otherwise a SIGKILL of the parent would leave this process training, and holding the GPU."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, by)
