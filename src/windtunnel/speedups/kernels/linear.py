"""A Linear under autocast. cuBLAS computes the products, and writes the weight's gradient straight in float32.

Where the output is cut into queries, keys and values, one kernel joins their gradients and sums the bias's.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from windtunnel.speedups.kernels import column_sums, operands, tiles
from windtunnel.speedups.kernels.tiles import FOLD

MOST_PIECES = 3
_ROWS, _PROGRAMS = 64, 8
_FEW_ROWS = 2048  # whose sum is not worth compiling a kernel


def takes(features: Any, weight: Tensor, bias: Tensor | None) -> bool:
    return operands.is_rows(features) and takes_weights(features, features.shape[-1], weight, bias)


def takes_weights(features: Tensor, inputs: int, weight: Tensor, bias: Tensor | None) -> bool:
    """Return whether these are a float32 layer for as many rows as `features` has, of `inputs` channels."""
    return (
        operands.is_plain(weight)
        and (weight.dtype, weight.device, weight.shape[1:]) == (torch.float32, features.device, (inputs,))
        and features.numel() // features.shape[-1] * len(weight) <= tiles.MOST_ELEMENTS
        and operands.is_vector(bias, len(weight), features)
    )


def fused(features: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Multiplies in `dtype`."""
    return shaped_like(features, *_Linear.apply(as_rows(features, dtype), weight, bias, 1))


def in_pieces(features: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, pieces: int) -> list[Tensor]:
    """Return `fused(...).chunk(pieces, -1)`."""
    outputs = _Linear.apply(as_rows(features, dtype), weight, bias, pieces)
    return [output.unflatten(0, features.shape[:-1]) for output in outputs]


def shaped_like(features: Tensor, rows: Tensor) -> Tensor:
    """As `matmul` does. After a true view, an in-place activation would cost the backward pass a copy."""
    return torch.ops.aten._unsafe_view(rows, (*features.shape[:-1], rows.shape[1]))


def product(features: Tensor, half_weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(features, half_weight, None if bias is None else bias.to(features.dtype))


def bias_gradient(of_output: Tensor) -> Tensor:
    return of_output.sum(0, dtype=torch.float32) if len(of_output) < _FEW_ROWS else _joined((of_output,))[1]


def as_rows(features: Tensor, dtype: torch.dtype) -> Tensor:
    return features.to(dtype, memory_format=torch.contiguous_format).reshape(-1, features.shape[-1]).contiguous()


def weight_gradient(of_output: Tensor, features: Tensor) -> Tensor:
    if not features.is_cuda:  # only cuBLAS has `out_dtype`
        return torch.mm(of_output.T, features).float()
    return torch.mm(of_output.T, features, out_dtype=torch.float32)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, bias: Tensor | None, pieces: int) -> tuple[Tensor, ...]:
        half = weight.to(features.dtype)
        context.save_for_backward(features, half)
        output = product(features, half, bias)
        return (output,) if pieces == 1 else output.chunk(pieces, 1)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *pieces: Tensor) -> tuple[Tensor | None, ...]:
        (features, half), wanted = context.saved_tensors, context.needs_input_grad
        of_bias: Tensor | None
        if len(pieces) > 1:
            of_output, of_bias = _joined(pieces)
        else:
            of_output = pieces[0].contiguous()
            of_bias = bias_gradient(of_output) if wanted[2] else None
        of_weight = weight_gradient(of_output, features) if wanted[1] else None
        return torch.mm(of_output, half) if wanted[0] else None, of_weight, of_bias if wanted[2] else None, None


def _joined(pieces: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """Return the pieces side by side, and the sums of the columns."""
    first, *others = (piece.contiguous() for piece in pieces)
    (rows, width), count = first.shape, len(pieces)
    joined = first.new_empty((rows, count * width)) if others else None
    blocks = tiles.channel_blocks(width)
    parts = min(triton.cdiv(_PROGRAMS * tiles.multiprocessors(first.device), count * blocks), triton.cdiv(rows, _ROWS))
    sums = first.new_empty((parts, count * width), dtype=torch.float32)
    sources = (first, *others, first, first)[:MOST_PIECES]
    _join_and_sum[(parts * blocks, count)](*sources, joined, sums, rows, parts, width, ROWS=_ROWS)
    return first if joined is None else joined, column_sums.totals(sums)


@triton.jit(do_not_specialize=tiles.SIZES)
def _join_and_sum(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    joined: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    part, channel = tiles.own_tile(channels)
    piece, width = tl.program_id(1), tl.num_programs(1) * channels
    source = first
    if piece == 1:
        source = second
    elif piece == 2:
        source = third
    total = tl.zeros((FOLD, tiles.CHANNELS), tl.float32)
    for tile in range(part, tl.cdiv(rows, ROWS), parts):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (channel[None, :] < channels)
        values = tl.load(source + row * channels + channel[None, :], inside, 0.0)
        if joined is not None:
            tl.store(joined + row * width + piece * channels + channel[None, :], values, inside)
        total += tiles.folded(values.to(tl.float32))
    tl.store(sums + part * width + piece * channels + channel, tl.sum(total, 0), channel < channels)
