"""Stops this thread before it writes to a file, socket, database, queue or tracker, or starts a thread or a process."""

from __future__ import annotations

import builtins
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from windtunnel.speedups.model_state.call_tracing import call_stack, is_within, module_of, modules_defining, profiling
from windtunnel.workloads.script.injected.switches.switch import patch

# Functions that are written in C, by the module that defines them or their class.
_C_FUNCTIONS = {
    "posix": {"open", "write", "remove", "unlink", "rename", "replace", "mkdir", "rmdir", "link", "symlink", "system"},
    "_io": {"write", "writelines", "truncate"},
    "_socket": {"connect", "send", "sendall", "sendto", "sendmsg"},
    "_ssl": {"write"},
    "_csv": {"writerow", "writerows"},
    "_queue": {"put", "put_nowait", "get", "get_nowait"},
    "sqlite3": {"execute", "executemany", "executescript"},
    "mmap": {"write"},
    "numpy": {"tofile"},
}
_C_NAMES = frozenset({"imwrite"}).union(*_C_FUNCTIONS.values())
_FUNCTIONS = {
    "queue": {"put", "get"},
    "multiprocessing.queues": {"put", "get"},
    "multiprocessing.connection": {"send", "recv"},
    "multiprocessing.process": {"start"},
    "multiprocessing.sharedctypes": {"__setitem__"},
    "None": {"setvalue"},  # of a multiprocessing.Value, whose property belongs to no module
    "threading": {"start"},
    "subprocess": {"__init__"},
    "torch.serialization": {"save"},
    "safetensors.torch": {"save_file"},
}
# Any call into these. They buffer what they get, or hand it to a thread.
_PACKAGES = (
    *("torch.utils.tensorboard", "tensorboard", "tensorboardX", "wandb", "mlflow", "comet_ml", "neptune", "clearml"),
    *("aim", "dvclive", "trackio", "swanlab", "loguru", "h5py"),
)
# These write caches of their own, or a message that `silence` has let through.
_HARMLESS = (
    *("importlib", "_frozen_importlib", "_frozen_importlib_external", "logging", "ctypes", "platform", "triton"),
    *("torch._dynamo.convert_frame", "torch._inductor", "torch.utils.cpp_extension", "numba", "tqdm._monitor"),
)


@contextmanager
def refusing_outside_writes(refuse: Callable[[str], NoReturn]) -> Iterator[None]:
    """Python tells a profiler of each call before it happens, and an error in the profiler prevents the call."""
    outside = set(call_stack(sys._getframe()))

    def refuse_unless_harmless(frame: FrameType, what: str) -> None:
        callers = [module_of(one) for one in call_stack(frame) if one not in outside]
        if not any(is_within(module, _HARMLESS) for module in callers):
            refuse(what)

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            module, name = module_of(frame), frame.f_code.co_name
            if name in _FUNCTIONS.get(module, ()) or (module.startswith(_PACKAGES) and is_within(module, _PACKAGES)):
                refuse_unless_harmless(frame, f"calls {module}.{frame.f_code.co_qualname}")
        elif event == "c_call" and function.__name__ in _C_NAMES and _writes(function):
            refuse_unless_harmless(frame, f"calls {function.__qualname__}")

    def watched_open(own_open: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if sys.getprofile() is watch and not set(mode).isdisjoint("wax+"):
            refuse_unless_harmless(sys._getframe(), "opens a file for writing")
        return own_open(file, mode, *args, **kwargs)

    with ExitStack() as stack:
        for owner in (builtins, io):  # a profiler does not see a C function's arguments
            patch(stack, owner, "open", partial(watched_open, owner.open))
        stack.callback(outside.clear)
        stack.enter_context(profiling(watch))
        yield


def _writes(function: Any) -> bool:
    if function.__name__ == "imwrite":  # OpenCV's, which names no module
        return True
    if isinstance(function.__self__, (io.StringIO, io.BytesIO)):
        return False
    return any(function.__name__ in _C_FUNCTIONS.get(module, ()) for module in modules_defining(function))
