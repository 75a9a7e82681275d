"""Max, average and adaptive average pooling that no other pattern has taken in."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.patterns.pool_arguments import pair, window_of
from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.kernels import pool, tiles
from windtunnel.speedups.kernels.pool import Window

LAYERS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)


class PoolLayer(nn.Module):
    def __init__(self, layer: nn.Module, window: Window, state: FusionState) -> None:
        """`layer` is the pooling layer, or the module that calls the pooling function."""
        super().__init__()
        self.owner, self.window, self.state = (layer,), window, state  # in a tuple, so that it does not become a child

    def forward(self, features: Tensor) -> Tensor:
        if not (self.state.kernels and pool.takes(features, self.window)):
            return self.state.watched(*self.owner, pool.reference(features, self.window))
        self.state.ran.add(*self.owner)
        return self.state.watched(*self.owner, pool.fused(features, self.window))


class AdaptivePoolLayer(nn.Module):
    """Needs no kernel of its own for the two usual cases: a global average, and an input that has the size already."""

    def __init__(self, sides: tuple[int, int], state: FusionState) -> None:
        super().__init__()
        self.sides, self.state = sides, state

    def forward(self, features: Tensor) -> Tensor:
        if self.state.kernels and tiles.is_rows(features):
            if features.shape[2:] == self.sides:
                return features.clone()
            if self.sides == (1, 1):
                return _GlobalAverage.apply(features)
        return functional.adaptive_avg_pool2d(features, self.sides)


class _GlobalAverage(torch.autograd.Function):
    """PyTorch's own gives a gradient that is not channels_last, which the next kernel would have to transpose."""

    @staticmethod
    def forward(context: Any, features: Tensor) -> Tensor:
        context.shape = features.shape
        return functional.adaptive_avg_pool2d(features, 1)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> Tensor:
        return tiles.as_rows((grad_output / context.shape[2:].numel()).expand(context.shape))


def rewrite(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        layer = editor.layer(node, *LAYERS)
        if (window := window_of(editor, node)) is not None:
            owner = node.meta["owner"] if layer is None else layer
            editor.replace([node], PoolLayer(owner, window, editor.state), node.args[:1])
        elif isinstance(layer, nn.AdaptiveAvgPool2d) and (sides := pair(layer.output_size)):
            editor.replace([node], AdaptivePoolLayer(sides, editor.state), node.args)
        elif node.target is functional.adaptive_avg_pool2d and len(node.args) == 2 and (sides := pair(node.args[1])):
            editor.replace([node], AdaptivePoolLayer(sides, editor.state), node.args[:1])
