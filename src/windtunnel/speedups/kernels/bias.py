"""A convolution's bias and its activation in one pass, and both gradients in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from windtunnel.speedups.kernels import tiles
from windtunnel.speedups.kernels.activation import REFERENCES, Activation, activated, activation_backward
from windtunnel.speedups.kernels.tiles import CHANNELS, FOLD, SIZES, each_channel, folded, own_tile

_ROWS = 64
_GRADIENTS = 64, 6  # a tile's rows, and the programs for each multiprocessor


def reference(features: Tensor, bias: Tensor, activation: Activation) -> Tensor:
    return REFERENCES[activation](features + bias.to(features.dtype)[:, None, None])


def fused(features: Tensor, bias: Tensor, activation: Activation) -> Tensor:
    """Takes features for which `tiles.is_rows` holds. The bias is rounded to their dtype, as autocast would."""
    return _Bias.apply(features, bias, activation)


class _Bias(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, bias: Tensor, activation: Activation) -> Tensor:
        output, channels = torch.empty_like(features), len(bias)
        rows = features.numel() // channels
        _add_bias[(triton.cdiv(rows, _ROWS) * tiles.channel_blocks(channels),)](
            features, bias, output, rows, ROWS=_ROWS, ACTIVATION=activation, **tiles.grouped(channels)
        )
        # ReLU's slope can be read from the output, which the next layer keeps anyway.
        context.save_for_backward(*{"none": (None, None), "relu": (output, None)}.get(activation, (features, bias)))
        context.activation = activation
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (source, bias), grad_output = context.saved_tensors, tiles.as_rows(grad_output)
        channels, (step, programs) = grad_output.shape[1], _GRADIENTS
        rows = grad_output.numel() // channels
        leaving = None if source is None else torch.empty_like(grad_output)
        parts = min(triton.cdiv(rows, step), tiles.filling(grad_output, programs))
        sums = grad_output.new_empty((channels, parts), dtype=torch.float32)
        _gradients[(parts * tiles.channel_blocks(channels),)](
            *(grad_output, source, bias, leaving, sums, rows, parts),
            **tiles.grouped(channels) | {"ROWS": step, "ACTIVATION": context.activation},
        )
        return grad_output if leaving is None else leaving, sums.sum(1), None


@triton.jit
def _rounded_bias(biases: tl.tensor, like: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return each_channel(biases, channel, channels).to(like.dtype.element_ty).to(tl.float32)


@triton.jit(do_not_specialize=SIZES)
def _add_bias(
    source: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    channels = groups * GROUP
    tile, channel = own_tile(channels)
    # From the end, which the convolution has just left in the cache, to the start, which the next one reads first.
    row = (tl.cdiv(rows, ROWS) - 1 - tile) * ROWS + tl.arange(0, ROWS)[:, None]
    inside, at = (row < rows) & (channel[None, :] < channels), row * channels + channel[None, :]
    z = tl.load(source + at, inside).to(tl.float32) + _rounded_bias(biases, source, channel, channels)
    tl.store(output + at, activated(z, ACTIVATION), inside)


@triton.jit(do_not_specialize=SIZES)
def _gradients(
    grad_output: tl.tensor,
    source: tl.tensor,
    biases: tl.tensor,
    leaving: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """The gradient before the activation, and each part's sum of it. Without `biases`, `source` is the output."""
    channels = groups * GROUP
    part, channel = own_tile(channels)
    if biases is not None:
        bias = _rounded_bias(biases, source, channel, channels)
    total, tiles = tl.zeros((FOLD, CHANNELS), tl.float32), tl.cdiv(rows, ROWS)
    for tile in range(part, tiles, parts):
        row = (tiles - 1 - tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside, at = (row < rows) & (channel[None, :] < channels), row * channels + channel[None, :]
        gradient = tl.load(grad_output + at, inside, 0.0).to(tl.float32)
        if source is not None:
            z = tl.load(source + at, inside, 0.0).to(tl.float32)
            if biases is not None:
                z += bias
            gradient = activation_backward(gradient, z, ACTIVATION)
            tl.store(leaving + at, gradient, inside)
        total += folded(gradient)
    tl.store(sums + channel * parts + part, tl.sum(total, 0), channel < channels)
