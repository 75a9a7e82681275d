"""Sees which functions a forward or backward pass calls, with `sys.setprofile`."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any, cast


@contextmanager
def recording_code(before_c_call: Callable[[Any], None] | None = None) -> Iterator[set[CodeType]]:
    """Collect the code of the model's own and PyTorch's functions that this thread runs in the block.

    A function that is written in C has no code to collect, and is given to `before_c_call`. So is any of `torch.ops`.
    """
    ran: set[CodeType] = set()

    def record(frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and not module_of(frame).startswith("windtunnel."):
            ran.add(frame.f_code)
            if before_c_call is not None and (module_of(frame), frame.f_code.co_name) == ("torch._ops", "__call__"):
                before_c_call(frame.f_locals["self"])
        elif event == "c_call" and before_c_call is not None:
            before_c_call(function)

    with profiling(record):
        yield ran


@contextmanager
def profiling(watch: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Show `watch` this thread's calls in the block. A profiler of the script's own goes on afterwards.

    The garbage collector is paused, because its finalisers and callbacks would seem to be a part of the pass.
    """
    profiler, was_collecting = sys.getprofile(), gc.isenabled()
    gc.disable()
    sys.setprofile(watch)
    try:
        yield
    finally:
        is_cprofile = profiler is not None and not callable(profiler)  # which installs itself from C
        sys.setprofile(None if is_cprofile else profiler)
        if is_cprofile:
            cast(Any, profiler).enable()
        if was_collecting:
            gc.enable()


def call_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def modules_defining(c_function: Any) -> list[str]:
    """Name the module of a function that is written in C, or for a method those of its class and the bases."""
    owner = c_function.__self__
    if isinstance(owner, ModuleType):
        return [owner.__name__]
    return [kind.__module__ for kind in (owner if isinstance(owner, type) else type(owner)).__mro__]
