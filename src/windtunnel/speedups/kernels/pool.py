"""Max and average pooling. A max-pool can take in the bias or the BatchNorm before it, and their ReLU.

It keeps one byte for each maximum, where PyTorch keeps eight and the whole input. What lies between the convolution
and the pooled output is never stored.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from triton import cdiv

from windtunnel.speedups.kernels import norm, pool_kernels, tiles

_ROWS, _CELLS = 16, 16
_PROGRAMS = 6  # for each multiprocessor, where they add up a bias's gradient
_MOST_PLACES, _MOST_CELL = 49, 16  # of a window and of stride x stride: the backward kernel's code grows with both


class Window(NamedTuple):
    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int] = (0, 0)
    ceil_mode: bool = False
    averages: bool = False
    counts_padding: bool = True

    def output_sides(self, features: Tensor) -> tuple[int, int]:
        def along(side: int, size: int, stride: int, padding: int) -> int:
            windows = (side + 2 * padding - size + (stride - 1) * self.ceil_mode) // stride + 1
            return windows - ((windows - 1) * stride >= side + padding)  # none starts in the padding after the image

        high, wide = map(along, features.shape[2:], self.size, self.stride, self.padding)
        return high, wide


def reference(features: Tensor, window: Window) -> Tensor:
    if window.averages:
        return functional.avg_pool2d(features, *window[:3], window.ceil_mode, window.counts_padding)
    return functional.max_pool2d(features, *window[:3], ceil_mode=window.ceil_mode)


def suits(window: Window) -> bool:
    """Also leaves to PyTorch what it refuses, so that the error is its own."""
    return (
        min(*window.size, *window.stride) > 0
        and all(0 <= 2 * padding <= size for padding, size in zip(window.padding, window.size, strict=True))
        and math.prod(window.size) <= _MOST_PLACES
        and math.prod(window.stride) <= _MOST_CELL
    )


def takes(features: Tensor, window: Window) -> bool:
    if not (tiles.is_rows(features) and suits(window)):
        return False
    high, wide = window.output_sides(features)
    return min(high, wide) > 0 and math.prod(features.shape[:2]) * high * wide <= tiles.MOST_ELEMENTS


def fused(features: Tensor, window: Window, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """Only a max-pool takes a bias or a ReLU, which come before it."""
    return _Pool.apply(features, bias, window, relu)


def after_norm(
    features: Tensor, layer: nn.BatchNorm2d, relu: bool, window: Window, skipped_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """BatchNorm, perhaps a ReLU, and a max-pool. The result and `skipped_bias` are as in `norm.fused`."""
    return _NormPool.apply(features, layer.weight, layer.bias, skipped_bias, layer, relu, window)


def _geometry(shape: torch.Size, pooled: Tensor, window: Window) -> dict[str, int]:
    names = "height", "width", "high", "wide", "top", "left", "SIZE_Y", "SIZE_X", "STRIDE_Y", "STRIDE_X"
    values = *shape[2:], *pooled.shape[2:], *window.padding, *window.size, *window.stride
    return tiles.grouped(shape[1]) | dict(zip(names, values, strict=True))


def _pooled(
    features: Tensor,
    window: Window,
    state: tuple[Tensor | None, ...],
    relu: bool,
    eps: float = 0.0,
    choose: bool = False,
) -> tuple[Tensor, Any, Any]:
    """Return the output, the winners, and if asked the features at them. `state` is BatchNorm's, or ends in a bias."""
    count, channels = features.shape[:2]
    output = tiles.empty_images(count, channels, *window.output_sides(features), features, features.dtype)
    rows, sizes = output.numel() // channels, _geometry(features.shape, output, window) | {"ROWS": _ROWS}
    grid = (cdiv(rows, _ROWS) * tiles.channel_blocks(channels),)
    if window.averages:
        pool_kernels.take_averages[grid](features, output, rows, COUNTS_PADDING=int(window.counts_padding), **sizes)
        return output, None, None
    winners, chosen = torch.empty_like(output, dtype=torch.uint8), torch.empty_like(output) if choose else None
    pool_kernels.take_maxima[grid](features, output, winners, chosen, *state, eps, rows, RELU=relu, **sizes)
    return output, winners, chosen


def _spread(
    grad_output: Tensor,
    winners: Tensor | None,
    shape: torch.Size,
    window: Window,
    summed: bool = False,
    through_norm: tuple[Any, ...] = (*(None,) * 6, 0.0),
) -> tuple[Tensor, Tensor | None]:
    """Return the input's gradient, and if asked its sum for each channel."""
    count, channels, height, width = shape
    leaving = tiles.empty_images(count, channels, height, width, grad_output, grad_output.dtype)
    down, across = (
        cdiv(side + pad, step) for side, pad, step in zip(shape[2:], window.padding, window.stride, strict=True)
    )
    cells, sums = count * down * across, None
    parts = cdiv(cells, _CELLS)
    if summed:
        parts = min(parts, tiles.filling(leaving, _PROGRAMS))
        sums = leaving.new_empty((channels, parts), dtype=torch.float32)
    pool_kernels.spread_gradient[(parts * tiles.channel_blocks(channels),)](
        *(grad_output, winners, leaving, sums, *through_norm, count * height * width, parts, cells, down, across),
        **_geometry(shape, grad_output, window) | {"ROWS": _CELLS, "COUNTS_PADDING": int(window.counts_padding)},
    )
    return leaving, None if sums is None else sums.sum(1)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, bias: Tensor | None, window: Window, relu: bool) -> Tensor:
        output, winners, _ = _pooled(features, window, (None, None, None, bias), relu)
        context.save_for_backward(winners)
        context.facts = features.shape, window
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (winners,), (shape, window) = context.saved_tensors, context.facts
        return *_spread(tiles.as_rows(grad_output), winners, shape, window, context.needs_input_grad[1]), None, None


class _NormPool(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        skipped_bias: Tensor | None,
        layer: Any,
        relu: bool,
        window: Window,
    ) -> tuple[Tensor, Tensor]:
        state, eps = (*norm.statistics(features, layer, skipped_bias), weight, bias), float(layer.eps)
        output, winners, chosen = _pooled(features, window, state, relu, eps, choose=True)
        context.save_for_backward(features, winners, chosen, *state)
        context.set_materialize_grads(False)
        context.facts = eps, relu, window
        return output, output.detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, one: Tensor | None, other: Tensor | None) -> tuple[Tensor | None, ...]:
        """Only the winners have a gradient, so the parameters' sums are over the pooled size."""
        grad_output, also = norm.arrived(one, other)
        if grad_output is None:
            return (None,) * 7
        (features, winners, chosen, *state), (eps, relu, window) = context.saved_tensors, context.facts
        inner = None if also is None else torch.empty_like(chosen)
        tensors = grad_output, also, chosen, None, None, inner
        of_weight, of_bias = norm.parameter_gradients(tensors, state, eps, "relu" if relu else "none")
        leaving = None
        if context.needs_input_grad[0]:
            gradient, through_norm = (
                grad_output if inner is None else inner,
                (features, *state[:3], of_weight, of_bias, eps),
            )
            leaving, _ = _spread(gradient, winners, features.shape, window, through_norm=through_norm)
        of_skipped = torch.zeros_like(of_bias) if context.needs_input_grad[3] else None
        return leaving, of_weight, of_bias, of_skipped, None, None, None
