"""Keeps the loader switches from adding five seconds for each worker to a script's run.

PyTorch waits that long for a worker that was not told to stop, or that the message could not reach.
"""

from __future__ import annotations

import atexit
import os
import weakref
from typing import Any

_watched: weakref.WeakSet[Any] = weakref.WeakSet()  # a persistent loader gives the same iterator for each epoch


def stopped_at_exit(batches: Any) -> Any:
    """Stop the workers of this DataLoader iterator at exit, and return it.

    At exit, torch 2.11 waits for persistent workers whose batches are pinned, without telling them to stop. `atexit`
    calls the latest function first, so ours precedes that wait.
    """
    is_affected = getattr(batches, "_persistent_workers", False) and getattr(batches, "_pin_memory", False)
    if is_affected and batches not in _watched:
        _watched.add(batches)
        atexit.register(_stop, weakref.ref(batches), os.getpid())
    return batches


def _stop(reference: weakref.ref[Any], owner: int) -> None:
    batches = reference()
    if batches is not None and os.getpid() == owner:  # a forked child must leave its parent's workers alone
        batches._shutdown_workers()


def outlive(batches: Any, holder: object) -> None:
    """Keep a DataLoader iterator out of any reference cycle that its holder is collected with.

    The collector would close its queues before its `__del__` sends the workers their last message.
    """
    weakref.finalize(holder, id, batches)
