"""Finds state that a forward or backward pass uses and Python can't read, as in a C++ extension or a queue.

A CUDA graph or a torch.fx trace would freeze that state.
"""

from __future__ import annotations

import builtins
import ctypes
import sys
import types
from collections.abc import Iterable, Iterator, MappingView
from functools import cache
from typing import Any

import torch
from torch.autograd.graph import Node

from windtunnel.speedups.model_state.call_tracing import is_within
from windtunnel.speedups.model_state.search import Search, is_standard
from windtunnel.speedups.model_state.stdlib_state import is_unwatchable

OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)  # of `torch.ops`, where extensions add their own
_NOT_EXTENSIONS = sys.stdlib_module_names | {"torch", "numpy"}
# What these launch depends only on their arguments and on PyTorch's settings. Triton builds the last two modules.
_STATELESS = ("torch", "numpy", "torchvision", "pydantic_core", "triton", "__triton_launcher", "cuda_utils")
_BINDINGS = "pybind11_builtins"  # has the base classes of all that pybind11 exposes, PyTorch's classes included
_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_PYTHONS_CLASSES = {one.__name__ for module in (builtins, types) for one in vars(module).values() if type(one) is type}
_FUNCTION_PARTS = ("PyCapsule", "instancemethod", "builtin_method")  # Python's own too, but it exports none of them
_OPERATOR_MODULES = "torch._ops."  # an operator's module is this and its namespace
_PYTORCHS_NAMESPACES = ("aten", "prims", "profiler", "c10d", "_c10d_functional")


def may_belong_to_extension(function: Any) -> bool:
    """Return whether this C function or operator is worth the closer look that `opaque_state` gives its module."""
    module = function.__module__
    return isinstance(function, OPERATORS) or bool(module and module.partition(".")[0] not in _NOT_EXTENSIONS)


def opaque_state(called_modules: Iterable[str], found: Search) -> str | None:
    """Say what a pass uses that can't be watched, given the modules of the C functions and operators that it called."""
    objects = found.objects.values()
    hidden = [f"a compiled extension ({one})" for one in _extensions_among(called_modules, objects)]
    hidden += [f"an object of type {kind.__name__}" for kind in map(type, objects) if is_unwatchable(kind)]
    return f"it uses {hidden[0]}, whose state could change unseen" if hidden else None


def _extensions_among(called_modules: Iterable[str], reachable: Iterable[Any]) -> list[str]:
    modules = {*called_modules, *_compiled_objects(reachable)}
    names = {module.removeprefix(_OPERATOR_MODULES) for module in modules if not is_standard(module)}
    return sorted(name for name in names if not is_within(name, (*_STATELESS, *_PYTORCHS_NAMESPACES, _BINDINGS)))


def _compiled_objects(objects: Iterable[Any]) -> Iterator[str]:
    """Name the extensions that these objects belong to. A profiler does not see every use of such an object."""
    for one in objects:
        kind = type(one)
        if issubclass(kind, (ctypes.CDLL, ctypes._CFuncPtr)) or kind.__module__ in ("_cffi_backend", "cffi.api"):  # type: ignore[attr-defined]
            yield "a C library"
        elif kind.__name__ == "cython_function_or_method":
            yield str(one.__module__)
        else:
            yield from (_module_of(base) for base in kind.__mro__ if _is_compiled(base))


@cache
def _module_of(kind: type) -> str:
    """A C class that names no module, as Pillow's images and autograd's nodes do, claims to be one of the builtins."""
    is_known = kind.__name__ in (*_PYTHONS_CLASSES, *_FUNCTION_PARTS) or issubclass(kind, (Iterator, MappingView, Node))
    return kind.__name__ if kind.__module__ == "builtins" and not is_known else str(kind.__module__)


@cache
def _is_compiled(kind: type) -> bool:
    """Whether the class is written in C, so that an object's contents are hidden from a search of its attributes."""
    methods = (one for one in vars(kind).values() if type(one) in _C_METHODS)
    return type(kind).__name__ == "pybind11_type" or any(method.__objclass__ is kind for method in methods)
