"""Finds the C, C++ and Cython extensions that a forward pass calls. A CUDA graph would freeze any state inside one."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

from windtunnel.speedups.model_state.call_tracing import is_within
from windtunnel.speedups.model_state.search import is_standard

# What these launch depends only on their arguments and on PyTorch's settings. Triton builds the last two modules.
_STATELESS = ("torch", "numpy", "torchvision", "triton", "__triton_launcher", "cuda_utils")
_OPERATORS = "torch._ops."  # an operator's module is this and its namespace
_PYTORCHS_NAMESPACES = ("aten", "prims", "profiler", "c10d", "_c10d_functional")


def extensions_among(called_modules: Iterable[str], reachable: Iterable[Any]) -> list[str]:
    """`called_modules` are those of the C functions and operators that the pass called, and `reachable` its objects."""
    names = {module.removeprefix(_OPERATORS) for module in called_modules if not is_standard(module)}
    names.update(_unseen_by_profilers(reachable))
    return sorted(name for name in names if not is_within(name, (*_STATELESS, *_PYTORCHS_NAMESPACES)))


def _unseen_by_profilers(objects: Iterable[Any]) -> Iterator[str]:
    for one in objects:
        kind = type(one)
        if issubclass(kind, (ctypes.CDLL, ctypes._CFuncPtr)) or kind.__module__ in ("_cffi_backend", "cffi.api"):  # type: ignore[attr-defined]
            yield "a C library"
        elif kind.__name__ == "cython_function_or_method":
            yield str(one.__module__)
