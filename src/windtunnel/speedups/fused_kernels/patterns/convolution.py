"""A convolution: a stem in its own kernel, and any other in cuDNN, with its weight's gradient on a second stream."""

from torch import Tensor, nn

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.state import FusionState, half_dtype
from windtunnel.speedups.kernels import stem_conv

LAYERS = (nn.Conv2d,)


class Convolution(nn.Module):
    def __init__(self, layer: nn.Conv2d, state: FusionState) -> None:
        super().__init__()
        self.layer, self.state, self.is_stem = layer, state, stem_conv.suits(layer)

    def forward(self, features: Tensor) -> Tensor:
        return self.without_bias(features) if self.layer.bias is None else self.layer(features)

    def without_bias(self, features: Tensor) -> Tensor:
        """For a caller whose kernel adds the bias."""
        stream, dtype = self.state.weight_grad_stream, half_dtype(features)
        if self.state.kernels and dtype is not None:
            if self.is_stem and stem_conv.takes(features, self.layer):
                self.state.ran.add(self.layer)
                return stem_conv.fused(features, self.layer, dtype)
            if stream is not None and stream.admits(self.layer) and features.dim() == 4 and dtype == stream.dtype:
                return stream.convolve(features, self.layer)
        return self.layer._conv_forward(features, self.layer.weight, None)


def rewrite(editor: Editor) -> None:
    stream = editor.state.weight_grad_stream
    for node in editor.calls(nn.Conv2d):
        layer = editor.layer(node, nn.Conv2d)
        if layer.bias is None and (stem_conv.suits(layer) or (stream is not None and stream.admits(layer))):
            editor.replace([node], Convolution(layer, editor.state), node.args)
