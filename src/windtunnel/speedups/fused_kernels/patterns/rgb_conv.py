"""The convolution that reads RGB, with its activation."""

from torch import Tensor, nn

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.state import FusionState, half_dtype
from windtunnel.speedups.kernels import rgb_conv
from windtunnel.speedups.kernels.activation import Activation

LAYERS = (nn.Conv2d,)


class RgbConvLayer(nn.Module):
    def __init__(self, layer: nn.Conv2d, activation: Activation, state: FusionState) -> None:
        super().__init__()
        self.layer, self.activation, self.state = layer, activation, state

    def forward(self, images: Tensor) -> Tensor:
        dtype = half_dtype(images)
        if dtype is None or not (self.state.kernels and rgb_conv.takes(images, self.layer)):
            return self.state.watched(self.layer, rgb_conv.reference(images, self.layer, self.activation))
        self.state.ran.add(self.layer)
        return self.state.watched(self.layer, rgb_conv.fused(images, self.layer, self.activation, dtype))


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.Conv2d):
        layer, run = editor.layer(node, nn.Conv2d), [node]
        if rgb_conv.suits(layer):
            editor.replace(run, RgbConvLayer(layer, editor.take_activation(run), editor.state), node.args)
