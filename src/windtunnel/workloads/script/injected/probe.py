"""Ends a probe, with all its Python processes: ranks, their loader workers, and launchers such as torchrun.

The first rank that has run long enough creates a file, for which a thread in each process watches. They all leave by
`os._exit`, which a script can't catch, and only once every rank has written its observation, so that none of them
sees another vanish while it still has work to do.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from windtunnel.workloads.script.injected.protocol import RunFolder
from windtunnel.workloads.script.injected.timeline import Interval, steps_per_cycle

_POLL_SECONDS = 0.05
_FEWEST_STEPS, _FEWEST_CYCLES, _MOST_CYCLES = 6, 2, 8
_WAIT_TOLERANCE = 1.1


def has_enough_steps(steady: Sequence[Interval], longest_wait: float) -> bool:
    """Say whether these steps would show the wait for a loader whose workers can't keep up.

    Such workers deliver at about the same time, so only one step in each of their cycles waits. The longest wait,
    usually that for the first batch, is about the most that a cycle can take. While the cycles are much quicker than
    that, the script may still be using batches that were made during its set-up.
    """
    steps, seconds = sum(interval.steps for interval in steady), sum(interval.seconds for interval in steady)
    if steps < _FEWEST_STEPS:
        return False
    cycles = steps / steps_per_cycle(steady)
    if _WAIT_TOLERANCE * seconds / cycles < longest_wait:
        return cycles >= _MOST_CYCLES
    return cycles >= _FEWEST_CYCLES or seconds >= _FEWEST_CYCLES * longest_wait


def operators_behind(loss: Any) -> dict[str, int]:
    """Count the nodes of a loss's autograd graph by name. `tune` skips the switches that none of them could use."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return dict(Counter(type(node).__name__ for node in seen))


def watch_for_end(folder: RunFolder, write_observation: Callable[[], None]) -> None:
    def watch() -> None:
        while not folder.stop.exists():
            time.sleep(_POLL_SECONDS)
        end(folder, write_observation)

    threading.Thread(target=watch, name="windtunnel-probe", daemon=True).start()


def end(folder: RunFolder, write_observation: Callable[[], None]) -> NoReturn:
    try:
        write_observation()
        if not folder.stop.exists():
            folder.stop.touch()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        while folder.stop.exists() and not folder.probe_has_ended():
            time.sleep(_POLL_SECONDS / 10)
    finally:
        os._exit(0)
