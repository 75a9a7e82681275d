"""A strided convolution with a large window on RGB images, such as ResNet's 7 x 7 and AlexNet's 11 x 11.

The images are first padded to four channels and given their border. With an even stride, each line of a window then
starts on a 16-byte boundary, and is loaded whole into a row of a matrix product. Its surplus meets zero weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from windtunnel.speedups.kernels import tiles

_MOST_SIDE, _MOST_FILTERS, _PIXELS = 16, 128, 512
_FORWARD = {"ROWS": 128, "num_warps": 4, "num_stages": 3}
_BACKWARD, _PROGRAMS = {"ROWS": 32, "TERMS": 256, "num_stages": 4}, 2


def suits(layer: nn.Conv2d) -> bool:
    pairs = layer.kernel_size, layer.stride, layer.padding
    return (
        all(isinstance(pair, tuple) and pair[0] == pair[1] for pair in pairs)
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and layer.in_channels <= 4
        and layer.stride[0] % 2 == 0
        and max(4, layer.stride[0]) < layer.kernel_size[0] <= _MOST_SIDE
        and layer.out_channels <= _MOST_FILTERS
    )


def takes(images: Tensor, layer: nn.Conv2d) -> bool:
    if images.dim() != 4 or images.shape[1] != layer.in_channels or images.requires_grad or not images.numel():
        return False
    sizes = _geometry(images, layer)
    largest = max(
        sizes["rows"] * layer.out_channels, 4 * len(images) * sizes["HEIGHT"] * sizes["WIDTH"], images.numel()
    )
    usual = images.is_contiguous(memory_format=torch.channels_last) and images.dtype != torch.float64
    fits = min(sizes["HIGH"], sizes["WIDE"]) > 0 and largest < tiles.MOST_ELEMENTS
    return fits and usual and images.is_floating_point() and tiles.on_hopper(images)


def fused(images: Tensor, layer: nn.Conv2d, dtype: torch.dtype) -> Tensor:
    """Multiplies in `dtype`, and leaves out the bias."""
    return _Convolution.apply(layer.weight, images, layer, dtype)


def _geometry(images: Tensor, layer: Any) -> dict[str, int]:
    """`HEIGHT` and `WIDTH` are those of the padded images. The sides are constants, as each row divides by them."""
    side, stride, padding = layer.kernel_size[0], layer.stride[0], layer.padding[0]
    high, wide = ((length + 2 * padding - side) // stride + 1 for length in images.shape[2:])
    pixels = triton.next_power_of_2(side)
    return {
        "rows": len(images) * high * wide,
        "HEIGHT": (high - 1) * stride + side,
        "WIDTH": (wide - 1) * stride + pixels,
        "HIGH": high,
        "WIDE": wide,
        "SIDE": side,
        "STRIDE": stride,
        "LINE": 4 * pixels,
        "FILTERS": layer.out_channels,
        "COLUMNS": max(64, triton.next_power_of_2(layer.out_channels)),
    }


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, images: Tensor, layer: Any, dtype: torch.dtype) -> Tensor:
        sizes, (count, channels, height, width) = _geometry(images, layer), images.shape
        padded = images.new_empty((count, sizes["HEIGHT"], sizes["WIDTH"], 4), dtype=dtype)
        pixels = padded.numel() // 4
        _pad[(triton.cdiv(pixels, _PIXELS),)](
            images, padded, pixels, height, width, layer.padding[0], channels, *padded.shape[1:3], _PIXELS
        )
        filters = functional.pad(weight.permute(0, 2, 3, 1), (0, 4 - channels, 0, sizes["LINE"] // 4 - sizes["SIDE"]))
        output = tiles.empty_images(count, len(weight), sizes["HIGH"], sizes["WIDE"], images, dtype)
        grid = (triton.cdiv(sizes["rows"], _FORWARD["ROWS"]),)
        _convolve[grid](padded, filters.to(dtype).contiguous(), output, **sizes, **_FORWARD)
        context.save_for_backward(padded)
        context.facts = sizes, channels
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (padded,), (sizes, channels) = context.saved_tensors, context.facts
        side, line, warps = sizes["SIDE"], sizes["LINE"], sizes["COLUMNS"] // 16
        blocks = triton.cdiv(side * line, _BACKWARD["TERMS"])
        filling = max(1, _PROGRAMS * tiles.multiprocessors(padded.device) * 4 // warps // blocks)
        parts = min(filling, triton.cdiv(sizes["rows"], _BACKWARD["ROWS"]))
        sums = padded.new_empty((parts, sizes["FILTERS"], side, line // 4, 4), dtype=torch.float32)
        _weight_gradient[blocks, parts](padded, tiles.as_rows(grad_output), sums, **sizes, **_BACKWARD, num_warps=warps)
        return sums[:, :, :, :side, :channels].sum(0).permute(0, 3, 1, 2), None, None, None


@triton.jit(do_not_specialize=("pixels", "height", "width", "padding"))
def _pad(
    images: tl.tensor,
    padded: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    padding: tl.tensor,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    pixel, channel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None], tl.arange(0, 4)[None, :]
    image, y, x = pixel // (HEIGHT * WIDTH), pixel // WIDTH % HEIGHT - padding, pixel % WIDTH - padding
    inside = (pixel < pixels) & (y >= 0) & (y < height) & (x >= 0) & (x < width) & (channel < CHANNELS)
    values = tl.load(images + ((image * height + y) * width + x) * CHANNELS + channel, inside, 0.0)
    tl.store(padded + pixel * 4 + channel, values.to(tl.float32), pixel < pixels)


@triton.jit
def _corners(
    row: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Where each window starts in the padded images."""
    line = row // WIDE
    return ((line // HIGH * HEIGHT + line % HIGH * STRIDE) * (WIDTH // 2) + row % WIDE * (STRIDE // 2)) * 8


@triton.jit(do_not_specialize=("rows",))
def _convolve(
    padded: tl.tensor,
    filters: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    LINE: tl.constexpr,
    FILTERS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    term, column = tl.arange(0, LINE), tl.arange(0, COLUMNS)[None, :]
    corner = _corners(row, HEIGHT, WIDTH, HIGH, WIDE, STRIDE)
    z = tl.zeros((ROWS, COLUMNS), tl.float32)
    for down in range(SIDE):
        patches = tl.load(padded + corner + down * (4 * WIDTH) + term[None, :], row < rows, 0.0)
        weights = tl.load(filters + (column * SIDE + down) * LINE + term[:, None], column < FILTERS, 0.0)
        z = tl.dot(patches, weights, z)
    tl.store(output + row * FILTERS + column, z, (row < rows) & (column < FILTERS))


@triton.jit(do_not_specialize=("rows",))
def _weight_gradient(
    padded: tl.tensor,
    grad_output: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    LINE: tl.constexpr,
    FILTERS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Each part's share of the gradient of one block of the filters' terms."""
    term, column = tl.program_id(0) * TERMS + tl.arange(0, TERMS)[None, :], tl.arange(0, COLUMNS)
    place = term // LINE * (4 * WIDTH) + term % LINE
    total = tl.zeros((COLUMNS, TERMS), tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(rows, ROWS), tl.num_programs(1)):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        gradient = tl.load(
            grad_output + row * FILTERS + column[None, :], (row < rows) & (column[None, :] < FILTERS), 0.0
        )
        corner = _corners(row, HEIGHT, WIDTH, HIGH, WIDE, STRIDE)
        patches = tl.load(padded + corner + place, (row < rows) & (term < SIDE * LINE), 0.0)
        total = tl.dot(tl.trans(gradient), patches, total)
    at = (tl.program_id(1) * FILTERS + column[:, None]) * (SIDE * LINE) + term
    tl.store(sums + at, total, (column[:, None] < FILTERS) & (term < SIDE * LINE))
