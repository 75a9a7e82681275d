"""The arguments of a module's call without their tensors. Calls that are equal in these can share a graph."""

from typing import Any, NamedTuple

from torch import Tensor

_CONSTANTS = type(None), bool, int, float, str


class Arguments(NamedTuple):
    form: Any  # of the inputs and the keywords: each value as its type, and a constant or the forms of its items
    tensors: int

    @staticmethod
    def of(inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple["Arguments | None", list[Tensor]]:
        """Return the call's form and its tensors. There is no form if it has other objects than `_form` knows."""
        tensors: list[Tensor] = []
        try:
            return Arguments(_form((inputs, options), tensors), len(tensors)), tensors
        except TypeError:
            return None, tensors

    def filled(self, values: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the inputs and the keywords, with these values in the tensors' places."""
        return _filled(self.form, values)


def _form(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        for place, earlier in enumerate(tensors):
            if earlier is value:  # the pass may ask `query is key`
                return Tensor, place
        tensors.append(value)
        return Tensor, len(tensors) - 1
    if type(value) in _CONSTANTS:
        return type(value), value
    if type(value) in (list, tuple, dict):
        return type(value), tuple(_form(item, tensors) for item in (value.items() if type(value) is dict else value))
    raise TypeError


def _filled(form: Any, values: list[Any]) -> Any:
    kind, content = form
    if kind is Tensor:
        return values[content]
    return content if kind in _CONSTANTS else kind(_filled(item, values) for item in content)


ONE_TENSOR = Arguments(_form(((Tensor(),), {}), []), 1)
