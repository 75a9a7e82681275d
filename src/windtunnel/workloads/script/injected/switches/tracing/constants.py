"""Finds the copies from the host, and the reads of the GPU, that give the same result in every pass.

A transformer often builds its mask on the host, and `nn.Transformer` then asks the GPU whether that mask is causal.
Neither can be captured, but neither depends on the batch or on a weight, so a capture can use recorded results.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from windtunnel.speedups.model_state.opaque_state import OPERATORS, may_belong_to_extension
from windtunnel.workloads.script.injected.switches.nested import tensors_in

_SOURCE_POSITIONS = {"to": 0, "cuda": 0, "type_as": 0, "tensor": 0, "as_tensor": 0, "new_tensor": 1}
_READS = ("__bool__", "__int__", "__float__", "__index__", "item")
# These give a tensor's address to other code, such as a Triton kernel, which may write there.
_EXPORTS = ("data_ptr", "untyped_storage", "__dlpack__")
_TRANSFERS = (*_SOURCE_POSITIONS, *_READS)


def generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class _Constant(NamedTuple):
    content: Tensor  # a copy of the storage's bytes
    versions: list[tuple[Tensor, int]]  # of each tensor on that storage


class _ConstantMemory:
    """The storages whose values are the same in every pass.

    A write may leave the values as they were for this one batch, so the versions are watched: those of all aliases,
    because some, such as `.data`, count their own. An extension's write raises no version, so the values are too.
    """

    def __init__(self) -> None:
        self._constants: dict[torch.UntypedStorage | None, _Constant] = {}

    def holds(self, tensor: Tensor) -> bool:
        known = self._constants.get(_storage(tensor))
        if known is None or any(alias._version != version for alias, version in known.versions):
            return False
        return torch.equal(known.content, _bytes_of(tensor))

    def watch(self, tensor: Tensor, is_constant: bool) -> None:
        storage = _storage(tensor)
        known = self._constants.get(storage)
        if storage is None or tensor.is_inference():  # an inference tensor has no version
            self.forget(tensor)
        elif is_constant:
            aliases = [tensor, *(alias for alias, _ in known.versions if alias is not tensor)] if known else [tensor]
            self._constants[storage] = _Constant(_bytes_of(tensor).clone(), [(one, one._version) for one in aliases])
        elif known:
            known.versions.append((tensor, tensor._version))

    def forget(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._constants.pop(_storage(tensor), None)

    def clear(self) -> None:
        self._constants.clear()


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    return tensor.untyped_storage() if type(tensor) is Tensor and torch._C._has_storage(tensor) else None


def _with_version(result: Any, given: list[Tensor]) -> Any:
    """Replace a new inference tensor by an ordinary copy, whose changes can be seen."""
    if type(result) is not Tensor or not result.is_inference() or _storage(result) in map(_storage, given):
        return result
    with torch.inference_mode(False):
        return result.clone()


class FindingConstants(TorchFunctionMode):
    """Watches one pass. Values on the host are constant, provided that the caller guards the model's Python state."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.results: list[Any] = []  # of each call that could be a transfer; None where it is not a constant one
        self.used: set[int] = set()  # the id() of each tensor that was an argument
        self.still_alive: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # of those that need no gradient
        self.other_transfer: str | None = None
        self.reads_gradients = False
        self.compiled_modules: set[str] = set()  # of the C functions and the operators that were called
        self._device, self._generator = device, generator_of(device)
        self._constants = _ConstantMemory()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(function, "__name__", ""), tensors_in([*args, *(kwargs or {}).values()])
        self.used.update(map(id, given))
        self.still_alive.update({id(one): one for one in given if not one.requires_grad})
        self.reads_gradients |= name == "__get__" and getattr(function.__self__, "__name__", "") == "grad"
        if name in _EXPORTS or isinstance(function, OPERATORS):
            self._constants.forget(*given)
        is_constant = all(map(self._is_constant, given))
        drawn = self._generator.get_state() if is_constant else None
        result = function(*args, **(kwargs or {}))
        is_constant = drawn is not None and torch.equal(drawn, self._generator.get_state())
        is_constant &= (kwargs or {}).get("generator") is None
        made = tensors_in(result) if isinstance(result, (Tensor, tuple, list)) else []
        recorded = None
        if name in _READS and is_constant:
            recorded = result
        elif name in _SOURCE_POSITIONS and self._is_upload(args[_SOURCE_POSITIONS[name] :], result):
            recorded, is_constant = result.clone(), True
        elif name in ("to", "cpu", "cuda", "type_as", "copy_") and made and self._crosses(name, args, made[0]):
            self.other_transfer = name
        if name in _TRANSFERS:
            self.results.append(recorded)
        if is_constant:
            result = _with_version(result, given)
        for one in [result] if isinstance(result, Tensor) else made:
            if one.device == self._device:
                self._constants.watch(one, is_constant)
        return result

    def before_c_call(self, function: Any) -> None:
        """An extension may write to any tensor, since neither its arguments nor its writes can be seen."""
        if may_belong_to_extension(function):
            self.compiled_modules.add(function.__module__)
            if not isinstance(function, OPERATORS):  # whose arguments `__torch_function__` sees
                self._constants.clear()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._constants.clear()  # frees their memory

    def _is_constant(self, tensor: Tensor) -> bool:
        return not tensor.requires_grad and (tensor.device != self._device or self._constants.holds(tensor))

    def _is_upload(self, args: tuple[Any, ...], result: Any) -> bool:
        if not (args and isinstance(result, Tensor)) or result.device != self._device or result.requires_grad:
            return False
        return all(one.device != self._device for one in tensors_in(args[0]))

    def _crosses(self, name: str, args: tuple[Any, ...], result: Tensor) -> bool:
        source = args[1] if name == "copy_" and len(args) > 1 else args[0]
        return isinstance(source, Tensor) and source.device != result.device


class UsingConstants(TorchFunctionMode):
    """Gives one pass the results that `FindingConstants` recorded, in their order."""

    def __init__(self, results: list[Any]) -> None:
        super().__init__()
        self._results, self._position = results, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _TRANSFERS:
            recorded = self._results[self._position]
            self._position += 1
            if recorded is not None:
                return recorded.clone() if isinstance(recorded, Tensor) else recorded
        return function(*args, **(kwargs or {}))
