"""Puts stand-ins where a model could find what a check can't put back: an iterator, an open file or shared memory."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from windtunnel.speedups.model_state.guard import substituting
from windtunnel.speedups.model_state.search import Place, Search
from windtunnel.speedups.model_state.shared_state import is_in_shared_memory
from windtunnel.speedups.model_state.state import describe
from windtunnel.workloads.script.injected.switches.nested import tensors_in
from windtunnel.workloads.script.injected.switches.switch import patch

_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)
_PROTOCOLS = ("next", "iter", "len", "call", "enter", "exit", "setattr", "getitem", "setitem")
_NUMERIC = ("neg", "abs", "invert", "lt", "le", "gt", "ge", "int", "float")
_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")


@contextmanager
def standing_in(found: Search, refuse: Callable[[str], NoReturn]) -> Iterator[None]:
    """In the block, this thread's first use of such an object calls `refuse`. Merely holding one does not."""
    # An iterator that is written in Python has attributes, which a check does put back.
    handles = (place for place, one in found.objects.items() if _is_handle(type(one)) and place not in found.parts)
    memory = (place for place in found.shared_parts() if is_in_shared_memory(found.objects[place]))
    opaque = {
        id(found.objects[place]): f"{what} ({'an argument' if place[0] == 'arguments' else describe(place)})"
        for what, places in (("an iterator or an open file", handles), ("shared memory", memory))
        for place in places
    }

    def name_within(value: Any) -> str | None:
        if type(value) in _METHODS:
            return opaque.get(id(value.__self__))
        if type(value) is partial:
            return next(filter(None, map(name_within, (value.func, *value.args))), None)
        return opaque.get(id(value))

    def stand_in(value: Any) -> Any:
        if issubclass(type(value), tuple):
            items = list(map(stand_in, value))
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else getattr(value, "_make", type(value))(items)
        name = name_within(value)
        return value if name is None else _StandIn(value, partial(refuse, f"uses {name}"))

    with ExitStack() as stack:
        if tensors := {id(found.tensors[place]): place for place in found.shared_tensors()}:
            stack.enter_context(_RefusingTensors(tensors, refuse))
        if opaque:
            pairs = ((one, stand_in(one)) for one in found.objects.values())
            substitutes = {id(old): new for old, new in pairs if new is not old}
            stack.enter_context(substituting(found, substitutes))
            for one in found.objects.values():
                if type(one) is FunctionType and id(one.__defaults__) in substitutes:
                    patch(stack, one, "__defaults__", substitutes[id(one.__defaults__)])
        yield


class _RefusingTensors(TorchFunctionMode):
    """A tensor in shared memory needs no stand-in, as this sees each use of it."""

    def __init__(self, places: dict[int, Place], refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self._places, self._refuse = places, refuse

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") == "__get__" and not isinstance(value := function(*args), Tensor):
            return value  # such as its shape
        for tensor in tensors_in([*args, *(kwargs or {}).values()]):
            if place := self._places.get(id(tensor)):
                self._refuse(f"uses shared memory ({describe(place)})")
        return function(*args, **(kwargs or {}))


def _is_handle(kind: type) -> bool:
    """A file is an iterator too. A weak proxy only seems to be one."""
    return (issubclass(kind, Iterator) and kind not in weakref.ProxyTypes) or kind.__module__ == "_csv"


class _StandIn:
    __slots__ = ("_real", "_refuse", "_thread")

    def __init__(self, real: Any, refuse: Callable[[], NoReturn]) -> None:
        for name, value in zip(self.__slots__, (real, refuse, threading.get_ident()), strict=True):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() == self._thread and name != "__dict__":
            self._refuse()
        return getattr(self._real, name)

    def __bool__(self) -> bool:
        return bool(self._real)


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.__getattr__(name)(*args, **kwargs)


# Python looks for special methods in the class, without asking `__getattr__`.
for _name in (*_PROTOCOLS, *_NUMERIC, *(side + operator for operator in _BINARY for side in ("", "r", "i"))):
    setattr(_StandIn, f"__{_name}__", _forwarding(f"__{_name}__"))
