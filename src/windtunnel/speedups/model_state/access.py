"""Reads the contents of each kind of mutable object, and writes them back in place."""

import ctypes
import random
import sys
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from operator import attrgetter
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple, cast

import torch

Contents = dict[Any, Any] | list[Any]


class Access(NamedTuple):
    read: Callable[[Any], Contents]  # gives a shallow copy
    write: Callable[[Any, Any], object]


def as_dict(contents: Contents) -> dict[Any, Any]:
    return contents if isinstance(contents, dict) else dict(enumerate(contents))


def loaded_numpy() -> Any:
    """Return NumPy if this process has imported it, or else None. Without it, a model can hold none of its objects."""
    return sys.modules.get("numpy")


def is_numpy(kind: type, name: str) -> bool:
    """Return whether `kind` derives from the NumPy class with this name, such as "random.Generator"."""
    numpy = loaded_numpy()
    return numpy is not None and issubclass(kind, attrgetter(name)(numpy))


def read_dict(target: dict[Any, Any]) -> dict[Any, Any]:
    """Bypasses `__getitem__`, in which a registry such as Hugging Face's of activations builds new objects."""
    return dict(OrderedDict.items(target) if isinstance(target, OrderedDict) else dict.items(target))


def _write_items(target: dict[Any, Any] | set[Any], contents: Any) -> None:
    target.clear()
    target.update(contents)


def _write_sequence(target: list[Any] | deque[Any] | bytearray, contents: list[Any]) -> None:
    target.clear()
    target.extend(contents)


def _read_closure(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # the variable has no value yet
        return [cell.cell_contents]
    return []


def _write_closure(cell: CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def _read_context_variable(variable: ContextVar[Any]) -> list[Any]:
    with suppress(LookupError):  # it has no value and no default
        return [variable.get()]
    return []


def _write_context_variable(variable: ContextVar[Any], contents: list[Any]) -> None:
    if contents:  # Python can't unset one
        variable.set(contents[0])


def _read_attributes(target: Any) -> dict[str, Any]:
    """Those in `__dict__` and in `__slots__`."""
    found, kind = {}, cast(Any, type(target))
    with suppress(AttributeError):  # without `__getattr__`, in which a lazy object would do its work or fail
        found.update(kind.__getattribute__(target, "__dict__"))
    for name, slot in _slots(target).items():
        with suppress(AttributeError):
            found[name] = slot.__get__(target)
    return found


def _write_attributes(target: Any, contents: dict[str, Any]) -> None:
    """Bypasses `__setattr__`, in which nn.Module would register tensors anew."""
    slots = _slots(target)
    for name in _read_attributes(target).keys() - contents.keys():
        if name in slots:
            slots[name].__delete__(target)
        else:
            del vars(target)[name]
    for name, value in contents.items():
        if name in slots:
            slots[name].__set__(target, value)
        else:
            vars(target)[name] = value


def _slots(target: Any) -> dict[str, MemberDescriptorType]:
    members = (item for kind in type(target).__mro__ if "__slots__" in vars(kind) for item in vars(kind).items())
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def _read_class(target: type) -> dict[str, Any]:
    return {name: value for name, value in vars(target).items() if not name.endswith("__")}


def _write_class(target: type, contents: dict[str, Any]) -> None:
    for name in _read_class(target).keys() - contents.keys():
        delattr(target, name)
    for name, value in contents.items():
        if vars(target).get(name, target) is not value:
            setattr(target, name, value)


def _read_numpy_generator(generator: Any) -> list[Any]:
    return [_as_plain_values(generator.state)]


def _read_legacy_numpy_generator(generator: Any) -> list[Any]:
    return [_as_plain_values(generator.get_state(legacy=False))]


def _as_plain_values(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_plain_values(value) for key, value in state.items()}
    return state.tolist() if is_numpy(type(state), "ndarray") else state


def _write_array(target: Any, contents: list[bytes]) -> None:
    target[...] = loaded_numpy().frombuffer(contents[0], target.dtype).reshape(target.shape)


def _write_typed_array(target: Any, contents: list[bytes]) -> None:
    target[:] = array(target.typecode, contents[0])


def holds_c_numbers(kind: Any) -> bool:
    """Return whether this is a ctypes number or an array of them. A pointer's bytes say nothing of its target."""
    if issubclass(kind, ctypes.Array):
        return holds_c_numbers(kind._type_)
    return issubclass(kind, ctypes._SimpleCData) and kind._type_ not in "zZOP"


def _write_c_numbers(target: Any, contents: list[bytes]) -> None:
    ctypes.memmove(ctypes.addressof(target), contents[0], min(len(contents[0]), ctypes.sizeof(target)))


def _write_torch_generator(generator: torch.Generator, contents: list[bytes]) -> None:
    generator.set_state(torch.frombuffer(bytearray(contents[0]), dtype=torch.uint8))


ATTRIBUTES = Access(_read_attributes, _write_attributes)
CLASS = Access(_read_class, _write_class)
C_NUMBERS = Access(lambda one: [bytes(one)], _write_c_numbers)

# Objects whose contents are further objects.
_CONTAINERS: dict[Any, Access] = {
    dict: Access(read_dict, _write_items),
    set: Access(list, _write_items),
    (list, deque, bytearray): Access(list, _write_sequence),
    CellType: Access(_read_closure, _write_closure),
    ContextVar: Access(_read_context_variable, _write_context_variable),
}

# Objects whose contents are plain values.
_VALUES: dict[Any, Access] = {
    array: Access(lambda one: [one.tobytes()], _write_typed_array),
    random.Random: Access(lambda one: [one.getstate()], lambda one, contents: one.setstate(contents[0])),
    torch.Generator: Access(lambda one: [bytes(one.get_state().tolist())], _write_torch_generator),
}
_NUMPY_VALUES = {
    "ndarray": Access(lambda one: [one.tobytes()], _write_array),
    "random.BitGenerator": Access(_read_numpy_generator, lambda one, contents: setattr(one, "state", contents[0])),
    "random.RandomState": Access(_read_legacy_numpy_generator, lambda one, contents: one.set_state(contents[0])),
}


@cache
def container_access(kind: type) -> Access | None:
    """Return how to read and write this kind of object, if it holds further objects."""
    return next((access for kinds, access in _CONTAINERS.items() if issubclass(kind, kinds)), None)


@cache
def value_access(kind: type) -> Access | None:
    """Return how to read and write this kind of object, if it holds plain values, as arrays and generators do."""
    for name, access in _NUMPY_VALUES.items():
        if is_numpy(kind, name):
            return access
    if holds_c_numbers(kind):
        return C_NUMBERS
    return next((access for kinds, access in _VALUES.items() if issubclass(kind, kinds)), None)
