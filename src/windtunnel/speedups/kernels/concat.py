"""Concatenation along the channels. A piece may get its convolution's bias and a ReLU on the way.

The backward pass gives each piece's gradient its own memory, as the kernels before it need. ReLU's slope is kept as
one bit for each value.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from windtunnel.speedups.kernels import norm, tiles
from windtunnel.speedups.kernels.activation import activated
from windtunnel.speedups.kernels.tiles import CHANNELS, FOLD, each_channel, folded, own_tile

SIZES = ("rows", "groups", "pitch", "parts")
_ROWS, _PROGRAMS = 64, 4  # of a tile, and for each multiprocessor


def reference(pieces: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
    pairs = zip(pieces, biases, strict=True)
    return torch.cat([x if bias is None else functional.relu(x + bias.to(x)[:, None, None]) for x, bias in pairs], 1)


def joins(pieces: Sequence[Any]) -> bool:
    """Whether these are batches of images that differ only in their channels."""
    if not all(isinstance(piece, Tensor) and piece.dim() == 4 and piece.numel() for piece in pieces):
        return False
    return (
        len({(len(piece), piece.shape[2:], piece.dtype, piece.device) for piece in pieces}) == 1
        and pieces[0].dtype in (torch.float16, torch.bfloat16, torch.float32)
        and sum(piece.numel() for piece in pieces) <= tiles.MOST_ELEMENTS
    )


def takes(pieces: Sequence[Any], biases: Sequence[Tensor | None]) -> bool:
    return (
        joins(pieces)
        and (pieces[0].is_cuda or triton.knobs.runtime.interpret)
        and all(tiles.is_rows(piece) and not piece.is_contiguous() for piece in pieces)
        and all(bias is None or bias.dtype == torch.float32 for bias in biases)
    )


def fused(pieces: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
    return _Concat.apply(*pieces, *biases)


def empty_as(piece: Tensor, channels: int) -> Tensor:
    return tiles.empty_images(len(piece), channels, piece.shape[2], piece.shape[3], piece, piece.dtype)


def sizes_of(part: Tensor) -> dict[str, int]:
    """The kernels' sizes for some channels of a wider tensor. `pitch` is the groups in a row of that one."""
    channels, pitch = part.shape[1], part.stride(3)
    group = math.gcd(channels, pitch, 8)
    return {"rows": part.numel() // channels, "groups": channels // group, "pitch": pitch // group, "GROUP": group}


def _with_pitch(gradient: Tensor) -> Tensor:
    """Return it channels_last, and with the strides that `sizes_of` reads, which a side of 1 leaves open."""
    _, channels, height, width = gradient.shape
    rows = tiles.as_rows(gradient)
    return rows.as_strided(rows.shape, (height * width * channels, 1, width * channels, channels))


@triton.jit
def _own_bits(slopes: tl.tensor, row: tl.tensor, channels: tl.tensor) -> tl.tensor:
    blocks = tl.cdiv(channels, CHANNELS)
    return slopes + (row * blocks + tl.program_id(0) % blocks) * (CHANNELS // 8) + tl.arange(0, CHANNELS // 8)[None, :]


@triton.jit(do_not_specialize=SIZES)
def _place(
    piece: tl.tensor,
    biases: tl.tensor,
    target: tl.tensor,
    slopes: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    pitch: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    channels = groups * GROUP
    tile, channel = own_tile(channels)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (row < rows) & (channel[None, :] < channels)
    value = tl.load(piece + row * channels + channel[None, :], inside, 0.0)
    if biases is not None:
        value = activated(value.to(tl.float32) + each_channel(biases, channel, channels), "relu")
        bits = tl.reshape(tl.where(value == 0, 0, 1 << (channel[None, :] % 8)), (ROWS, CHANNELS // 8, 8))
        tl.store(_own_bits(slopes, row, channels), tl.sum(bits, 2), row < rows)
    tl.store(target + row * (pitch * GROUP) + channel[None, :], value, inside)


@triton.jit(do_not_specialize=SIZES)
def _take_gradient(
    grad_output: tl.tensor,
    slopes: tl.tensor,
    leaving: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    pitch: tl.tensor,
    parts: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """With `slopes`, `sums` gets each part's share of the biases' gradients."""
    channels = groups * GROUP
    part, channel = own_tile(channels)
    total = tl.zeros((FOLD, CHANNELS), tl.float32)
    for tile in range(part, tl.cdiv(rows, ROWS), parts):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (channel[None, :] < channels)
        gradient = tl.load(grad_output + row * (pitch * GROUP) + channel[None, :], inside, 0.0)
        if slopes is not None:
            packed = tl.load(_own_bits(slopes, row, channels), row < rows, 0).to(tl.int32)
            bits = tl.reshape(packed[:, :, None] >> tl.arange(0, 8)[None, None, :], (ROWS, CHANNELS))
            gradient = tl.where(bits & 1 == 1, gradient.to(tl.float32), 0.0)
            total += folded(gradient)
        tl.store(leaving + row * channels + channel[None, :], gradient, inside)
    if slopes is not None:
        tl.store(sums + channel * parts + part, tl.sum(total, 0), channel < channels)


class _Concat(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *given: Any) -> Tensor:
        pieces, biases = given[: len(given) // 2], given[len(given) // 2 :]
        context.widths, first = [piece.shape[1] for piece in pieces], pieces[0]
        output = empty_as(first, sum(context.widths))
        kept = []
        for piece, bias, target in zip(pieces, biases, output.split(context.widths, 1), strict=True):
            sizes, blocks = sizes_of(target), tiles.channel_blocks(piece.shape[1])
            shape = sizes["rows"], blocks * CHANNELS.value // 8
            kept.append(slopes := None if bias is None else piece.new_empty(shape, dtype=torch.uint8))
            _place[(triton.cdiv(sizes["rows"], _ROWS) * blocks,)](piece, bias, target, slopes, ROWS=_ROWS, **sizes)
        context.save_for_backward(*kept)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        of_pieces, of_biases = [], []
        for arriving, slopes in zip(
            _with_pitch(grad_output).split(context.widths, 1), context.saved_tensors, strict=True
        ):
            leaving = torch.empty_like(arriving, memory_format=torch.channels_last)
            sums, parts = norm.partial_sums(leaving, _ROWS, _PROGRAMS)
            _take_gradient[(parts * tiles.channel_blocks(leaving.shape[1]),)](
                arriving, slopes, leaving, sums, parts=parts, ROWS=_ROWS, **sizes_of(arriving)
            )
            of_pieces.append(leaving)
            of_biases.append(None if slopes is None else sums[0].sum(1))
        return *of_pieces, *of_biases
