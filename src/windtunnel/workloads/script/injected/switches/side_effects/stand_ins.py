"""Puts stand-ins where a model could find an iterator or an open file, whose position a check could not put back."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any, NoReturn

from windtunnel.speedups.model_state.guard import substituting
from windtunnel.speedups.model_state.search import Place, Search
from windtunnel.speedups.model_state.state import describe
from windtunnel.workloads.script.injected.switches.switch import patch

_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)


@contextmanager
def standing_in(found: Search, refuse: Callable[[str], NoReturn]) -> Iterator[None]:
    """In the block, this thread's first use of such an object calls `refuse`. Merely holding one does not."""
    # An iterator that is written in Python has attributes, which a check does put back.
    opaque = {
        id(one): place for place, one in found.objects.items() if _is_handle(type(one)) and place not in found.parts
    }

    def place_within(value: Any) -> Place | None:
        if type(value) in _METHODS:
            return opaque.get(id(value.__self__))
        if type(value) is partial:
            return next(filter(None, map(place_within, (value.func, *value.args))), None)
        return opaque.get(id(value))

    def stand_in(value: Any) -> Any:
        if issubclass(type(value), tuple):
            items = list(map(stand_in, value))
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else getattr(value, "_make", type(value))(items)
        place = place_within(value)
        return value if place is None else _StandIn(value, partial(refuse, f"uses {_name(place)}"))

    with ExitStack() as stack:
        if opaque:
            pairs = ((one, stand_in(one)) for one in found.objects.values())
            substitutes = {id(old): new for old, new in pairs if new is not old}
            stack.enter_context(substituting(found, substitutes))
            for one in found.objects.values():
                if type(one) is FunctionType and id(one.__defaults__) in substitutes:
                    patch(stack, one, "__defaults__", substitutes[id(one.__defaults__)])
        yield


def _is_handle(kind: type) -> bool:
    """A file is an iterator too. A weak proxy only seems to be one."""
    return (issubclass(kind, Iterator) and kind not in weakref.ProxyTypes) or kind.__module__ == "_csv"


def _name(place: Place) -> str:
    where = "an argument" if place[0] == "arguments" else describe(place)
    return f"an iterator or an open file ({where})"


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.__getattr__(name)(*args, **kwargs)


class _StandIn:
    __slots__ = ("_real", "_refuse", "_thread")

    def __init__(self, real: Any, refuse: Callable[[], NoReturn]) -> None:
        self._real, self._refuse, self._thread = real, refuse, threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() == self._thread and name != "__dict__":
            self._refuse()
        return getattr(self._real, name)

    __next__, __iter__, __len__, __call__ = map(_forwarding, ("__next__", "__iter__", "__len__", "__call__"))
    __enter__, __exit__ = map(_forwarding, ("__enter__", "__exit__"))

    def __bool__(self) -> bool:
        return bool(self._real)
