"""The environment of the processes that Windtunnel starts."""

import ctypes
import os
import signal
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def child_environment() -> dict[str, str]:
    """Children run this very copy of the package: in a queued experiment that is not the installed one."""
    path = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    # They run the user's code, and what they print is stored, so they get no tracking password.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_TRACKING_")}
    # The probe numbers the cards as NVML does, by bus; CUDA must read CUDA_VISIBLE_DEVICES the same way.
    return kept | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """Otherwise a SIGKILL of the parent would leave this process training, and holding the GPU."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, by)
