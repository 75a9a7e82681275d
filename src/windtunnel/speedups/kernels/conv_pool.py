"""A 3 x 3 convolution of few channels with the 2 x 2 max-pool after it, where the input needs no gradient.

cuDNN has only slow kernels for such a layer's gradient, and the output that pooling discards is the largest tensor of a
step. Here a window's four places are never stored. One line of the input under a window is four pixels that follow each
other in memory, so it is a row of a matrix product, whose columns are the filters for the left place and for the right.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from windtunnel.speedups.kernels import tiles
from windtunnel.speedups.kernels.tiles import CHANNELS, SIZES

# Two forward programs fit a multiprocessor, each with all of its filters. One backward program fills its registers.
_FORWARD = {"ROWS": 64, "num_warps": 4, "num_stages": 1}
_BACKWARD = {"ROWS": 32, "num_warps": 8, "num_stages": 3}


def reference(features: Tensor, layer: nn.Conv2d) -> Tensor:
    return functional.max_pool2d(layer(features), 2)


def suits(layer: nn.Conv2d) -> bool:
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    return (
        geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")
        and layer.bias is None
        and layer.in_channels in (16, 32)
        and layer.out_channels % CHANNELS.value == 0
    )


def takes(features: Tensor, layer: nn.Conv2d) -> bool:
    if features.dim() != 4 or features.shape[1] != layer.in_channels or features.requires_grad:
        return False
    fits = 0 < features.numel() // layer.in_channels * layer.out_channels < tiles.MOST_ELEMENTS
    return fits and tiles.on_hopper(features) and min(features.shape[2:]) >= 2


def fused(features: Tensor, layer: nn.Conv2d, dtype: torch.dtype) -> Tensor:
    """Multiplies in `dtype`."""
    return _Pooled.apply(_rows(features, dtype), layer.weight)


def _rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).contiguous(memory_format=torch.channels_last)


def _geometry(features: Tensor, filters: int) -> dict[str, int]:
    count, inputs, height, width = features.shape
    rows = count * (height // 2) * (width // 2)
    return {"rows": rows, "height": height, "width": width, "INPUTS": inputs, "FILTERS": filters}


def _grid(pooled: Tensor, programs: int) -> tuple[int, int]:
    """So many programs for each multiprocessor, shared out among the blocks of filters."""
    channel_blocks = tiles.channel_blocks(pooled.shape[1])
    return max(1, programs * tiles.multiprocessors(pooled.device) // channel_blocks), channel_blocks


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor) -> Tensor:
        (count, _, height, width), sizes = features.shape, _geometry(features, len(weight))
        pooled = tiles.empty_images(count, len(weight), height // 2, width // 2, features, features.dtype)
        winners = torch.empty_like(pooled, dtype=torch.int8)
        grid = _grid(pooled, programs=2)
        _convolve_and_pool[grid](features, _rows(weight, features.dtype), pooled, winners, **sizes, **_FORWARD)
        context.save_for_backward(features, winners)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[None, Tensor]:
        (features, winners), filters = context.saved_tensors, grad_output.shape[1]
        sizes, grid = _geometry(features, filters), _grid(grad_output, programs=1)
        sums = features.new_empty((2 * grid[0], filters, 3, 3, features.shape[1]), dtype=torch.float32)
        grad_output = _rows(grad_output, features.dtype)
        _weight_gradient[grid](features, grad_output, winners, sums, **sizes, **_BACKWARD)
        return None, sums.sum(0).permute(0, 3, 1, 2)


@triton.jit
def _corners(window: tl.tensor, rows: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The first of the 4 x 4 pixels that each window reads: its number, its y and its x."""
    line = window // (width // 2)
    y, x = line % (height // 2) * 2 - 1, window % (width // 2) * 2 - 1
    return (line // (height // 2) * height + y) * width + x, tl.where(window < rows, y, -4), x


@triton.jit
def _line(
    features: tl.tensor,
    corners: tl.tensor,
    down: tl.constexpr,
    term: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    pixel, y, x = corners
    y, x = y + down, x + term[None, :] // INPUTS
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return tl.load(features + (pixel + down * width) * INPUTS + term[None, :], inside, 0.0)


@triton.jit
def _filter_places(term: tl.tensor, column: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """Where in the filters' top line a term meets a column, and whether it does: each place misses one pixel."""
    own = term - column // CHANNELS * INPUTS
    at = (tl.program_id(1) * CHANNELS + column % CHANNELS) * (9 * INPUTS) + own
    return at, (own >= 0) & (own < 3 * INPUTS)


@triton.jit
def _larger(one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.maximum(one, other, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _left_and_right(pair: tl.tensor) -> tl.tensor:
    return tl.split(tl.permute(tl.reshape(pair, (pair.shape[0], 2, CHANNELS)), (0, 2, 1)))


@triton.jit(do_not_specialize=SIZES)
def _convolve_and_pool(
    features: tl.tensor,
    weights: tl.tensor,
    pooled: tl.tensor,
    winners: tl.tensor,
    rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    INPUTS: tl.constexpr,
    FILTERS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    term = tl.arange(0, 4 * INPUTS)
    at, meets = _filter_places(term[:, None], tl.arange(0, 2 * CHANNELS)[None, :], INPUTS)
    top = tl.load(weights + at, meets, 0.0)
    middle, bottom = tl.load(weights + at + 3 * INPUTS, meets, 0.0), tl.load(weights + at + 6 * INPUTS, meets, 0.0)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        window = tile * ROWS + tl.arange(0, ROWS)[:, None]
        corners = _corners(window, rows, height, width)
        upper = tl.dot(_line(features, corners, 0, term, height, width, INPUTS), top)
        line = _line(features, corners, 1, term, height, width, INPUTS)
        upper, lower = tl.dot(line, middle, upper), tl.dot(line, top)
        line = _line(features, corners, 2, term, height, width, INPUTS)
        upper, lower = tl.dot(line, bottom, upper), tl.dot(line, middle, lower)
        lower = tl.dot(_line(features, corners, 3, term, height, width, INPUTS), bottom, lower)
        first, second = _left_and_right(upper)
        third, fourth = _left_and_right(lower)
        best = _larger(_larger(first, second), _larger(third, fourth))
        # Not by marks in the sums' last bits: given bitwise operations on them, ptxas 12.8 can drop the products.
        winner = tl.where(first == best, 0, tl.where(second == best, 1, tl.where(third == best, 2, 3)))
        place = window * FILTERS + tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        tl.store(pooled + place, best, window < rows)
        tl.store(winners + place, winner, window < rows)


@triton.jit(do_not_specialize=SIZES)
def _weight_gradient(
    features: tl.tensor,
    grad_output: tl.tensor,
    winners: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    INPUTS: tl.constexpr,
    FILTERS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each part's two shares of the filters' gradient: that of the left places, and that of the right ones."""
    column, term = tl.arange(0, 2 * CHANNELS), tl.arange(0, 4 * INPUTS)
    top = tl.zeros((2 * CHANNELS, 4 * INPUTS), tl.float32)
    middle, bottom = top, top
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        window = tile * ROWS + tl.arange(0, ROWS)[:, None]
        corners = _corners(window, rows, height, width)
        place = window * FILTERS + tl.program_id(1) * CHANNELS + column[None, :] % CHANNELS
        gradient = tl.load(grad_output + place, window < rows, 0.0)
        left = tl.load(winners + place, window < rows, 0) - (column[None, :] // CHANNELS).to(tl.int8)
        upper, lower = tl.trans(tl.where(left == 0, gradient, 0.0)), tl.trans(tl.where(left == 2, gradient, 0.0))
        first = _line(features, corners, 0, term, height, width, INPUTS)
        second = _line(features, corners, 1, term, height, width, INPUTS)
        third = _line(features, corners, 2, term, height, width, INPUTS)
        fourth = _line(features, corners, 3, term, height, width, INPUTS)
        top, middle, bottom = tl.dot(upper, first, top), tl.dot(upper, second, middle), tl.dot(upper, third, bottom)
        top, middle, bottom = tl.dot(lower, second, top), tl.dot(lower, third, middle), tl.dot(lower, fourth, bottom)
    share = sums + (2 * tl.program_id(0) + column[:, None] // CHANNELS) * (FILTERS * 9 * INPUTS)
    at, meets = _filter_places(term[None, :], column[:, None], INPUTS)
    tl.store(share + at, top, meets)
    tl.store(share + at + 3 * INPUTS, middle, meets)
    tl.store(share + at + 6 * INPUTS, bottom, meets)
