"""A 1 x 1 convolution to several times as many channels, and the fused norm after it: the end of a bottleneck block."""

from typing import Any

from torch import Tensor, nn

from windtunnel.speedups.fused_kernels.editor import Editor, only_consumer
from windtunnel.speedups.fused_kernels.patterns.batch_norm import NormLayer, with_alias
from windtunnel.speedups.fused_kernels.patterns.convolution import Convolution
from windtunnel.speedups.fused_kernels.state import half_dtype
from windtunnel.speedups.kernels import bottleneck

LAYERS = ()


class BottleneckLayer(nn.Module):
    def __init__(self, layer: nn.Conv2d, norm: NormLayer) -> None:
        super().__init__()
        self.layer, self.norm, self.state = layer, norm, norm.state
        self.convolution = Convolution(layer, self.state)

    def forward(self, features: Tensor, residual: Tensor | None) -> Tensor:
        dtype, layers = half_dtype(features), (self.layer, self.norm.layer)
        if dtype is None or not (self.state.kernels and bottleneck.takes(features, *layers, residual, dtype)):
            return self.norm(self.convolution(features), residual)
        self.state.ran.update(layers)
        outputs = bottleneck.fused(features, *layers, residual, self.norm.activation == "relu")
        return self.state.watched(self.norm.layer, with_alias(*outputs))


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.Conv2d):
        layer, consumer = editor.layer(node, nn.Conv2d), only_consumer(node)
        norm = editor.layer(consumer, NormLayer)
        if consumer is None or norm is None or consumer.args[1] is node or not bottleneck.suits(layer):
            continue
        # The convolution then runs where the norm does, so nothing between the two may change its input.
        source: Any = node.args[0]
        unchanged = node.next is consumer or (editor.layer(source, NormLayer) and only_consumer(source) is node)
        if unchanged and norm.activation in ("none", "relu") and not norm.pool and norm.window is None:
            editor.replace([node, consumer], BottleneckLayer(layer, norm), (source, consumer.args[1]))
