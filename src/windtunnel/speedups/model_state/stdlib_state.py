"""Reads the state inside objects of Python's standard library, such as an `lru_cache`, and knows which can't be read.

The readable ones are watched for changes and never put back, since a pass only reads them.
"""

import configparser
import ctypes
import functools
import gc
import os
import weakref
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from windtunnel.speedups.model_state.access import ATTRIBUTES, Access, Contents, holds_c_numbers
from windtunnel.speedups.model_state.call_tracing import is_within

_WITH_ATTRIBUTES = (
    *(type(os.environ), configparser.RawConfigParser, configparser.SectionProxy),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary),
)
_C_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes.Union, ctypes._Pointer)
# The objects of these modules are too large to compare before each call, or can't be read without changing them.
_UNWATCHABLE = (
    *("mmap", "queue", "_queue", "asyncio.queues", "xml", "shelve", "dbm"),
    *(f"multiprocessing.{name}" for name in ("synchronize", "queues", "connection", "managers", "shared_memory")),
)


class Holder(NamedTuple):
    access: Access
    further_objects: Sequence[Any] = ()  # that it holds besides what `access` reads


def holder_of(found: Any) -> Holder | None:
    """Return how to read a cache, options or a reference. A script may change these between two passes."""
    kind = type(found)
    if kind is functools._lru_cache_wrapper:
        return _cached_results(found)
    if issubclass(kind, _WITH_ATTRIBUTES):
        return Holder(_reading(ATTRIBUTES.read))
    if kind is MappingProxyType:
        return Holder(_reading(gc.get_referents))
    if kind is weakref.ref:
        return Holder(_reading(lambda one: [one()]))
    return None


@functools.cache
def is_unwatchable(kind: type) -> bool:
    modules = (str(base.__module__) for base in kind.__mro__)
    return kind is memoryview or is_opaque_c_data(kind) or any(is_within(module, _UNWATCHABLE) for module in modules)


def is_opaque_c_data(kind: type) -> bool:
    """Return whether this is a pointer or a structure of ctypes."""
    return issubclass(kind, _C_DATA) and not holds_c_numbers(kind)


def _cached_results(function: Any) -> Holder:
    """New entries change no result. Only the garbage collector can list what an `lru_cache` holds."""
    held = [one for one in gc.get_referents(function) if one is not vars(function)]
    cache = [one for one in held if type(one) is dict][-1]  # the earlier ones are results
    keys = list(cache)
    access = _reading(lambda _: [cache[key] for key in keys if key in cache])
    return Holder(access, [one for one in held if one is not cache])


def _reading(read: Callable[[Any], Contents]) -> Access:
    return Access(read, lambda target, contents: None)
