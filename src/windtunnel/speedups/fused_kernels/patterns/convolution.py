"""A convolution in cuDNN, whose weight's gradient is computed on a second stream."""

from torch import Tensor, nn

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.state import FusionState, half_dtype

LAYERS = (nn.Conv2d,)


class Convolution(nn.Module):
    def __init__(self, layer: nn.Conv2d, state: FusionState) -> None:
        super().__init__()
        self.layer, self.state = layer, state

    def forward(self, features: Tensor) -> Tensor:
        return self.without_bias(features) if self.layer.bias is None else self.layer(features)

    def without_bias(self, features: Tensor) -> Tensor:
        """For a caller whose kernel adds the bias."""
        stream = self.state.weight_grad_stream
        streams = stream is not None and self.state.kernels and stream.admits(self.layer) and features.dim() == 4
        if stream is not None and streams and half_dtype(features) == stream.dtype:
            return stream.convolve(features, self.layer)
        return self.layer._conv_forward(features, self.layer.weight, None)


def rewrite(editor: Editor) -> None:
    stream = editor.state.weight_grad_stream
    for node in editor.calls(nn.Conv2d):
        layer = editor.layer(node, nn.Conv2d)
        if stream is not None and stream.admits(layer) and layer.bias is None:
            editor.replace([node], Convolution(layer, editor.state), node.args)
