"""State that another process or thread may change at any time: shared values, events and shared memory."""

import mmap
import threading
from functools import cache
from typing import Any

import torch

from windtunnel.speedups.model_state.access import C_NUMBERS, Access, holds_c_numbers, is_numpy

_SHARED_VALUE = Access(
    lambda one: C_NUMBERS.read(one.get_obj()), lambda one, contents: C_NUMBERS.write(one.get_obj(), contents)
)
_EVENT = Access(lambda one: [one.is_set()], lambda one, contents: one.set() if contents[0] else one.clear())


@cache
def shared_access(kind: type) -> Access | None:
    """Return how to read and write this kind of object, if it is a `multiprocessing.Value` or `Array`, or an event."""
    if kind.__module__ == "multiprocessing.sharedctypes" and hasattr(kind, "get_obj"):
        return _SHARED_VALUE
    return _EVENT if kind is threading.Event else None


def is_shared(found: Any) -> bool:
    kind: type = type(found)
    return shared_access(kind) is not None or is_in_shared_memory(found)


def is_in_shared_memory(found: Any) -> bool:
    """Return whether this tensor, array or ctypes value lies in memory that other processes may have mapped."""
    kind = type(found)
    if kind is torch.Tensor:
        return found.is_cpu and torch._C._has_storage(found) and found.is_shared()
    if is_numpy(kind, "ndarray"):
        return is_in_shared_memory(found.base)
    if kind is memoryview:
        return is_in_shared_memory(found.obj)
    return issubclass(kind, mmap.mmap) or (holds_c_numbers(kind) and not found._b_needsfree_)
