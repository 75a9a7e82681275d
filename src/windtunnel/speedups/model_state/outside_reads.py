"""Refuses a forward pass that reads the clock, a file or `os.urandom`, as a CUDA graph or a trace would freeze that."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.model_state.call_tracing import call_stack, is_within, module_of, modules_defining, profiling
from windtunnel.speedups.model_state.search import is_standard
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


@contextmanager
def refusing_outside_reads(key: str) -> Iterator[None]:
    """Raise `CannotUse` afterwards if this thread made such a read. A model's first pass may, to load a constant."""
    reads: list[str] = []

    @never_compiled
    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _NAMES and not _is_bookkeeping(frame):
            sources = (_SOURCES.get((module, function.__name__)) for module in modules_defining(function))
            reads.extend(f"{source} with {function.__name__}()" for source in sources if source)

    with profiling(watch):
        yield
    if reads:
        raise CannotUse(key, f"each pass reads {reads[0]}, and a record of the pass would freeze that value")


def _is_bookkeeping(frame: FrameType) -> bool:
    """Look past `torch.load` and the standard library, which read for their caller, to the code that asked."""
    for module in map(module_of, call_stack(frame)):
        if module == "torch.serialization":
            continue
        if is_within(module, _BOOKKEEPING):
            return True
        if not is_standard(module):
            return False
    return False
