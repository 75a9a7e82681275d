"""BatchNorm and an activation over a concatenation that grows from layer to layer, as in a DenseNet block.

Each piece is copied once, into one tensor that has room for all, and its mean and variance are computed then. In the
backward pass, every layer adds to one gradient of that tensor, and to those of the means and variances. A piece's
gradient is put together from the three once all its readers have run.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from triton import cdiv

from windtunnel.speedups.kernels import concat, norm, tiles
from windtunnel.speedups.kernels import concat_norm_kernels as kernels
from windtunnel.speedups.kernels.activation import Activation

_ROWS = 64
_APPENDING, _ACCUMULATING = (128, 4), (64, 3)  # a tile's rows, and the programs for each multiprocessor


class Concatenation:
    """The pieces that one forward pass has joined so far.

    `joined` and `moments` pass through every step, so autograd runs the steps' backward passes in the reverse order,
    and hands their gradients from each to the next. Nothing else reads those, so the steps may change them in place.
    """

    def __init__(self, capacity: int) -> None:
        """`capacity` is the channels of the widest concatenation."""
        self.capacity = capacity
        self._pieces: list[tuple[Tensor, int]] = []

    def takes(self, pieces: Sequence[Any], layer: nn.BatchNorm2d) -> bool:
        if not concat.joins(pieces) or sum(piece.shape[1] for piece in pieces) != layer.num_features:
            return False
        like = pieces[0][:, :1].expand(-1, layer.num_features, -1, -1)
        return (
            norm.takes(like, layer, None, False)
            and like.numel() // layer.num_features * self.capacity <= tiles.MOST_ELEMENTS
            and not any(piece.is_inference() for piece in pieces)  # which have no version to show a change
        )

    def normalised(self, pieces: Sequence[Tensor], layer: nn.BatchNorm2d, activation: Activation) -> Tensor:
        """If these do not start with the pieces so far, unchanged, the concatenation starts again."""
        known = [(id(piece), version) for piece, version in self._pieces]
        if not known or known != [(id(piece), piece._version) for piece in pieces[: len(known)]]:
            first, self._pieces = pieces[0], []
            self._joined = concat.empty_as(first, self.capacity)
            self._moments = first.new_empty((2, self.capacity), dtype=torch.float32)
        start = sum(piece.shape[1] for piece, _ in self._pieces)
        for piece in pieces[len(self._pieces) :]:
            own = slice(start, start := start + piece.shape[1])
            self._joined, self._moments = _Append.apply(self._joined, self._moments, tiles.as_rows(piece), own)
            self._pieces.append((piece, piece._version))
        output, self._joined, self._moments = _Normalise.apply(
            self._joined, self._moments, layer.weight, layer.bias, layer, activation
        )
        return output


class _Append(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, joined: Tensor, moments: Tensor, piece: Tensor, own: slice) -> tuple[Tensor, Tensor]:
        channels, sizes = piece.shape[1], concat.sizes_of(joined[:, own])
        sums, parts = norm.partial_sums(piece, *_APPENDING)
        kernels.append[(parts * tiles.channel_blocks(channels),)](
            piece, joined[:, own], sums, parts=parts, ROWS=_APPENDING[0], **sizes
        )
        kernels.finalize_moments[(channels,)](piece, sums, *moments[:, own], sizes["rows"], parts, norm.MOST_PARTS)
        context.save_for_backward(joined, moments)
        context.set_materialize_grads(False)
        context.own = own
        return joined.detach(), moments.detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, accumulated: Tensor | None, of_moments: Tensor) -> tuple[Tensor | None, ...]:
        if accumulated is None or not context.needs_input_grad[2]:
            return accumulated, of_moments, None, None
        (joined, moments), own = context.saved_tensors, context.own
        leaving, sizes = (
            torch.empty_like(joined[:, own], memory_format=torch.channels_last),
            concat.sizes_of(joined[:, own]),
        )
        kernels.piece_gradient[(cdiv(sizes["rows"], _ROWS) * tiles.channel_blocks(leaving.shape[1]),)](
            accumulated[:, own], joined[:, own], leaving, moments[0, own], *of_moments[:, own], ROWS=_ROWS, **sizes
        )
        return accumulated, of_moments, leaving, None


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, joined: Tensor, moments: Tensor, weight: Tensor, bias: Tensor, layer: Any, activation: Activation
    ) -> tuple[Tensor, Tensor, Tensor]:
        source = joined[:, : len(weight)]
        output, sizes = torch.empty_like(source, memory_format=torch.channels_last), concat.sizes_of(source)
        running = layer.running_mean, layer.running_var
        updated = (*running, layer.num_batches_tracked, float(layer.momentum)) if layer.training else (None,) * 4
        kernels.normalise_joined[(cdiv(sizes["rows"], _ROWS) * tiles.channel_blocks(len(weight)),)](
            *(source, output, *(moments if layer.training else running), weight, bias, float(layer.eps), *updated),
            **sizes | {"ROWS": _ROWS, "ACTIVATION": activation},
        )
        context.save_for_backward(joined, moments, weight, bias)
        context.set_materialize_grads(False)
        context.facts = float(layer.eps), activation
        return output, joined.detach(), moments.detach()

    @staticmethod
    @once_differentiable
    def backward(
        context: Any, grad_output: Tensor | None, accumulated: Tensor | None, of_moments: Tensor
    ) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return accumulated, of_moments, *(None,) * 4
        (joined, moments, weight, bias), (eps, activation) = context.saved_tensors, context.facts
        channels, adds = len(weight), accumulated is not None
        if accumulated is None:
            accumulated, of_moments = torch.empty_like(joined), torch.zeros_like(moments)
            accumulated[:, channels:] = 0
        grad_output = tiles.as_rows(grad_output)
        sums, parts = norm.partial_sums(grad_output, *_ACCUMULATING)
        kernels.accumulate[(parts * tiles.channel_blocks(channels),)](
            *(grad_output, joined, accumulated, sums, *moments, weight, bias, eps, int(adds)),
            **concat.sizes_of(joined[:, :channels])
            | {"parts": parts, "ROWS": _ACCUMULATING[0], "ACTIVATION": activation},
        )
        of_weight, of_bias = torch.empty_like(weight), torch.empty_like(bias)
        kernels.finalize_accumulation[(channels,)](
            sums, moments[1], weight, *of_moments, of_weight, of_bias, eps, parts, norm.MOST_PARTS
        )
        return accumulated, of_moments, of_weight, of_bias, None, None
