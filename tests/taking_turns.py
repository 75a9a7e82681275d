"""A pytest plugin that lets a measurement run while no other xdist worker runs a test.

Every test holds a shared lock, and `alone` takes that lock exclusively. A second lock queues the workers, because
otherwise their shared locks would overlap until the last test.
"""

import fcntl
from contextlib import contextmanager
from pathlib import Path

import pytest

RUNNING = pytest.StashKey()


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        running = (Path(config.option.basetemp).parent / "running.lock").open("a")
        config.stash[RUNNING] = running
        config.add_cleanup(running.close)


def take(running, mode):
    fcntl.flock(running, fcntl.LOCK_UN)
    with Path(running.name).with_name("queue.lock").open("a") as queue:
        fcntl.flock(queue, fcntl.LOCK_EX)
        fcntl.flock(running, mode)


@contextmanager
def alone(config):
    """Wait for the other workers' tests to end, and keep them from starting more."""
    if running := config.stash.get(RUNNING, None):
        take(running, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if running:
            take(running, fcntl.LOCK_SH)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if running := item.config.stash.get(RUNNING, None):
        take(running, fcntl.LOCK_SH)
    try:
        return (yield)
    finally:
        if running:
            fcntl.flock(running, fcntl.LOCK_UN)
