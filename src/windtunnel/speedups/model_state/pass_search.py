"""Finds the mutable objects that one forward pass can read.

A script changes much that its model can reach and never reads, such as a trainer's step count. So this search covers
only the attributes and globals that are named in the code which the pass was seen to run.
"""

import dis
import os
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from windtunnel.speedups.model_state.access import ATTRIBUTES, CLASS, Access, as_dict
from windtunnel.speedups.model_state.search import Part, Place, Search, is_internal, names_in
from windtunnel.speedups.model_state.stdlib_state import holder_of

_ALWAYS_READ = frozenset({"_parameters", "_buffers", "_modules", "training"})  # compiled code reads them unseen
_COMPUTED_NAMES = frozenset({"getattr", "vars", "attrgetter"})


class PassSearch(Search):
    """Finds only what a pass can read, given the code that it ran."""

    def __init__(self, model: nn.Module, ran: set[CodeType], only_named: bool = False) -> None:
        """A pass that calls `getattr` is taken to read every attribute, unless `only_named` is set."""
        self._ran = ran
        self._mentioned = _ALWAYS_READ.union(*map(names_in, ran))
        self._loaded_globals: set[str] = set()
        self._computes_names = not only_named and any(_computes_names(code) for code in ran)
        super().__init__(model)

    def reads(self, part: Part, key: Any) -> bool:
        by_name = part.access is ATTRIBUTES or part.access is CLASS
        return not by_name or key in self._mentioned or self._computes_names or key.endswith("_hooks")

    def _visit(self, place: Place, found: Any) -> None:
        if isinstance(found, Tensor) and id(found) not in self.places:
            self._add_part((*place, "__dict__"), found, ATTRIBUTES)  # such as the `weight.fast` of meta-learning
        elif id(found) not in self.places and (holder := holder_of(found)):
            self._add_part((*place, "contents"), found, holder.access)
            self._add(place, enumerate(holder.further_objects))
        super()._visit(place, found)

    def _is_models_file(self, name: str, file: str | None) -> bool:
        """An installed package counts too, since the script may change its options."""
        return file is not None and not is_internal(name)

    def _add_part(self, place: Place, target: Any, access: Access) -> None:
        part = self.parts[place] = Part(target, access, access.read(target))
        self._add(place, [(key, value) for key, value in as_dict(part.contents).items() if self.reads(part, key)])

    def _visit_function(self, place: Place, function: FunctionType) -> None:
        if function.__code__ in self._ran:
            super()._visit_function(place, function)
            self._loaded_globals |= _globals_loaded_by(function.__code__)

    def _add_globals(self) -> None:
        """`self.loss` does not read the global `loss`, but `config.loss` may read that of a file `config.py`."""
        modules = (one for one in self.objects.values() if isinstance(one, ModuleType))
        if "globals" in self._loaded_globals or any(module.__name__ in self._files for module in modules):
            self._names = set(self._mentioned)
        else:
            self._names = set(self._loaded_globals)
        if type(os.environ).__getitem__.__code__ in self._ran:
            self._add((), [("os.environ", os.environ)])
        super()._add_globals()


@cache
def _globals_loaded_by(code: CodeType) -> frozenset[str]:
    steps = ("LOAD_GLOBAL", "STORE_GLOBAL", "IMPORT_NAME")
    names = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in steps)
    return names.union(*(_globals_loaded_by(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _computes_names(code: CodeType) -> bool:
    """PyTorch's own layers compute only the names of parameters and buffers."""
    is_torch = code.co_filename.startswith(torch.__path__[0])
    is_standard = code.co_filename.startswith(("<frozen", dis.__file__.removesuffix("dis.py")))
    if is_torch or (is_standard and "site-packages" not in code.co_filename):
        return False
    return not _COMPUTED_NAMES.isdisjoint(code.co_names) or "__dict__" in code.co_names
