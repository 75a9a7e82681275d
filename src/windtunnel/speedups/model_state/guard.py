"""Tells, quickly enough for every step, whether anything that a forward pass reads in Python has changed.

A script changes much that its model can reach and never reads, such as a trainer's step count. So the guard covers
only the attributes and globals that are named in the code which the pass was seen to run.
"""

import dis
import operator
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain, compress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn

from windtunnel.speedups.model_state.access import ATTRIBUTES, CLASS, Access, read_dict
from windtunnel.speedups.model_state.search import SCALARS, Part, Place, Search, _names_in
from windtunnel.speedups.model_state.state import describe, has_changed

Attribute = tuple[nn.Module, str]
_ALWAYS_READ = frozenset({"_parameters", "_buffers", "_modules", "training"})  # compiled code reads them unseen
_COMPUTED_NAMES = frozenset({"getattr", "vars", "attrgetter"})


@contextmanager
def recording_code(before_c_call: Callable[[Any], None] | None = None) -> Iterator[set[CodeType]]:
    """Collect the code of the model's own and PyTorch's functions that this thread runs in the block.

    A function that is written in C has no code to collect, and is given to `before_c_call`.
    """
    ran: set[CodeType] = set()

    def record(frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and not str(frame.f_globals.get("__name__")).startswith("windtunnel."):
            ran.add(frame.f_code)
        elif event == "c_call" and before_c_call is not None:
            before_c_call(function)

    with profiling(record):
        yield ran


@contextmanager
def profiling(watch: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Show `watch` this thread's calls in the block. A profiler of the script's own goes on afterwards."""
    profiler = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        is_cprofile = profiler is not None and not callable(profiler)  # which installs itself from C
        sys.setprofile(None if is_cprofile else profiler)
        if is_cprofile:
            cast(Any, profiler).enable()


class PassSearch(Search):
    """Finds only what a pass can read, given the code that it ran."""

    def __init__(self, model: nn.Module, ran: set[CodeType]) -> None:
        self._ran = ran
        self._mentioned = _ALWAYS_READ.union(*map(_names_in, ran))
        self._loaded_globals: set[str] = set()
        self._computes_names = any(_computes_names(code) for code in ran)
        super().__init__(model)

    def reads(self, part: Part, key: Any) -> bool:
        by_name = part.access is ATTRIBUTES or part.access is CLASS
        return not by_name or key in self._mentioned or self._computes_names or key.endswith("_hooks")

    def _visit(self, place: Place, found: Any) -> None:
        if isinstance(found, Tensor) and id(found) not in self.places:
            self._add_part((*place, "__dict__"), found, ATTRIBUTES)  # such as the `weight.fast` of meta-learning
        super()._visit(place, found)

    def _add_part(self, place: Place, target: Any, access: Access) -> None:
        part = self.parts[place] = Part(target, access, access.read(target))
        self._add(place, [(key, value) for key, value in _items(part.contents) if self.reads(part, key)])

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


class Guard:
    """Holds all that it watches, so no tensor that a CUDA graph reads is freed meanwhile.

    Tensors on the model's device count by their address, and those on the host by their values too.
    """

    def __init__(self, found: PassSearch, device: torch.device, ignored: Collection[Attribute] = ()) -> None:
        self._views: list[Collection[Any]] = []  # live views, so that one loop in C compares all their items
        self._view_places: list[Place] = []
        self._empty: list[Collection[Any]] = []  # most parts are, as each layer has a dozen dicts for hooks
        self._empty_places: list[Place] = []
        self._other_parts: list[tuple[Place, Part]] = []
        self._selected: list[bool] = []
        self._value_places: list[Place] = []
        skipped = {(id(layer), name) for layer, name in ignored}
        for place, part in found.parts.items():
            if part.access.read in (read_dict, list) and not part.contents:
                self._empty.append(part.target)
                self._empty_places.append(place)
                continue
            views = _live_views(part)
            if not views:
                self._other_parts.append((place, part))
            for view in views:
                self._views.append(view)
                self._view_places.append(place)
                for key, _ in _items(part.contents):
                    self._selected.append(found.reads(part, key) and (id(part.target), key) not in skipped)
                    self._value_places.append((*place, key) if isinstance(part.contents, dict) else place)
        self._lengths = list(map(len, self._views))
        self._values = list(self._current_values())
        unwatched = {id(vars(layer).get(name)) for layer, name in ignored}
        tensors = {place: tensor for place, tensor in found.tensors.items() if id(tensor) not in unwatched}
        self._tensor_places, self._tensors = list(tensors), list(tensors.values())
        self._storages = [tensor.detach() for tensor in self._tensors]
        self._marks = self._current_marks()
        self._on_host = [(place, one, one.clone()) for place, one in tensors.items() if one.device != device]
        self._unreadable = found.unreadable

    def __len__(self) -> int:
        """Return how many values each check compares."""
        return len(self._selected)

    def first_change(self) -> str | None:
        """Name something that is no longer as it was. A number or a string that was set to its value is unchanged."""
        if self._unreadable:
            return f"{describe(self._unreadable[0])} (an iterator)"
        if any(self._empty):
            return describe(next(compress(self._empty_places, self._empty)))
        lengths = list(map(len, self._views))
        if lengths != self._lengths:
            return _first_unequal(self._view_places, lengths, self._lengths)
        if not all(map(operator.is_, self._current_values(), self._values)):
            values = list(self._current_values())
            for place, now, before in zip(compress(self._value_places, self._selected), values, self._values):  # noqa: B905
                if not _is_same(now, before):
                    return describe(place)
            self._values = values
        for place, part in self._other_parts:
            if has_changed(part) and (key := _changed_key(part)) is not None:
                return describe((*place, *key))
        marks = self._current_marks()
        if marks != self._marks:
            return _first_unequal(self._tensor_places, marks, self._marks)
        return next((describe(place) for place, now, before in self._on_host if not torch.equal(now, before)), None)

    def _current_values(self) -> Iterator[Any]:
        return compress(chain.from_iterable(self._views), self._selected)

    def _current_marks(self) -> list[tuple[int, bool]]:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]


def _items(contents: Any) -> list[tuple[Any, Any]]:
    return list(contents.items() if isinstance(contents, dict) else enumerate(contents))


def _live_views(part: Part) -> list[Collection[Any]]:
    """Return views that list the part's contents in their order, or none if it has to be read anew each time."""
    if part.access is ATTRIBUTES:
        attributes = getattr(part.target, "__dict__", None)
        has_slots = any("__slots__" in vars(kind) and kind.__slots__ for kind in type(part.target).__mro__)  # type: ignore[attr-defined]
        return [] if attributes is None or has_slots else [attributes.values()]
    if part.access.read is read_dict:
        kind: Any = OrderedDict if isinstance(part.target, OrderedDict) else dict
        return [kind.keys(part.target), kind.values(part.target)]
    return [part.target] if part.access.read is list else []


def _is_same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if type(now) is tuple:
        return len(now) == len(before) and all(map(_is_same, now, before))
    return type(now) in SCALARS and now == before


def _changed_key(part: Part) -> tuple[Any, ...] | None:
    """Return the steps from the part to what has changed in it, or None if equal values replaced the old ones."""
    now, before = dict(_items(part.access.read(part.target))), dict(_items(part.contents))
    for key in (*now, *before):
        if not (part.holds_objects and _is_same(now.get(key, part), before.get(key, part))):
            return (key,) if isinstance(part.contents, dict) else ()
    return None


def _first_unequal(places: list[Place], now: list[Any], before: list[Any]) -> str:
    return describe(next(compress(places, map(operator.ne, now, before))))


@contextmanager
def substituting(found: Search, substitutes: dict[int, Any]) -> Iterator[None]:
    """In the block, the model finds these objects wherever it held the ones with those ids.

    That includes an RNN's list of weights and its weak references to them. If they disagreed, it would move them.
    """

    def substitute(value: Any) -> Any:
        if type(value) is weakref.ref and id(value()) in substitutes:
            return weakref.ref(substitutes[id(value())])
        return substitutes.get(id(value), value)

    changed = []
    for part in found.parts.values():
        if not part.holds_objects:
            continue
        contents = part.access.read(part.target)
        new = {key: substitute(value) for key, value in _items(contents)}
        if any(new[key] is not value for key, value in _items(contents)):
            changed.append((part, contents))
            part.access.write(part.target, new if isinstance(contents, dict) else list(new.values()))
    try:
        yield
    finally:
        for part, contents in changed:
            part.access.write(part.target, contents)
