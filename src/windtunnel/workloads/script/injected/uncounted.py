"""Lets a switch run passes of its own, for a check or a capture, which the observer does not take for steps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class UncountedWork:
    """Shared by all threads, because autograd runs a GPU's backward pass on a thread of its own."""

    depth = 0  # of the open `uncounted` blocks
    blocks = 0  # opened so far
    seconds = 0.0  # that those took which have ended


@contextmanager
def uncounted() -> Iterator[None]:
    """Count no backward pass or optimiser step in this block, and count its time as set-up.

    It is for work that happens a few times in a run. Do not enter it on every step.
    """
    UncountedWork.depth += 1
    UncountedWork.blocks += 1
    began = time.perf_counter()
    try:
        yield
    finally:
        UncountedWork.depth -= 1
        if not UncountedWork.depth:
            UncountedWork.seconds += time.perf_counter() - began
