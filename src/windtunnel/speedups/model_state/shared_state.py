"""State that another process or thread may change at any time: shared values, events and shared memory.

A snapshot never puts it back, since that could undo the other's write.
"""

import mmap
import threading
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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
    """Return whether this array or ctypes value lies in memory that other processes may have mapped."""
    kind = type(found)
    if is_numpy(kind, "ndarray"):
        return getattr(found, "mode", None) != "c" and is_in_shared_memory(found.base)  # "c" is copy-on-write
    if kind is memoryview:
        return is_in_shared_memory(found.obj)
    if kind is Tensor:  # whose `numpy()` the array is
        return found.is_shared()
    return issubclass(kind, mmap.mmap) or (holds_c_numbers(kind) and not found._b_needsfree_)


def shared_among(tensors: list[Tensor]) -> set[int]:
    """Return the ids of those in shared memory. `is_shared()` misses a tensor that wraps a `multiprocessing.Array`."""
    on_host = (one for one in tensors if type(one) is Tensor and one.is_cpu and torch._C._has_storage(one))
    # Pinned memory is mapped as shared too, but only with the GPU.
    borrowed = [one for one in on_host if one.is_shared() or not (one.untyped_storage().resizable() or one.is_pinned())]
    if not borrowed:
        return set()
    mappings = (line.split()[:2] for line in Path("/proc/self/maps").read_bytes().splitlines())
    shared = [range(*(int(end, 16) for end in ends.split(b"-"))) for ends, rights in mappings if rights == b"rw-s"]
    addresses = ((one, one.data_ptr()) for one in borrowed)
    return {id(one) for one, address in addresses if any(address in mapping for mapping in shared)}
