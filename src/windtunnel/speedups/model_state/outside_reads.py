"""Finds a pass that reads the clock, a file or the system's random numbers. A record of it would freeze the value."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.model_state.calls import (
    call_stack,
    is_within,
    module_of,
    modules_defining,
    profiling,
    without_garbage_collection,
)
from windtunnel.speedups.outside_dynamo import never_compiled

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_CLOCK, _FILE, _RANDOM = "the clock", "a file", "the system's random numbers"
# What each function reads, by the module that defines it or its class, and its name. All are written in C.
_SOURCES = {
    (module, name): source
    for source, module, names in (
        (_CLOCK, "time", (*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS), "localtime", "gmtime", "strftime")),
        (_CLOCK, "datetime", ("now", "utcnow", "today")),
        (_FILE, "io", ("open",)),
        (_FILE, "posix", ("open", "read", "pread", "stat", "lstat", "access", "listdir", "scandir")),
        (_RANDOM, "posix", ("urandom", "getrandom")),
    )
    for name in names
} | {("_io", name): _FILE for name in ("open", "read", "readline", "readlines", "readinto")}
_NAMES = frozenset(name for _, name in _SOURCES)
# What these read serves their own records, caches and messages, and does not reach the model.
_BOOKKEEPING = ("torch", "triton", "windtunnel", "tqdm", "logging", "warnings", "importlib", "_frozen_importlib")
_READS_FOR_ITS_CALLER = "torch.serialization"


@contextmanager
def refusing_outside_reads(key: str) -> Iterator[None]:
    """Raise `CannotUse` afterwards if this thread made such a read. A model's first pass may, to load a constant."""
    reads: list[str] = []

    @never_compiled
    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _NAMES and not _is_bookkeeping(frame):
            sources = (_SOURCES.get((module, function.__name__)) for module in modules_defining(function))
            reads.extend(f"{source} with {function.__name__}()" for source in sources if source)

    with without_garbage_collection(), profiling(watch):
        yield
    if reads:
        raise CannotUse(key, f"each pass reads {reads[0]}, and a record of the pass would freeze that value")


def _is_bookkeeping(frame: FrameType) -> bool:
    """The nearest caller decides that does not merely pass the value on, as most of the standard library does."""
    for caller in call_stack(frame):
        module = module_of(caller)
        if module != _READS_FOR_ITS_CALLER and is_within(module, _BOOKKEEPING):
            return True
        if module != _READS_FOR_ITS_CALLER and module.partition(".")[0] not in sys.stdlib_module_names:
            return False
    return False
