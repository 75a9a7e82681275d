"""train.channels_last for a script: convolutions get their inputs in the NHWC layout, and their outputs follow.

The weights keep their layout, unlike the classifier's. That costs a small copy for each convolution, and keeps
`weight.view(-1)`, safetensors, DDP's buckets and the optimiser's state working. Outputs come back contiguous.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from windtunnel.speedups.channels_last import repair_average_pooling
from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.model_state.search import Search
from windtunnel.speedups.model_state.state import describe
from windtunnel.workloads.script.injected.switches.checking import WatchingOperators, undisturbed
from windtunnel.workloads.script.injected.switches.nested import map_tensors, tensors_in
from windtunnel.workloads.script.injected.switches.switch import Call, CallSwitch, Forward, patch
from windtunnel.workloads.script.injected.switches.tracing.inner_gradients import with_links

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
_HOOK_ID = -1  # PyTorch numbers its hooks from 0


class ChannelsLastSwitch(CallSwitch):
    name = "channels_last"
    why_idle = "the script called no model with a 2D convolution"
    is_eager = check_without_dropout = True

    def start(self, patches: ExitStack) -> None:
        own_grad = torch.autograd.grad

        @functools.wraps(own_grad)
        def grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            """Unlike `.grad`, these gradients come in the kernels' layout, and the script may call `.view()`."""
            inputs = tuple(inputs) if isinstance(inputs, Iterator) else inputs
            gradients = own_grad(outputs, inputs, *args, **kwargs)
            if torch.compiler.is_compiling() or not isinstance(gradients, tuple):
                return gradients
            sources = inputs if isinstance(inputs, (tuple, list)) else (inputs,)
            return tuple(map(_in_layout_of, sources, gradients))

        patch(patches, torch.autograd, "grad", grad)

    def wrap(self, call: Call, inner: Forward) -> Forward:
        layers: list[nn.Module] = [layer for layer in call.module.modules() if isinstance(layer, _CONVOLUTIONS)]
        if not layers:
            return inner
        as_written = _Pass(call, inner)
        if not as_written.in_nchw:
            if as_written.in_nhwc:
                self.why_idle = "the script already uses channels_last"
            return inner
        repair_average_pooling()
        hooked: list[nn.Module] = []  # those whose input does not descend from an image, as in a decoder

        def forward(*args: Any, **kwargs: Any) -> Any:
            if not as_written.changes_inputs:
                args, kwargs = tuple(map(_to_nhwc, args)), {name: _to_nhwc(value) for name, value in kwargs.items()}
            for layer in hooked:
                layer._forward_pre_hooks[_HOOK_ID] = _convert_input
            try:
                outputs = inner(*args, **kwargs)
            finally:
                for layer in hooked:
                    del layer._forward_pre_hooks[_HOOK_ID]
            if as_written.outputs_contiguous:
                return map_tensors(as_written.to_contiguous, outputs, in_place=True)
            return outputs

        hooked += _layers_that_get_nchw(call, forward, layers)
        switched = _Pass(call, forward)
        if exposed := [name for name in switched.kept_in_nhwc if name not in as_written.kept_in_nhwc]:
            raise CannotUse(self.key, f"the script would find that layout in {exposed[0]}, where .view() fails")
        self._proof = f"{switched.in_nhwc} of {switched.in_nhwc + switched.in_nchw} convolutions ran in channels_last"
        return forward if switched.in_nhwc else inner

    def passed_check(self, call: Call, forward: Forward) -> None:
        self.acted(type(call.module).__name__, self._proof)


def _is_images(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 4 and value.is_floating_point()


def _to_nhwc(value: Any) -> Any:
    return value.to(memory_format=torch.channels_last) if _is_images(value) else value


def _to_contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.layout == torch.strided else tensor


def _in_layout_of(source: Any, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or not isinstance(source, Tensor) or source.dim() != 4 or source.layout != torch.strided:
        return gradient
    return _to_contiguous(gradient) if source.is_contiguous() else gradient


def _convert_input(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(_to_nhwc, args))


def _is_nhwc(images: Tensor) -> bool:
    """One channel, or one pixel, is contiguous in both layouts. The strides still decide that of the output."""
    return images.dim() == 4 and images.stride(1) == 1 and images.stride(3) == images.shape[1]


def _layers_that_get_nchw(call: Call, forward: Forward, layers: list[nn.Module]) -> list[nn.Module]:
    found: dict[nn.Module, None] = {}

    def convert(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if args and not _is_nhwc(args[0]):
            found[layer] = None
        return _convert_input(layer, args)

    with undisturbed(call) as (_, args, kwargs):  # which also removes the hooks
        for layer in layers:
            layer.register_forward_pre_hook(convert)
        forward(*args, **kwargs)
    return list(found)


class _Pass:
    """The layouts in one forward pass."""

    def __init__(self, call: Call, forward: Forward) -> None:
        self.in_nhwc = self.in_nchw = 0
        with undisturbed(call) as (model, args, kwargs):
            inputs = [(one, one.clone()) for one in (*args, *kwargs.values()) if _is_images(one)]
            with WatchingOperators(self._see):
                outputs = tensors_in(forward(*args, **kwargs))
            self.changes_inputs = not all(torch.equal(now, before) for now, before in inputs)
            kept = Search(model).tensors.items()  # such as the features that a hook stores
            self.kept_in_nhwc = [describe(place) for place, one in kept if _is_nhwc(one) and not one.is_contiguous()]
            self.to_contiguous = with_links(_to_contiguous, [*outputs, *(one for _, one in kept)])
            self.outputs_contiguous = all(one.is_contiguous() for one in outputs if one.dim() == 4)

    def _see(self, operator: str, args: tuple[Any, ...], result: Any) -> None:
        if operator in ("conv2d", "conv_transpose2d"):
            if result.is_contiguous(memory_format=torch.channels_last):
                self.in_nhwc += 1
            else:
                self.in_nchw += 1
