"""Max pooling, BatchNorm, a residual add and an activation as one operation. All but BatchNorm are optional."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from triton import cdiv

from windtunnel.speedups.kernels import norm_backward, norm_forward, tiles
from windtunnel.speedups.kernels.activation import REFERENCES, Activation

_ROWS, _POOLED_ROWS, MOST_PARTS = 64, 32, 1024
# A tile's rows, and the programs for each multiprocessor: enough loads in flight, in the registers that there are.
_MOMENTS, _POOLED_MOMENTS, _GRADIENTS = (128, 6), (32, 6), (32, 5)


def reference(
    features: Tensor,
    layer: nn.BatchNorm2d,
    residual: Tensor | None,
    activation: Activation,
    pool: bool,
    skipped_bias: Tensor | None = None,
) -> Tensor:
    if skipped_bias is not None:
        features = features + skipped_bias.to(features.dtype)[:, None, None]
    normalised = layer(functional.max_pool2d(features, 2) if pool else features)
    return REFERENCES[activation](normalised if residual is None else normalised + residual)


def takes(features: Tensor, layer: nn.BatchNorm2d, residual: Tensor | None, pool: bool) -> bool:
    """Also leaves to PyTorch what it refuses, so that the error is its own."""
    if features.dim() != 4 or features.shape[1] != layer.num_features or features.numel() > tiles.MOST_ELEMENTS:
        return False
    shape = _shape(features, pool)
    state = layer.weight, layer.bias, layer.running_mean, layer.running_var
    return (
        features.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and shape[0] * shape[2] * shape[3] > 1
        and (residual is None or (isinstance(residual, Tensor) and _alike(residual, shape, features.dtype)))
        and all(part is not None and part.dtype == torch.float32 for part in state)
        and layer.track_running_stats  # a script may turn it off for a pass, and keep the buffers
        and (layer.momentum is not None if layer.training else not torch.is_grad_enabled())
    )


def fused(
    features: Tensor,
    layer: nn.BatchNorm2d,
    residual: Tensor | None,
    activation: Activation,
    pool: bool,
    skipped_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives the result twice, in the same memory. With one for each of two readers, no kernel has to add their
    gradients. `skipped_bias` is that of a convolution before, which has not been added to the features."""
    tensors = tiles.as_rows(features), layer.weight, layer.bias, tiles.as_rows(residual), skipped_bias
    return _Norm.apply(*tensors, layer, activation, pool)


