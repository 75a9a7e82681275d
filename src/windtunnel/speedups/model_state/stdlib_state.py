"""Reads the state inside objects of Python's standard library, such as an `lru_cache` or a shared value.

They are watched for changes and never put back, since a pass only reads them or another process may write to them.
"""

import configparser
import functools
import gc
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from windtunnel.speedups.model_state.access import ATTRIBUTES, Access, Contents
from windtunnel.speedups.model_state.call_tracing import is_within

_WITH_ATTRIBUTES = (
    *(type(os.environ), configparser.RawConfigParser, configparser.SectionProxy),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary),
)
_SHARED_VALUES = "multiprocessing.sharedctypes"
# The objects of these modules are too large to compare before each call, or can't be read without changing them.
_UNWATCHABLE = (
    *("mmap", "queue", "_queue", "asyncio.queues", "xml", "shelve", "dbm"),
    *(f"multiprocessing.{name}" for name in ("synchronize", "queues", "connection", "managers", "shared_memory")),
)


class Holder(NamedTuple):
    access: Access
    further_objects: Sequence[Any] = ()  # that it holds besides what `access` reads


@functools.cache
def shared_access(kind: type) -> Access | None:
    """Return how to read this kind of object, if it is a value or an event that threads or processes share."""
    if kind.__module__ == _SHARED_VALUES and hasattr(kind, "get_obj"):
        return _reading(lambda one: [bytes(one.get_obj())])
    return _reading(lambda one: [one.is_set()]) if kind is threading.Event else None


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


def is_unwatchable(found: Any) -> bool:
    return type(found) is memoryview or any(
        is_within(str(kind.__module__), _UNWATCHABLE) for kind in type(found).__mro__
    )


def _cached_results(function: Any) -> Holder:
    """New entries change no result. Only the garbage collector can list what an `lru_cache` holds."""
    held = [one for one in gc.get_referents(function) if one is not vars(function)]
    cache = [one for one in held if type(one) is dict][-1]  # the earlier ones are results
    keys = list(cache)
    access = _reading(lambda _: [cache[key] for key in keys if key in cache])
    return Holder(access, [one for one in held if one is not cache])


def _reading(read: Callable[[Any], Contents]) -> Access:
    return Access(read, leave_as_it_is)


def leave_as_it_is(target: Any, contents: Contents) -> None:
    """Stands in for `write` where the contents can only be read."""
