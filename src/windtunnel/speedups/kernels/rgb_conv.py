"""A model's first convolution, on RGB images. cuDNN's fast kernels need eight channels, and here there are three.

A pixel's whole patch is one row of a matrix product, with a 1 at its end for the bias.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from windtunnel.speedups.kernels import tiles
from windtunnel.speedups.kernels.activation import REFERENCES, Activation, activated

_MOST_TERMS, _MOST_FILTERS, _ROWS = 32, 128, 128
_SIZES = ("rows", "parts")  # the sides are constants: each value loaded costs a division by them


def reference(images: Tensor, layer: nn.Conv2d, activation: Activation) -> Tensor:
    return REFERENCES[activation](layer(images))


def suits(layer: nn.Conv2d) -> bool:
    square = all(isinstance(pair, tuple) and pair[0] == pair[1] for pair in (layer.stride, layer.padding))
    return (
        square
        and (layer.in_channels, layer.groups, layer.dilation, layer.padding_mode) == (3, 1, (1, 1), "zeros")
        and layer.kernel_size[0] == layer.kernel_size[1]
        and layer.weight[0].numel() < _MOST_TERMS
        and layer.out_channels <= _MOST_FILTERS
    )


def takes(images: Tensor, layer: nn.Conv2d) -> bool:
    if images.dim() != 4 or images.shape[1] != 3 or images.requires_grad or not len(images):
        return False
    high, wide = _sides(images, layer)
    return min(high, wide) > 0 and max(len(images) * high * wide * _MOST_FILTERS, images.numel()) < tiles.MOST_ELEMENTS


def fused(images: Tensor, layer: nn.Conv2d, activation: Activation, dtype: torch.dtype) -> Tensor:
    """Multiplies in `dtype`. A layer that trains gets no activation but ReLU in the same kernel."""
    images = images.contiguous(memory_format=torch.channels_last)
    if torch.is_grad_enabled() and any(part.requires_grad for part in layer.parameters()):
        output = _Convolution.apply(layer.weight, layer.bias, images, layer, dtype, activation == "relu")
        return output if activation == "relu" else REFERENCES[activation](output)
    return _convolved(images, layer, activation, dtype)


def _sides(images: Tensor, layer: Any) -> tuple[int, int]:
    high, wide = (
        (side + 2 * layer.padding[0] - layer.kernel_size[0]) // layer.stride[0] + 1 for side in images.shape[2:]
    )
    return high, wide


def _geometry(images: Tensor, layer: Any) -> dict[str, int]:
    high, wide = _sides(images, layer)
    return {
        "rows": len(images) * high * wide,
        "HEIGHT": images.shape[2],
        "WIDTH": images.shape[3],
        "HIGH": high,
        "WIDE": wide,
        "SIDE": layer.kernel_size[0],
        "STRIDE": layer.stride[0],
        "PADDING": layer.padding[0],
        "FILTERS": layer.out_channels,
        "TERMS": max(16, triton.next_power_of_2(layer.weight[0].numel() + 1)),
        "COLUMNS": max(16, triton.next_power_of_2(layer.out_channels)),
        "ROWS": _ROWS,
    }


def _convolved(images: Tensor, layer: nn.Conv2d, activation: Activation, dtype: torch.dtype) -> Tensor:
    sizes = _geometry(images, layer)
    output = tiles.empty_images(len(images), layer.out_channels, sizes["HIGH"], sizes["WIDE"], images, dtype)
    weight = layer.weight.detach().contiguous(memory_format=torch.channels_last)
    _convolve[(triton.cdiv(sizes["rows"], _ROWS),)](images, weight, layer.bias, output, ACTIVATION=activation, **sizes)
    return output


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, _: Tensor, __: Tensor | None, images: Tensor, layer: Any, dtype: torch.dtype, relu: bool
    ) -> Tensor:
        output = _convolved(images, layer, "relu" if relu else "none", dtype)
        context.save_for_backward(images, output if relu else None)
        context.layer = layer
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (images, output), layer = context.saved_tensors, context.layer
        sizes, terms = _geometry(images, layer), layer.weight[0].numel()
        if (
            sizes["COLUMNS"] <= _MOST_FILTERS // 2 and output is None
        ):  # twice as quick, where it fits a smaller GPU's shared memory
            sizes["ROWS"] *= 2
        parts = min(4 * tiles.multiprocessors(images.device), triton.cdiv(sizes["rows"], sizes["ROWS"]))
        sums = images.new_empty((parts, sizes["COLUMNS"], sizes["TERMS"]), dtype=torch.float32)
        grad_output = grad_output.contiguous(memory_format=torch.channels_last)
        _weight_gradient[(parts,)](
            images, grad_output, output, sums, parts, **sizes, num_stages=2
        )  # three would not fit smaller GPUs
        total = sums.sum(0)[: layer.out_channels]
        of_weight = total[:, :terms].unflatten(1, (*layer.kernel_size, 3)).permute(0, 3, 1, 2)
        return of_weight, None if layer.bias is None else total[:, terms], None, None, None, None


@triton.jit
def _patches(
    images: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    term, line = tl.arange(0, TERMS)[None, :], row // WIDE
    top, left = line % HIGH * STRIDE - PADDING, row % WIDE * STRIDE - PADDING
    y, x = top + term // (3 * SIDE), left + term // 3 % SIDE
    inside = (row < rows) & (term < 3 * SIDE * SIDE)
    if PADDING:
        inside &= (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH)
    corner = ((line // HIGH * HEIGHT + top) * WIDTH + left) * 3
    values = tl.load(images + corner + (term // (3 * SIDE) * WIDTH * 3 + term % (3 * SIDE)), inside, 0.0)
    return tl.where(term == 3 * SIDE * SIDE, 1.0, values.to(tl.float32))


@triton.jit(do_not_specialize=_SIZES)
def _convolve(
    images: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    FILTERS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    term, column = tl.arange(0, TERMS)[:, None], tl.arange(0, COLUMNS)[None, :]
    filters = tl.load(weights + column * (3 * SIDE * SIDE) + term, (term < 3 * SIDE * SIDE) & (column < FILTERS), 0.0)
    if biases is not None:
        filters = tl.where(term == 3 * SIDE * SIDE, tl.load(biases + column, column < FILTERS, 0.0), filters)
    patches = _patches(images, row, rows, HEIGHT, WIDTH, HIGH, WIDE, SIDE, STRIDE, PADDING, TERMS)
    z = tl.dot(patches.to(output.dtype.element_ty), filters.to(output.dtype.element_ty))
    tl.store(output + row * FILTERS + column, activated(z, ACTIVATION), (row < rows) & (column < FILTERS))


@triton.jit(do_not_specialize=_SIZES)
def _weight_gradient(
    images: tl.tensor,
    grad_output: tl.tensor,
    output: tl.tensor,
    sums: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    FILTERS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each part's share of the filters' gradient. With `output`, the gradient first goes back through a ReLU."""
    column = tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS, TERMS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), parts):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = row * FILTERS + column[None, :], (row < rows) & (column[None, :] < FILTERS)
        gradient = tl.load(grad_output + at, inside, 0.0)
        if output is not None:
            gradient = tl.where(tl.load(output + at, inside, 0.0) <= 0, tl.zeros_like(gradient), gradient)
        patches = _patches(images, row, rows, HEIGHT, WIDTH, HIGH, WIDE, SIDE, STRIDE, PADDING, TERMS)
        total = tl.dot(tl.trans(gradient), patches.to(gradient.dtype), total)
    tl.store(sums + (tl.program_id(0) * COLUMNS + column[:, None]) * TERMS + tl.arange(0, TERMS)[None, :], total)
