"""BatchNorm, stochastic depth and a residual addition: squeeze-and-excitation's kernels, with random factors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from windtunnel.speedups.kernels import norm, tiles
from windtunnel.speedups.kernels.squeeze_excitation import ChannelScale


def fused(features: Tensor, layer: nn.BatchNorm2d, noise: Tensor, residual: Tensor) -> Tensor:
    """`noise` has a factor for each image. It takes what `norm.takes` does."""
    factors = noise.new_empty(features.shape[:2], dtype=torch.float32).copy_(noise.view(-1, 1))
    return _StochasticDepth.apply(
        tiles.as_rows(features), layer.weight, layer.bias, tiles.as_rows(residual), factors, layer
    )


class _StochasticDepth(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, features: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, factors: Tensor, layer: Any
    ) -> Tensor:
        statistics, context.eps = (*norm.statistics(features, layer), weight, bias), float(layer.eps)
        context.save_for_backward(features, factors, *statistics)
        return ChannelScale(features, statistics, context.eps, "none").scaled(factors, residual)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (features, factors, *statistics), grad_output = context.saved_tensors, tiles.as_rows(grad_output)
        one = ChannelScale(features, tuple(statistics), context.eps, "none")
        sums = one.gradient_sums(grad_output, None, None)
        return *one.gradients(grad_output, sums, factors, None), grad_output, None, None
