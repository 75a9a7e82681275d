"""A depthwise convolution, with its bias."""

from torch import Tensor, nn

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.state import FusionState, half_dtype
from windtunnel.speedups.kernels import depthwise

LAYERS = (nn.Conv2d,)


class DepthwiseLayer(nn.Module):
    def __init__(self, layer: nn.Conv2d, state: FusionState) -> None:
        super().__init__()
        self.layer, self.state = layer, state

    def forward(self, features: Tensor) -> Tensor:
        dtype = half_dtype(features)
        if dtype is None or not (self.state.kernels and depthwise.takes(features, self.layer)):
            return self.state.watched(self.layer, self.layer(features))
        self.state.ran.add(self.layer)
        return self.state.watched(self.layer, depthwise.fused(features, self.layer, dtype))


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.Conv2d):
        if depthwise.suits(layer := editor.layer(node, nn.Conv2d)):
            editor.replace([node], DepthwiseLayer(layer, editor.state), node.args)