def statistics(
    features: Tensor,
    layer: Any,
    skipped_bias: Tensor | None = None,
    pooled: Tensor | None = None,
    winners: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the mean and variance to normalise with, and in training update the layer's running ones.

    The batch's mean cancels a bias, so `skipped_bias` only moves the running mean. With `pooled` and `winners`, these
    are filled by a 2 x 2 max-pool, and the statistics are of its output.
    """
    source, (_, channels, height, width) = features if pooled is None else pooled, features.shape
    rows, running = source.numel() // channels, (layer.running_mean, layer.running_var)
    if layer.training or pooled is not None:
        step, programs = _MOMENTS if pooled is None else _POOLED_MOMENTS
        sums, parts = partial_sums(source, step, programs)
        sizes = tiles.grouped(channels) | {"height": height, "width": width, "parts": parts, "ROWS": step}
        norm_forward.sum_moments[(parts * tiles.channel_blocks(channels),)](
            features, pooled, winners, sums, rows, **sizes
        )
    if not layer.training:
        return running if skipped_bias is None else (running[0] - skipped_bias, running[1])
    mean, variance = torch.empty_like(layer.weight), torch.empty_like(layer.weight)
    counted = layer.num_batches_tracked, float(layer.momentum)
    norm_forward.finalize_statistics[(channels,)](
        features, sums, mean, variance, *running, *counted, rows, parts, MOST_PARTS, skipped_bias
    )
    return mean, variance


def parameter_gradients(
    tensors: tuple[Any, ...], state: Sequence[Tensor], eps: float, activation: Activation
) -> tuple[Tensor, Tensor]:
    """Return the weight's and the bias's gradients. `tensors` are the first six arguments of `sum_gradients`."""
    channels = len(state[0])
    sums, parts = partial_sums(tensors[0], *_GRADIENTS)
    norm_backward.sum_gradients[(parts * tiles.channel_blocks(channels),)](
        *(*tensors, sums, *state, eps, tensors[0].numel() // channels),
        **tiles.grouped(channels) | {"parts": parts, "ROWS": _GRADIENTS[0], "ACTIVATION": activation},
    )
    of_weight, of_bias = torch.empty_like(state[0]), torch.empty_like(state[0])
    norm_backward.finalize_gradients[(channels,)](sums, state[1], of_weight, of_bias, eps, parts, MOST_PARTS)
    return of_weight, of_bias


def arrived(one: Tensor | None, other: Tensor | None) -> tuple[Any, Tensor | None]:
    """Order the gradients of an output and its alias, so that only the second is missing if either is there."""
    return (tiles.as_rows(other), None) if one is None else (tiles.as_rows(one), tiles.as_rows(other))


def _alike(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return (tensor.shape, tensor.dtype) == (shape, dtype)


def _shape(features: Tensor, pool: bool) -> tuple[int, int, int, int]:
    count, channels, height, width = features.shape
    return count, channels, height >> pool, width >> pool


def partial_sums(like: Tensor, tile_rows: int, programs: int) -> tuple[Tensor, int]:
    """Allocate as many partial sums as it takes to fill the GPU."""
    channels = like.shape[1]
    parts = min(tiles.filling(like, programs), cdiv(like.numel() // channels, tile_rows), MOST_PARTS)
    return like.new_empty((2, channels, parts), dtype=torch.float32), parts


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        skipped_bias: Tensor | None,
        layer: Any,
        activation: Activation,
        pool: bool,
    ) -> tuple[Tensor, Tensor]:
        output = tiles.empty_images(*_shape(features, pool), features, features.dtype)
        channels = len(weight)
        rows, channel_blocks, sizes = (
            output.numel() // channels,
            tiles.channel_blocks(channels),
            tiles.grouped(channels),
        )
        pooled, winners = (
            (torch.empty_like(output), torch.empty_like(output, dtype=torch.int8)) if pool else (None,) * 2
        )
        mean, variance = statistics(features, layer, skipped_bias, pooled, winners)
        source, state = features if pooled is None else pooled, (mean, variance, weight, bias)
        norm_forward.normalise[(cdiv(rows, _ROWS) * channel_blocks,)](
            source, residual, output, *state, float(layer.eps), rows, ROWS=_ROWS, ACTIVATION=activation, **sizes
        )
        # ReLU's slope can be read from the output, which the next layer keeps anyway.
        added = residual is not None
        hints = output if added and activation == "relu" else None, None if activation in ("none", "relu") else residual
        context.save_for_backward(source, winners, *hints, *state)
        context.set_materialize_grads(False)
        context.facts = features.shape, float(layer.eps), activation, added
        return output, output.detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, one: Tensor | None, other: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_output, also = arrived(one, other)
        if grad_output is None:
            return (None,) * 8
        source, winners, output, residual, *state = context.saved_tensors
        (count, channels, height, width), eps, activation, added = context.facts
        rows, channel_blocks, sizes = (
            source.numel() // channels,
            tiles.channel_blocks(channels),
            tiles.grouped(channels),
        )
        inner = torch.empty_like(source) if added or also is not None else None
        tensors = grad_output, also, source, output, residual, inner
        of_weight, of_bias = parameter_gradients(tensors, state, eps, activation)
        leaving = None
        if context.needs_input_grad[0]:
            leaving = tiles.empty_images(count, channels, height, width, source, source.dtype)
            windows, step = (
                (rows, _ROWS) if winners is None else (count * cdiv(height, 2) * cdiv(width, 2), _POOLED_ROWS)
            )
            gradient, left = (grad_output, activation) if inner is None else (inner, "none")
            norm_backward.input_gradient[(cdiv(windows, step) * channel_blocks,)](
                *(gradient, source, winners, leaving, of_weight, of_bias, *state, eps, rows, windows),
                **sizes | {"height": height, "width": width, "ROWS": step, "ACTIVATION": left},
            )
        of_skipped = torch.zeros_like(of_bias) if context.needs_input_grad[4] else None
        return leaving, of_weight, of_bias, inner if added else None, of_skipped, None, None, None
