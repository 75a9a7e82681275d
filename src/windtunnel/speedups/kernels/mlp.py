"""Linear, activation, Linear under autocast.

The hidden layer is the widest tensor of a transformer. Its bias, its activation and the bias's gradient take one pass
in each direction. Only the values before the activation are kept: the backward kernel writes the others again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from triton import cdiv

from windtunnel.speedups.kernels import column_sums, linear, tiles
from windtunnel.speedups.kernels.activation import Activation, activated, activation_backward
from windtunnel.speedups.kernels.tiles import CHANNELS, FOLD, SIZES, each_channel, folded, own_tile

_ROWS, _PROGRAMS = 32, 6  # a tile's rows, and the backward programs that fit a multiprocessor's registers


def takes(features: Any, first: nn.Linear, second: nn.Linear) -> bool:
    if not linear.takes(features, first.weight, first.bias):
        return False
    return linear.takes_weights(features, len(first.weight), second.weight, second.bias)


def fused(
    features: Tensor, first: nn.Linear, activation: Activation, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`weight` and `bias` are the second Linear's."""
    output = _Mlp.apply(linear.as_rows(features, dtype), first.weight, first.bias, weight, bias, activation)
    return linear.shaped_like(features, output)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        features: Tensor,
        first: Tensor,
        bias: Tensor | None,
        second: Tensor,
        second_bias: Tensor | None,
        activation: Activation,
    ) -> Tensor:
        first, second = first.to(features.dtype), second.to(features.dtype)
        product = torch.mm(features, first.T)
        (rows, width), hidden = product.shape, torch.empty_like(product)
        grid = (cdiv(rows, _ROWS) * tiles.channel_blocks(width),)
        _activate[grid](product, bias, hidden, rows, width, activation, _ROWS)
        context.save_for_backward(features, first, bias, second, product)
        context.activation = activation
        return linear.product(hidden, second, second_bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        (features, first, bias, second, product), wanted = context.saved_tensors, context.needs_input_grad
        (rows, width), of_output = product.shape, of_output.contiguous()
        gradient, blocks = torch.mm(of_output, second), tiles.channel_blocks(width)
        parts = min(max(_PROGRAMS * tiles.multiprocessors(product.device) // blocks, 1), cdiv(rows, _ROWS))
        sums = product.new_empty((parts, width), dtype=torch.float32)
        hidden = torch.empty_like(product) if wanted[3] else None
        _apply_slope[(parts * blocks,)](
            gradient, product, bias, hidden, sums, rows, parts, width, context.activation, _ROWS
        )
        of_second = None if hidden is None else linear.weight_gradient(of_output, hidden)
        del hidden
        return (
            torch.mm(gradient, first) if wanted[0] else None,
            linear.weight_gradient(gradient, features) if wanted[1] else None,
            column_sums.totals(sums) if wanted[2] else None,
            of_second,
            linear.bias_gradient(of_output) if wanted[4] else None,
            None,
        )


@triton.jit
def _biased(product: tl.tensor, bias: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    values = product.to(tl.float32)
    if bias is not None:
        values += each_channel(bias, channel, channels)
    return values


@triton.jit(do_not_specialize=SIZES)
def _activate(
    product: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Starts at the last rows, which the product has just left in the cache."""
    tile, channel = own_tile(channels)
    row = (tl.cdiv(rows, ROWS) - 1 - tile) * ROWS + tl.arange(0, ROWS)[:, None]
    inside, at = (row < rows) & (channel[None, :] < channels), row * channels + channel[None, :]
    z = _biased(tl.load(product + at, inside, 0.0), bias, channel, channels)
    tl.store(hidden + at, activated(z, ACTIVATION), inside)


@triton.jit(do_not_specialize=SIZES)
def _apply_slope(
    gradient: tl.tensor,
    product: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Turns the gradient after the activation into that before it, in place, and writes `hidden` again."""
    part, channel = own_tile(channels)
    total, tiles = tl.zeros((FOLD, CHANNELS), tl.float32), tl.cdiv(rows, ROWS)
    for tile in range(part, tiles, parts):
        row = (tiles - 1 - tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside, at = (row < rows) & (channel[None, :] < channels), row * channels + channel[None, :]
        arriving = tl.load(gradient + at, inside, 0.0).to(tl.float32)
        z = _biased(tl.load(product + at, inside, 0.0), bias, channel, channels)
        leaving = activation_backward(arriving, z, ACTIVATION)
        tl.store(gradient + at, leaving, inside)
        if hidden is not None:
            tl.store(hidden + at, activated(z, ACTIVATION), inside)
        total += folded(leaving)
    tl.store(sums + part * channels + channel, tl.sum(total, 0), channel < channels)
