"""train.amp=bf16 for a script: autocast around each call of a model, which hands float32 back.

Autocast is never open while the script computes its loss or steps its optimiser, and it caches no weights.
"""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.model_state.search import Search
from windtunnel.speedups.model_state.state import describe
from windtunnel.speedups.precision import autocast
from windtunnel.workloads.script.injected.switches.checking import WatchingOperators, undisturbed
from windtunnel.workloads.script.injected.switches.nested import map_tensors, tensors_in
from windtunnel.workloads.script.injected.switches.switch import Call, CallSwitch, Forward
from windtunnel.workloads.script.injected.switches.tracing.inner_gradients import with_links

_HALVES = (torch.bfloat16, torch.float16)


class Bf16Switch(CallSwitch):
    name = "amp"
    dtype = torch.bfloat16
    is_eager = check_without_dropout = True

    def start(self, patches: ExitStack) -> None:
        self._sigmoid = _Float32Sigmoid(patches)
        patches.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())

    def wrap(self, call: Call, inner: Forward) -> Forward:
        as_written = _Pass(call, inner)
        if as_written.halves:
            self.why_idle = "the script already computes in half precision"
            return inner
        device = next(call.module.parameters()).device
        if device.type == "cuda" and self.dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
            raise CannotUse(self.key, "this GPU only emulates bf16. Try train.amp=fp16")
        # In half precision, cuDNN would build an attention kernel for half a second for each new shape. The flag stays
        # off between calls, as gradient checkpointing must repeat a pass with the same kernels.
        torch.backends.cuda.enable_cudnn_sdp(False)
        context = autocast(device, self.dtype)
        sigmoid, in_float32 = self._sigmoid, as_written.ends_in_sigmoid
        if in_float32:
            sigmoid.register()
        kept: list[tuple[nn.Module, str]] = []
        to_float32 = as_written.to_float32

        def forward(*args: Any, **kwargs: Any) -> Any:
            sigmoid.enabled = in_float32
            try:
                with context:
                    outputs = inner(*args, **kwargs)
            finally:
                sigmoid.enabled = False
            for layer, name in kept:
                if name in vars(layer):
                    vars(layer)[name] = map_tensors(to_float32, vars(layer)[name], in_place=True)
            return map_tensors(to_float32, outputs, in_place=True)

        switched = _Pass(call, forward)
        if switched.kept_in_attributes:  # such as an extra loss, which the script reads after the call
            kept += switched.kept_in_attributes
            switched = _Pass(call, forward)
        if switched.kept_anywhere:
            raise CannotUse(self.key, f"the script would find half precision in {switched.kept_anywhere[0]}")
        if self.dtype == torch.bfloat16 and switched.halves[torch.float16]:
            raise CannotUse(self.key, "a layer computes in fp16 under any autocast, as cuDNN's RNNs do. Try tf32")
        self._operators = switched.halves[self.dtype]
        if not self._operators:
            self.why_idle = "autocast left every operator of the model as it was"
            return inner
        return forward

    def passed_check(self, call: Call, forward: Forward) -> None:
        dtype = str(self.dtype).removeprefix("torch.")
        self.acted(type(call.module).__name__, f"{self._operators} operators in a pass gave {dtype}")


def _to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor


class _Pass:
    """Where one forward pass used half precision."""

    def __init__(self, call: Call, forward: Forward) -> None:
        self.halves: Counter[torch.dtype] = Counter()  # the operators that gave each dtype
        self._has_sigmoid = False
        with undisturbed(call) as (model, args, kwargs):
            with WatchingOperators(self._see):
                outputs = tensors_in(forward(*args, **kwargs))
            self.ends_in_sigmoid = self._has_sigmoid and any(map(_holds_probabilities, outputs))
            found = Search(model).tensors
            self.to_float32 = with_links(_to_float32, [*outputs, *found.values()])
            self.kept_anywhere = [describe(place) for place, tensor in found.items() if tensor.dtype in _HALVES]
            self.kept_in_attributes = [
                (layer, name)
                for layer in model.modules()
                for name, value in vars(layer).items()
                if isinstance(value, (Tensor, list, tuple, dict)) and name != "_parameters"
                if any(tensor.dtype in _HALVES for tensor in tensors_in(value))
            ]

    def _see(self, operator: str, args: tuple[Any, ...], result: Any) -> None:
        self._has_sigmoid |= operator == "sigmoid"
        self.halves.update({tensor.dtype for tensor in tensors_in(result) if tensor.dtype in _HALVES})


def _holds_probabilities(output: Tensor) -> bool:
    return output.is_floating_point() and output.dim() > 0 and bool(((output >= 0) & (output <= 1)).all())


class _Float32Sigmoid:
    """Makes autocast compute sigmoid in float32, for models that return probabilities.

    In bf16 the sigmoid of any logit above 6.2 is exactly 1. BCELoss then jumps to 100, and the gradient is lost.
    """

    def __init__(self, patches: ExitStack) -> None:
        self.enabled = False
        self._patches, self._registered = patches, False

    def register(self) -> None:
        if self._registered:
            return
        self._registered = True
        library = torch.library.Library("aten", "IMPL")
        self._patches.callback(library._destroy)
        keys = torch._C.DispatchKey
        self._autocast = torch._C.DispatchKeySet(keys.AutocastCPU) | torch._C.DispatchKeySet(keys.AutocastCUDA)
        for key in ("AutocastCPU", "AutocastCUDA"):
            library.impl("sigmoid", self._sigmoid, key)

    def _sigmoid(self, logits: Tensor) -> Tensor:
        with torch._C._ExcludeDispatchKeyGuard(self._autocast):
            return torch.sigmoid(_to_float32(logits) if self.enabled else logits)
