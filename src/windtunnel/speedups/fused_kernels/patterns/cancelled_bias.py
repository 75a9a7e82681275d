"""A convolution's bias before a fused norm. The batch's mean cancels it, so it is not added and its gradient is 0."""

from torch import Tensor, nn

from windtunnel.speedups.fused_kernels.editor import Editor, only_consumer
from windtunnel.speedups.fused_kernels.patterns.batch_norm import NormLayer
from windtunnel.speedups.fused_kernels.patterns.convolution import Convolution

LAYERS = ()


class UnbiasedConvolution(Convolution):
    def forward(self, features: Tensor) -> Tensor:
        return self.without_bias(features) if self.state.kernels else self.layer(features)


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.Conv2d):
        layer, consumer = editor.layer(node, nn.Conv2d), only_consumer(node)
        norm = editor.layer(consumer, NormLayer)
        if layer.bias is not None and consumer and norm is not None and consumer.args[1] is not node:
            norm.unbiased = layer
            editor.replace([node], UnbiasedConvolution(layer, editor.state), node.args)
