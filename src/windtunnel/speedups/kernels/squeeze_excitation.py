"""Squeeze-and-excitation, with the BatchNorm and activation before it, if there are any.

A gate computes a factor for each image and channel from that image's mean activation. The activation is never stored.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from triton import cdiv

from windtunnel.speedups.kernels import gate_linear, norm, tiles
from windtunnel.speedups.kernels import squeeze_excitation_kernels as kernels
from windtunnel.speedups.kernels.activation import Activation

_ROWS, _IMAGES = 64, 128  # of a tile
_SQUEEZING, _GRADIENTS = (64, 8), (32, 4)  # a tile's rows, and the programs for each multiprocessor


class Gate(NamedTuple):
    reduce: nn.Conv2d
    activation: Activation
    expand: nn.Conv2d
    kind: Literal["sigmoid", "hardsigmoid"]

    def weights(self) -> tuple[Tensor | None, ...]:
        return self.reduce.weight, self.reduce.bias, self.expand.weight, self.expand.bias


def suits_gate(layer: nn.Conv2d) -> bool:
    return (layer.kernel_size, layer.padding, layer.groups) == ((1, 1), (0, 0), 1)


def takes(features: Tensor, layer: nn.BatchNorm2d | None, gate: Gate) -> bool:
    return (
        features.dim() == 4
        and 0 < features.numel() <= tiles.MOST_ELEMENTS
        and kernels.SUMS * len(features) * features.shape[1] <= tiles.MOST_ELEMENTS
        and features.shape[1] == gate.reduce.in_channels == gate.expand.out_channels
        and gate.reduce.out_channels == gate.expand.in_channels
        and all(part is None or (part.dtype == torch.float32 and part.is_contiguous()) for part in gate.weights())
        and (layer is None or norm.takes(features, layer, None, False))
    )


def fused(features: Tensor, layer: nn.BatchNorm2d | None, activation: Activation, gate: Gate) -> Tensor:
    """`activation` is BatchNorm's, so it is "none" without a `layer`."""
    affine = (None, None) if layer is None else (layer.weight, layer.bias)
    return _SqueezeExcitation.apply(tiles.as_rows(features), *affine, *gate.weights(), layer, activation, gate)


class ChannelScale:
    """Multiplies one input by a factor for each image and channel. `statistics` are its BatchNorm's, if any."""

    def __init__(self, source: Tensor, statistics: tuple[Tensor, ...], eps: float, activation: Activation) -> None:
        self._source, self._statistics, self._activation = source, statistics or None, activation
        self._images, self._channels, height, width = source.shape
        self._pixels = height * width
        self._sizes = {"eps": eps, "images": self._images, "pixels": self._pixels} | tiles.grouped(self._channels)

    def means(self) -> Tensor:
        return self._sums(kernels.squeeze, (self._source,), 1, *_SQUEEZING)[0]

    def scaled(self, factors: Tensor, residual: Tensor | None) -> Tensor:
        return self._each_tile(kernels.scale_images, self._source, factors, residual)

    def gradient_sums(self, grad_output: Tensor, before_gate: Tensor | None, gate: str | None) -> Tensor:
        inputs = grad_output, self._source, before_gate
        return self._sums(kernels.sum_scaled_gradients, inputs, kernels.SUMS, *_GRADIENTS, GATE=gate)

    def gradients(
        self, grad_output: Tensor, sums: Tensor, factors: Tensor, of_means: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """Return those of the input, and of BatchNorm's weight and bias."""
        of_weight = of_bias = None
        if self._statistics is not None:
            variance = self._statistics[1]
            of_weight, of_bias = torch.empty_like(variance), torch.empty_like(variance)
            kernels.finalize_scaled_gradients[(self._sizes["groups"],)](
                sums, factors, of_means, of_weight, of_bias, variance, ROWS=_IMAGES, **self._sizes
            )
        inputs = grad_output, self._source, factors, of_means, of_weight, of_bias
        return self._each_tile(kernels.scaled_input_gradient, *inputs), of_weight, of_bias

    def _each_tile(self, kernel: Any, *inputs: Tensor | None) -> Tensor:
        output = torch.empty_like(self._source)
        kernel[(self._images * cdiv(self._pixels, _ROWS) * tiles.channel_blocks(self._channels),)](
            *inputs, output, self._statistics, ROWS=_ROWS, ACTIVATION=self._activation, **self._sizes
        )
        return output

    def _sums(self, kernel: Any, inputs: tuple[Any, ...], count: int, rows: int, programs: int, **more: Any) -> Tensor:
        """Cut each image into as many parts as fill the GPU, and add up the parts' sums."""
        whole = self._images * tiles.channel_blocks(self._channels)
        filling = programs * tiles.multiprocessors(self._source.device) // whole
        parts = max(1, min(filling, self._pixels // rows))
        sums = self._source.new_empty((parts, count, self._images, self._channels), dtype=torch.float32)
        kernel[(whole * parts,)](
            *inputs, sums, self._statistics, parts=parts, ROWS=rows, ACTIVATION=self._activation, **self._sizes, **more
        )
        return sums[0] if parts == 1 else sums.sum(0)


class _SqueezeExcitation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor | None, bias: Tensor | None, *given: Any) -> Tensor:
        reduce, reduce_bias, expand, expand_bias, layer, activation, gate = given
        statistics: tuple[Any, ...] = () if layer is None else (*norm.statistics(features, layer), weight, bias)
        context.facts, context.gate = (0.0 if layer is None else float(layer.eps), activation), gate
        context.precision = precision = "ieee" if features.dtype == torch.float32 else "tf32"
        one = ChannelScale(features, statistics, *context.facts)
        before_hidden, hidden = gate_linear.forward(
            means := one.means(), reduce, reduce_bias, gate.activation, precision
        )
        before_gate, factors = gate_linear.forward(hidden, expand, expand_bias, gate.kind, precision)
        context.save_for_backward(
            features, reduce, expand, means, before_hidden, hidden, before_gate, factors, *statistics
        )
        return one.scaled(factors, None)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        features, reduce, expand, means, before_hidden, hidden, before_gate, factors, *statistics = (
            context.saved_tensors
        )
        one, gate, grad_output = (
            ChannelScale(features, tuple(statistics), *context.facts),
            context.gate,
            tiles.as_rows(grad_output),
        )
        sums = one.gradient_sums(grad_output, before_gate, gate.kind)
        of_hidden, *of_expand = gate_linear.backward(
            sums[0], hidden, expand, before_hidden, gate.activation, context.precision
        )
        of_means, *of_reduce = gate_linear.backward(of_hidden, means, reduce, None, "none", context.precision)
        found = *one.gradients(grad_output, sums, factors, of_means), *of_reduce, *of_expand, None, None, None
        return tuple(each if needed else None for each, needed in zip(found, context.needs_input_grad, strict=True))
