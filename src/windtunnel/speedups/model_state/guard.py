"""Tells, quickly enough for every step, whether anything that a forward pass reads in Python has changed."""

import operator
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, compress
from types import CellType
from typing import Any

import torch
from torch import nn

from windtunnel.speedups.model_state.access import ATTRIBUTES, CLASS, as_dict, read_dict
from windtunnel.speedups.model_state.pass_search import PassSearch
from windtunnel.speedups.model_state.search import SCALARS, Part, Place, Search
from windtunnel.speedups.model_state.state import describe, has_changed

Attribute = tuple[nn.Module, str]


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
        definitions: list[tuple[Place, Part]] = []
        self._selected: list[bool] = []
        self._value_places: list[Place] = []
        skipped = {(id(layer), name) for layer, name in ignored}
        for place, part in found.parts.items():
            if part.access.read in (read_dict, list) and not part.contents:
                self._empty.append(part.target)
                self._empty_places.append(place)
                continue
            views = _live_views(part)
            if part.access is CLASS or (type(part.target) is CellType and part.contents):
                definitions.append((place, part))
            elif not views:
                self._other_parts.append((place, part))
            for view in views:
                self._views.append(view)
                self._view_places.append(place)
                for key in as_dict(part.contents):
                    self._selected.append(found.reads(part, key) and (id(part.target), key) not in skipped)
                    self._value_places.append((*place, key) if isinstance(part.contents, dict) else place)
        self._definitions = _Definitions(definitions)
        self._lengths = list(map(len, self._views))
        self._values = list(self._current_values())
        unwatched = {id(vars(layer).get(name)) for layer, name in ignored}
        tensors = {place: tensor for place, tensor in found.tensors.items() if id(tensor) not in unwatched}
        self._tensor_places, self._tensors = list(tensors), list(tensors.values())
        self._storages = [tensor.detach() for tensor in self._tensors]
        self._marks = self._current_marks()
        self._on_host = [(place, one, one.clone()) for place, one in tensors.items() if one.device != device]
        self._iterators = [place for place in found.unreadable if isinstance(found.objects[place], Iterator)]

    def __len__(self) -> int:
        """Return how many values each check compares."""
        return len(self._selected)

    def first_change(self) -> str | None:
        """Name something that is no longer as it was. A number or a string that was set to its value is unchanged."""
        if self._iterators:
            return f"{describe(self._iterators[0])} (an iterator)"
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
        for place, part in chain(self._other_parts, self._definitions.possibly_changed()):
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


class _Definitions:
    """A package has hundreds of classes and closures, which seldom change. One loop in C tells that none has."""

    def __init__(self, parts: list[tuple[Place, Part]]) -> None:
        self._parts = parts
        self._cells = [part.target for _, part in parts if part.access is not CLASS]
        self._classes = [vars(part.target).values() for _, part in parts if part.access is CLASS]
        self._values = self._current_values()

    def possibly_changed(self) -> list[tuple[Place, Part]]:
        now = self._current_values()
        return [] if len(now) == len(self._values) and all(map(operator.is_, now, self._values)) else self._parts

    def _current_values(self) -> list[Any]:
        try:
            return [*map(operator.attrgetter("cell_contents"), self._cells), *chain.from_iterable(self._classes)]
        except ValueError:  # a closure's variable was deleted
            return []


def _live_views(part: Part) -> list[Collection[Any]]:
    """Return views that list the part's contents in their order, or none if it has to be read anew each time."""
    if part.access is ATTRIBUTES:
        has_slots = any("__slots__" in vars(kind) and kind.__slots__ for kind in type(part.target).__mro__)  # type: ignore[attr-defined]
        attributes = None if has_slots else getattr(part.target, "__dict__", None)
        return [] if attributes is None else [attributes.values()]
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
    now, before = as_dict(part.access.read(part.target)), as_dict(part.contents)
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
        new = {key: substitute(value) for key, value in as_dict(contents).items()}
        if any(new[key] is not value for key, value in as_dict(contents).items()):
            changed.append((part, contents))
            part.access.write(part.target, new if isinstance(contents, dict) else list(new.values()))
    try:
        yield
    finally:
        for part, contents in changed:
            part.access.write(part.target, contents)
