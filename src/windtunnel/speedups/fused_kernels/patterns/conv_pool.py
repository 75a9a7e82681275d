"""A narrow convolution, and the fused norm that pools its output."""

from torch import Tensor, nn

from windtunnel.speedups.fused_kernels.editor import Editor, follower
from windtunnel.speedups.fused_kernels.patterns.batch_norm import NormLayer
from windtunnel.speedups.fused_kernels.patterns.convolution import Convolution
from windtunnel.speedups.fused_kernels.state import half_dtype
from windtunnel.speedups.kernels import conv_pool

LAYERS = (nn.Conv2d,)


class ConvPoolLayer(nn.Module):
    """Where the convolution's kernel pools, the norm does not."""

    def __init__(self, layer: nn.Conv2d, pooling: NormLayer) -> None:
        super().__init__()
        self.layer, self.pooling, self.state = layer, pooling, pooling.state
        self.convolution = Convolution(layer, self.state)
        self.norm = NormLayer(pooling.layer, pooling.activation, False, self.state)

    def forward(self, features: Tensor) -> Tensor:
        dtype = half_dtype(features)
        if dtype is None or not (self.state.kernels and conv_pool.takes(features, self.layer)):
            return self.pooling(self.convolution(features), None)
        self.state.ran.add(self.layer)
        return self.norm(conv_pool.fused(features, self.layer, dtype), None)


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.Conv2d):
        layer, norm = editor.layer(node, nn.Conv2d), editor.layer(follower(node), NormLayer)
        if conv_pool.suits(layer) and norm is not None and norm.pool:
            editor.replace([node, node.next], ConvPoolLayer(layer, norm), node.args)
