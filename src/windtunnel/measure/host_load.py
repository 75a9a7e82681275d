"""Measures how many CPU cores other programs keep busy while a trial runs.

Their CPU time is that of the cores, less that of this process and all its descendants. The kernel adds a process's time
to its parent's only if the parent waits for it, which a fork server or a script that calls `os._exit` does not do for
its loader workers. So the descendants are also counted while they run.
"""

import os
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from windtunnel.measure.probe import allowed_cpus

# Finding the descendants reads all of /proc, so a long run does it less and less often.
_COUNT_SECONDS, _COUNT_SHARE_OF_RUN = 1.0, 0.05


class _Count(NamedTuple):
    at: float
    busy_seconds: float  # of the allowed cores
    own_seconds: float


class HostLoad:
    def __init__(self) -> None:
        self._last = _count()
        self._began, self._seconds, self._others_seconds = self._last.at, 0.0, 0.0

    def update(self) -> None:
        """Call this often while the launch runs."""
        if time.monotonic() - self._last.at >= max(_COUNT_SECONDS, _COUNT_SHARE_OF_RUN * (self._last.at - self._began)):
            self._add_period()

    def other_cores(self) -> float:
        """Return the mean so far."""
        self._add_period()
        return self._others_seconds / self._seconds if self._seconds else 0.0

    def _add_period(self) -> None:
        before, self._last = self._last, _count()
        own = self._last.own_seconds - before.own_seconds
        if own >= 0:  # otherwise a process has ended without being waited for, and this period is unknown
            self._seconds += self._last.at - before.at
            self._others_seconds += self._last.busy_seconds - before.busy_seconds - own


def _count() -> _Count:
    own = sum(os.times()[:4])
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            own += sum(process.cpu_times()[:4])  # with the children that it has waited for
    allowed = allowed_cpus()
    cpus = [times for number, times in enumerate(psutil.cpu_times(percpu=True)) if number in allowed]
    busy = sum(times.user + times.nice + times.system + getattr(times, "steal", 0.0) for times in cpus)
    return _Count(time.monotonic(), busy, own)
