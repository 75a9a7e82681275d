"""Saves what training has changed in a model's state, in a form that `torch.load(weights_only=True)` reads.

A resumed trial builds and warms up the model again, which gives it the same objects in the same places. So only the
changes since the warm-up are saved, and an object that existed then is saved as its place.
"""

from collections import Counter, OrderedDict, deque
from typing import Any

import torch
from torch import Tensor, nn

from windtunnel.speedups.model_state.access import Contents, is_numpy, loaded_numpy
from windtunnel.speedups.model_state.search import Part, Place
from windtunnel.speedups.model_state.state import ModelState, describe, has_changed, overwrite

_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)
_SEQUENCES = {kind.__name__: kind for kind in (tuple, list, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


class CannotSave(Exception):
    """A checkpoint would lack a part of the model's state, so a trial that resumed from it would train differently."""


def save_changes(start: ModelState) -> dict[str, Any]:
    found = start.found
    parts = _encode_parts(
        start, {place: _new_contents(part) for place, part in found.parts.items() if has_changed(part)}
    )
    # Parameters and buffers are saved by name, with the rest of the checkpoint.
    buffers = set(map(id, start.model.buffers()))
    tensors = {
        place: tensor.detach().to("cpu", copy=True)
        for place, tensor in found.tensors.items()
        if not isinstance(tensor, nn.Parameter) and id(tensor) not in buffers
    }
    trains = {place: tensor.requires_grad for place, tensor in found.tensors.items() if tensor.is_leaf}
    return {"parts": parts, "tensors": tensors, "requires_grad": trains}


def copy_outside_state_dict(model: nn.Module) -> ModelState:
    """The state of a new model, for `save_outside_state_dict`."""
    state, stored = ModelState(model), {id(value) for value in model.state_dict(keep_vars=True).values()}
    weights = {weight.data_ptr() for weight in model.parameters()}  # an attribute may share their memory
    tensors = state.found.tensors.items()
    state.copy_values(place for place, one in tensors if id(one) not in stored and one.data_ptr() not in weights)
    return state


def save_outside_state_dict(new: ModelState) -> dict[str, Any] | None:
    """What a new model lacks of this trained one after `load_state_dict`. For most models that is nothing."""
    stored = set(map(id, new.model.state_dict(keep_vars=True).values()))
    changed = {}
    for place, part in new.found.parts.items():
        if not has_changed(part):
            continue
        contents = _new_contents(part)
        if isinstance(contents, dict):
            contents |= {key: ... for key, value in contents.items() if id(value) in stored or _is_derived(part, key)}
            if contents.keys() == set(part.contents) and all(value is ... for value in contents.values()):
                continue
        changed[place] = contents
    parts, tensors = _encode_parts(new, changed), new.changed_values()
    return {"parts": parts, "tensors": tensors, "requires_grad": {}} if parts or tensors else None


def _is_derived(part: Part, key: Any) -> bool:
    """Whether it is a weight that pruning, weight_norm or spectral_norm computes anew for each pass."""
    parameters = getattr(part.target, "_parameters", ())
    return f"{key}_orig" in parameters or f"{key}_g" in parameters


def _encode_parts(start: ModelState, changed: dict[Place, Contents]) -> dict[Place, Any]:
    for place, what in start.found.unreadable.items():
        raise CannotSave(f"{describe(place)} is {what}")
    encoder, parts = _Encoder(start), {}
    for place, contents in changed.items():
        try:
            parts[place] = encoder.encode(contents)
        except CannotSave as error:
            raise CannotSave(f"{describe(place)} holds {error}") from None
    return parts


def load_changes(start: ModelState, saved: dict[str, Any], on_cpu: bool = False) -> None:
    found, decoder = start.found, _Decoder(start, on_cpu)
    for place, encoded in saved["parts"].items():
        part = found.parts[place]
        contents = decoder.decode(encoded)
        if isinstance(contents, dict):
            before = part.access.read(part.target)
            kept = {key: value for key, value in contents.items() if value is not ... or key in before}
            contents = {key: before[key] if value is ... else value for key, value in kept.items()}
        part.access.write(part.target, contents)
    for place, values in saved["tensors"].items():
        tensor = found.tensors[place]
        if tensor.shape == values.shape:
            overwrite(tensor, values)
        else:
            tensor.data = values.to(tensor.device)
    for place, trains in saved["requires_grad"].items():
        found.tensors[place].requires_grad_(trains)


def _new_contents(part: Part) -> Contents:
    """An ellipsis stands for each value that is as it was, which may be a secret from model.args."""
    now, before = part.access.read(part.target), part.contents
    if not (isinstance(now, dict) and isinstance(before, dict)):
        return now
    return {key: ... if key in before and before[key] is value else value for key, value in now.items()}


class _Encoder:
    """Gives (kind, number, contents). The number lets two references to one new object stay one object."""

    def __init__(self, start: ModelState) -> None:
        self._found = start.found
        self._numbers: dict[int, int] = {}
        self._alive: list[Any] = []  # or a later object could have the id of an earlier one

    def encode(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if (place := self._found.places.get(id(value))) and not isinstance(value, tuple):
            return "place", None, place
        if id(value) in self._numbers:
            return "again", self._numbers[id(value)], None
        try:
            kind, contents = self._describe(value)
        except RecursionError:
            raise CannotSave("a container that contains itself") from None
        self._numbers[id(value)] = len(self._alive)
        self._alive.append(value)
        return kind, self._numbers[id(value)], contents

    def _describe(self, value: Any) -> tuple[str, Any]:
        kind = type(value)
        if kind is Tensor:
            return "tensor", (value.detach().to("cpu", copy=True), value.device)
        if value is ...:
            return "unchanged", None
        if kind is bytes:
            return "bytes", value.hex()
        is_scalar = is_numpy(kind, "generic")
        if (is_scalar or is_numpy(kind, "ndarray")) and value.dtype.kind in "biufc":
            return "array", (value.tobytes().hex(), value.dtype.str, value.shape, is_scalar)
        if kind is deque:
            return "deque", ([*map(self.encode, value)], value.maxlen)
        if kind in _SEQUENCES.values():
            return kind.__name__, [*map(self.encode, value)]
        if kind in _MAPPINGS.values():
            return kind.__name__, [(self.encode(key), self.encode(item)) for key, item in value.items()]
        if place := self._found.places.get(id(value)):  # a named tuple
            return "place", place
        raise CannotSave(f"a {kind.__name__} that was made during training")


class _Decoder:
    def __init__(self, start: ModelState, on_cpu: bool) -> None:
        self._found, self._on_cpu = start.found, on_cpu
        self._made: dict[int, Any] = {}

    def decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, tuple):
            return torch.device("cpu") if self._on_cpu and isinstance(encoded, torch.device) else encoded
        kind, number, contents = encoded
        if kind != "again":
            self._made[number] = self._make(kind, contents)
        return self._made[number]

    def _make(self, kind: str, contents: Any) -> Any:
        if kind == "place":
            return self._found.objects[contents]
        if kind == "tensor":
            values, device = contents
            return values.to(self.decode(device), copy=True)
        if kind == "unchanged":
            return ...
        if kind == "bytes":
            return bytes.fromhex(contents)
        if kind == "array":
            digits, dtype, shape, is_scalar = contents
            array = loaded_numpy().frombuffer(bytearray.fromhex(digits), dtype).reshape(shape)
            return array[()] if is_scalar else array
        if kind == "deque":
            items, most = contents
            return deque(map(self.decode, items), most)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind]([*map(self.decode, contents)])
        return _MAPPINGS[kind]({self.decode(key): self.decode(item) for key, item in contents})
