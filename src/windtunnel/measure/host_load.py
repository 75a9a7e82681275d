"""Finds how many cores other programs keep busy during a launch.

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
        self._first = self._fullest = _count()
        self._next_at = self._first.at + _COUNT_SECONDS

    def update(self) -> None:
        """Call this often while the launch runs."""
        if time.monotonic() >= self._next_at:
            count = _count()
            self._next_at = count.at + max(_COUNT_SECONDS, _COUNT_SHARE_OF_RUN * (count.at - self._first.at))
            if count.own_seconds >= self._fullest.own_seconds:  # otherwise a process has ended and its time is lost
                self._fullest = count

    def other_cores(self) -> float:
        """Return the mean so far. A count can only miss some of our own time, so the lower of two is the better."""
        first = self._first
        return min(
            ((count.busy_seconds - first.busy_seconds) - (count.own_seconds - first.own_seconds))
            / (count.at - first.at)
            for count in (self._fullest, _count())
            if count is not first
        )


def _count() -> _Count:
    own = sum(os.times()[:4])
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            own += sum(process.cpu_times()[:4])  # with the children that it has waited for
    allowed = allowed_cpus()
    cpus = [times for number, times in enumerate(psutil.cpu_times(percpu=True)) if number in allowed]
    busy = sum(times.user + times.nice + times.system + getattr(times, "steal", 0.0) for times in cpus)
    return _Count(time.monotonic(), busy, own)
