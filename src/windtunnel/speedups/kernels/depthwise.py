"""Depthwise convolutions of 3 x 3 and 5 x 5 with a stride of 1 or 2, and of 7 x 7, padded by half the filter."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from triton import cdiv

from windtunnel.speedups.kernels import depthwise_strips, tiles


class Tiling(NamedTuple):
    columns: int  # of a thread's strip, in the smaller of the input and the output
    channels: int  # of a thread
    registers: int | None = None  # a limit for the filters' gradient, so that a multiprocessor holds 12 warps


# By the filter's size and the stride. Each of these was faster than cuDNN on an H100.
TILINGS = {
    (3, 1): Tiling(7, 2),
    (3, 2): Tiling(4, 2),
    (5, 1): Tiling(7, 1),
    (5, 2): Tiling(4, 2, 168),
    (7, 1): Tiling(7, 1, 168),
}
_FILLING_WARPS = 8  # for each multiprocessor: with fewer strips than fill these, the rows are cut into chunks
_WARPS = 2  # of a program
_FEWEST_ROWS = 7  # of a chunk, which also reads the rows around it


def suits(layer: nn.Conv2d) -> bool:
    size, stride = layer.kernel_size[0], layer.stride[0]
    return (
        layer.groups == layer.in_channels == layer.out_channels
        and layer.groups % 2 == 0
        and (size, stride) in TILINGS
        and (layer.kernel_size, layer.stride, layer.dilation) == ((size, size), (stride, stride), (1, 1))
        and layer.padding in ((size // 2, size // 2), "same")
        and layer.padding_mode == "zeros"
    )


def takes(features: Tensor, layer: nn.Conv2d) -> bool:
    return (
        features.dim() == 4
        and features.shape[1] == layer.in_channels
        and features.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and 0 < features.numel() <= tiles.MOST_ELEMENTS
        and len(features) * cdiv(features.shape[3], 4) * 50 * layer.groups <= tiles.MOST_ELEMENTS  # the partial sums
        and all(part is None or part.dtype == torch.float32 for part in (layer.weight, layer.bias))
    )


def fused(features: Tensor, layer: nn.Conv2d, dtype: torch.dtype) -> Tensor:
    return _Depthwise.apply(tiles.as_rows(features.to(dtype)), layer.weight, layer.bias, layer.stride[0])


def _launch(source: Tensor, output: Tensor, size: int, stride: int) -> tuple[tuple[int, int], dict[str, int]]:
    """Return the grid, and the arguments that both kernels take."""
    (images, channels, height, width), (out_height, out_width) = source.shape, output.shape[2:]
    tiling = TILINGS[size, stride]
    strips, block = cdiv(min(width, out_width), tiling.columns), 32 * _WARPS * tiling.channels
    programs = cdiv(images * strips * channels, block)
    filling = cdiv(_FILLING_WARPS * tiles.multiprocessors(source.device), programs * _WARPS)
    chunk = max(cdiv(out_height, filling), _FEWEST_ROWS)
    sizes = {"height": height, "width": width, "out_height": out_height, "out_width": out_width}
    counts = {"images": images, "groups": channels // tiling.channels, "strips": strips, "chunk": chunk}
    constants = {"SIZE": size, "COLUMNS": tiling.columns, "GROUP": tiling.channels, "BLOCK": block}
    return (programs, cdiv(out_height, chunk)), sizes | counts | constants | {"num_warps": _WARPS}


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        (count, channels, height, width), size = features.shape, weight.shape[-1]
        filters = weight[:, 0].permute(1, 2, 0).contiguous()
        sides = cdiv(height, stride), cdiv(width, stride)
        output = tiles.empty_images(count, channels, *sides, features, features.dtype)
        grid, arguments = _launch(features, output, size, stride)
        depthwise_strips.convolve[grid](
            features, filters, bias, output, first_tap=0, tap_step=1, DOWN=stride, UP=1, **arguments
        )
        context.save_for_backward(features, filters)
        context.stride = stride
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (source, filters), grad_output, stride = context.saved_tensors, tiles.as_rows(grad_output), context.stride
        (count, channels), size = source.shape[:2], len(filters)
        leaving = of_weight = of_bias = None
        if any(context.needs_input_grad[1:3]):
            grid, arguments = _launch(source, grad_output, size, stride)
            sums = source.new_empty((grid[1] * count * arguments["strips"], size**2 + 1, channels), dtype=torch.float32)
            depthwise_strips.sum_filter_gradients[grid](
                source, grad_output, sums, STRIDE=stride, maxnreg=TILINGS[size, stride].registers, **arguments
            )
            totals = sums.sum(0)
            of_weight = totals[:-1].t().reshape(channels, 1, size, size)
            of_bias = totals[-1] if context.needs_input_grad[2] else None
        if context.needs_input_grad[0]:
            leaving = torch.empty_like(source)
            grid, arguments = _launch(grad_output, leaving, size, stride)
            depthwise_strips.convolve[grid](
                grad_output, filters, None, leaving, first_tap=size**2 - 1, tap_step=-1, DOWN=1, UP=stride, **arguments
            )
        return leaving, of_weight, of_bias, None
