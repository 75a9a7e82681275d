"""A 1 x 1 convolution to several times as many channels, with its BatchNorm, residual addition and ReLU, in training.

This ends a bottleneck block, and the convolution's output x is the block's largest tensor. Here it is never stored.
It is linear in the narrow input a, so BatchNorm's statistics follow from a's mean and covariance, before the product.
Backward, all that BatchNorm needs of x follows from one product of the gradient and a, which the filters need anyway.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from triton import cdiv, next_power_of_2

from windtunnel.speedups.kernels import bottleneck_kernels as kernels
from windtunnel.speedups.kernels import norm, tiles

_BLOCK, _TERMS, _MOST_INPUTS = kernels.BLOCK.value, 64, 256
_LEAST_EXPANSION = 4
_LEAST_ROWS = 128  # for each input channel: with fewer, the small matrices cost more than the passes that they save
_STATISTICS = {"FILTERS": 16, "TERMS": _TERMS, "num_warps": 4, "num_stages": 3}
_CONV_NORM = {  # by the input's channels. `programs` is for each multiprocessor, within its shared memory
    64: {"ROWS": 64, "STAGES": 3, "num_warps": 4, "programs": 2},
    128: {"ROWS": 64, "STAGES": 4, "num_warps": 4, "programs": 1},
    256: {"ROWS": 64, "STAGES": 3, "num_warps": 4, "programs": 1},
}
_MOMENTS = {"ROWS": 64, "STAGES": 3, "num_warps": 4, "programs": 2, "widest": 128}
_GRADIENTS = {"ROWS": 64, "STAGES": 3, "num_warps": 8, "programs": 1, "widest": 256}


def suits(layer: nn.Conv2d) -> bool:
    geometry = layer.kernel_size, layer.stride, layer.padding, layer.groups
    return (
        geometry == ((1, 1), (1, 1), (0, 0), 1)
        and layer.bias is None
        and layer.in_channels % _TERMS == layer.out_channels % _BLOCK == 0
        and 0 < layer.in_channels <= min(_MOST_INPUTS, layer.out_channels // _LEAST_EXPANSION)
    )


def takes(features: Tensor, convolution: nn.Conv2d, layer: nn.BatchNorm2d, residual: Any, dtype: torch.dtype) -> bool:
    if not (tiles.is_rows(features) and features.dtype == dtype and features.shape[1] == convolution.in_channels):
        return False
    count, inputs, height, width = features.shape
    output = features.new_empty((count, convolution.out_channels, height, width), device="meta")
    return (
        layer.training
        and norm.takes(output, layer, residual, False)
        and count * height * width >= _LEAST_ROWS * inputs
        and convolution.weight.dtype == torch.float32
        and convolution.weight.is_contiguous()
        and tiles.on_hopper(features)
    )


def fused(
    features: Tensor, convolution: nn.Conv2d, layer: nn.BatchNorm2d, residual: Tensor | None, relu: bool
) -> tuple[Tensor, Tensor]:
    """Gives the result twice, as `norm.fused` does."""
    return _Bottleneck.apply(
        features, convolution.weight, layer.weight, layer.bias, tiles.as_rows(residual), layer, relu
    )


def _matrix(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).view(-1, images.shape[1])


def _products(gradient: tuple[Any, ...], right: Tensor, programs: int, widest: int, **tuning: int) -> Tensor:
    """Run `sum_products` on its first four arguments, and add up the parts."""
    filters, (rows, inputs) = gradient[0].shape[1], _matrix(right).shape
    left, across = min(_BLOCK, filters & -filters), min(widest, inputs & -inputs)
    blocks = inputs // across, filters // left
    filling = max(1, programs * tiles.multiprocessors(right.device) // (blocks[0] * blocks[1]))
    parts = min(filling, cdiv(rows, tuning["ROWS"]))
    sums = right.new_empty((parts, filters * (inputs + 1)), dtype=torch.float32)
    kernels.sum_products[(*blocks, parts)](
        *gradient, right, sums, rows, filters, inputs, LEFT=left, RIGHT=across, **tuning
    )
    return sums.sum(0)


def _conv_norm(arguments: tuple[Any, ...], programs: int, **tuning: int) -> None:
    """Run `conv_norm` on its arguments up to the sizes."""
    (rows, inputs), filters = _matrix(arguments[0]).shape, len(arguments[1])
    blocks = filters // _BLOCK
    parts = min(max(1, programs * tiles.multiprocessors(arguments[0].device) // blocks), cdiv(rows, tuning["ROWS"]))
    kernels.conv_norm[blocks, parts](*arguments, rows, filters, inputs, TERMS=next_power_of_2(inputs), **tuning)


class _Bottleneck(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        features: Tensor,
        filters: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        layer: Any,
        relu: bool,
    ) -> tuple[Tensor, Tensor]:
        (count, inputs, height, width), outputs, eps = features.shape, len(filters), float(layer.eps)
        rows, context.strides, filters = count * height * width, filters.stride(), filters.flatten(1)
        moments = _products((features, None, None, None), features, **_MOMENTS)
        half, covariances = torch.empty_like(filters, dtype=features.dtype), torch.empty_like(filters)
        state = torch.empty_like(weight), torch.empty_like(weight), weight
        running = layer.running_mean, layer.running_var, layer.num_batches_tracked, float(layer.momentum)
        kernels.derive_statistics[(outputs // _STATISTICS["FILTERS"],)](
            moments, filters, half, covariances, *state[:2], *running, rows, inputs, **_STATISTICS
        )
        output = tiles.empty_images(count, outputs, height, width, features, features.dtype)
        signs = output.new_empty(output.numel() // 8, dtype=torch.uint8) if relu else None
        _conv_norm((features, half, residual, output, signs, *state, bias, eps), **_CONV_NORM[next_power_of_2(inputs)])
        context.save_for_backward(features, signs, moments, half, covariances, *state)
        context.set_materialize_grads(False)
        context.eps = eps
        return output, output.detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, one: Tensor | None, other: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_output, also = norm.arrived(one, other)
        if grad_output is None:
            return (None,) * 7
        features, signs, moments, half, covariances, *state = context.saved_tensors
        (outputs, inputs), rows = half.shape, len(_matrix(features))
        inner = None if signs is None and also is None else torch.empty_like(grad_output)
        products = _products((grad_output, also, signs, inner), features, **_GRADIENTS)
        gradient = grad_output if inner is None else inner
        of_filters, of_weight, of_bias = torch.empty_like(covariances), *map(torch.empty_like, state[:2])
        direct, through_statistics = torch.empty_like(half), half.new_empty((outputs, inputs + 8))
        kernels.derive_gradients[(outputs,)](
            *(products, moments, half, covariances, *state, of_filters, of_weight, of_bias, direct, through_statistics),
            *(context.eps, rows, inputs, _MOST_INPUTS),
        )
        leaving = None
        if context.needs_input_grad[0]:
            leaving, mixed = torch.empty_like(features), torch.mm(through_statistics.T, half, out=half.new_empty(0))
            # The small term first. Added to the large one once that is rounded, much of it would be rounded away.
            torch.addmm(mixed[inputs], _matrix(features), mixed[:inputs], out=_matrix(leaving))
            _matrix(leaving).addmm_(_matrix(gradient), direct)
        of_residual = gradient if context.needs_input_grad[4] else None
        of_filters = of_filters.as_strided((outputs, inputs, 1, 1), context.strides)  # as the optimizers expect them
        return leaving, of_filters, of_weight, of_bias, of_residual, None, None
