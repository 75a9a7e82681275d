"""A model's state at one moment, which can be compared with a later one or put back."""

import operator
import random
import re
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from windtunnel.speedups.model_state.access import as_dict, is_numpy, loaded_numpy
from windtunnel.speedups.model_state.search import SCALARS, Part, Place, Search
from windtunnel.speedups.model_state.shared_state import is_shared


class ModelState:
    """A snapshot of a model. It holds all that it found, so no tensor that a CUDA graph reads is freed meanwhile.

    Tensors on the model's device count by their address, since a graph repeats what is done to them in place. With
    `copy_tensors` their values are copied to the host too, so that they can be put back. `arguments` are further
    objects that `restore` puts back, as the model may change what it is called with.
    """

    def __init__(self, model: nn.Module, copy_tensors: bool = False, arguments: Iterable[Any] = ()) -> None:
        self.model, self.found = model, Search(model, arguments)
        self._device = next(model.parameters(), torch.empty(0)).device
        self._storage = {place: (t.detach(), t.requires_grad) for place, t in self.found.tensors.items()}
        self._values: dict[Place, Tensor] = {}
        self.shared_tensors = set(self.found.shared_tensors())
        self.copy_values(place for place, t in self.found.tensors.items() if copy_tensors or t.device != self._device)

    def copy_values(self, places: Iterable[Place]) -> None:
        self._values |= {place: self._storage[place][0].to("cpu", copy=True) for place in places}

    def changed_values(self) -> dict[Place, Tensor]:
        """Of the tensors whose values were copied, those that now have others."""
        now = {place: self.found.tensors[place].detach().to("cpu", copy=True) for place in self._values}
        return {place: values for place, values in now.items() if not torch.equal(values, self._values[place])}

    def first_change(self) -> str | None:
        """Name something that is no longer as it was. An object that was replaced by an equal one has not changed."""
        now = ModelState(self.model)
        for place, what in now.found.unreadable.items():
            return f"{describe(place)} ({what})"
        for place, part in now.found.parts.items():
            if (old := self.found.parts.get(place)) is None:
                continue  # whatever holds it has changed too, unless it belongs to a file that was imported since
            if not (part.contents or old.contents):
                continue
            before, after = self._comparable(old), now._comparable(part)
            if before != after:
                key = next(key for key in (*after, *before) if before.get(key, self) != after.get(key, self))
                return describe((*place, key) if isinstance(part.contents, dict) else place)
        for place, (tensor, trains) in now._storage.items():
            if place in self._storage and not self._is_same_tensor(place, tensor, trains):
                return describe(place)
        return None

    def restore(self) -> None:
        """Put the state back in place, so that every reference to a container or a tensor stays valid.

        What other processes or threads may write to is left as it is.
        """
        for part in self.found.parts.values():
            if has_changed(part) and not is_shared(part.target):
                part.access.write(part.target, part.contents)
        for place, (storage, trains) in self._storage.items():
            tensor = self.found.tensors[place]
            if not tensor.is_set_to(storage):
                tensor.data = storage
            if tensor.requires_grad != trains:
                tensor.requires_grad_(trains)
            if place in self._values and place not in self.shared_tensors:
                overwrite(tensor, self._values[place])

    def with_values_of(self, earlier: "ModelState") -> "ModelState":
        """From now on `restore` gives the tensors the values that those in the same places had in `earlier`."""
        for place, values in earlier._values.items():
            if place in self._storage and self._storage[place][0].shape == values.shape:
                self._values[place] = values
        return self

    def forget_values(self) -> None:
        """Free the copies. The objects that were found stay alive."""
        self._values.clear()

    def _is_same_tensor(self, place: Place, tensor: Tensor, trains: bool) -> bool:
        old, trained = self._storage[place]
        if (old.device, old.dtype, old.shape, trained) != (tensor.device, tensor.dtype, tensor.shape, trains):
            return False
        if tensor.device == self._device:
            return tensor.data_ptr() == old.data_ptr()
        return torch.equal(tensor.cpu().nan_to_num(), self._values[place].nan_to_num())

    def _comparable(self, part: Part) -> dict[Any, Any]:
        items = as_dict(part.contents)
        return {key: self._identity(value) if part.holds_objects else value for key, value in items.items()}

    def _identity(self, value: Any) -> object:
        if type(value) in SCALARS or is_numpy(type(value), "generic"):
            return repr(value)  # which also tells 1 from True, and finds NaN equal to itself
        if isinstance(value, tuple):
            return tuple(map(self._identity, value))
        place = self.found.places.get(id(value))
        return place if place in self.found.parts or place in self.found.tensors else _Same(value)


class _Same:
    """Compares objects that the search can't look into, without calling `==` on arrays."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Same) or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or (self.value == other.value) is True


def has_changed(part: Part) -> bool:
    """Return whether the object now holds other objects or values than when it was found."""
    if type(part.target) is OrderedDict and not part.contents:
        return bool(part.target)
    now = part.access.read(part.target)
    if not part.holds_objects or not (now and part.contents):
        return now != part.contents
    before, after = as_dict(part.contents), as_dict(now)
    return list(before) != list(after) or any(map(operator.is_not, before.values(), after.values()))


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copy the values in. A constant is left alone, as it may be an expanded view that can't be written to."""
    if isinstance(tensor, nn.Parameter) or not torch.equal(tensor.cpu(), values):
        tensor.detach().copy_(values)


def describe(place: tuple[Any, ...]) -> str:
    hidden = ("_modules", "_buffers", "_parameters", "<globals>")
    return re.sub(r"^windtunnel_user_\w+\.", "", ".".join(str(step) for step in place if step not in hidden))


def random_state() -> dict[str, Any]:
    """Return the states of the default generators of Python, NumPy and torch on the host, as plain values."""
    numpy_state = None
    if (numpy := loaded_numpy()) is not None:
        kind, keys, *rest = numpy.random.get_state()
        numpy_state = kind, numpy.asarray(keys).tolist(), *rest
    return {"python": random.getstate(), "numpy": numpy_state, "torch": torch.get_rng_state().tolist()}


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    if state["numpy"] is not None:
        loaded_numpy().random.set_state(state["numpy"])
    torch.set_rng_state(torch.as_tensor(state["torch"], dtype=torch.uint8))
