"""A convolution's bias, with its activation and the max-pool after a ReLU."""

from torch import Tensor, nn

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.patterns.convolution import Convolution
from windtunnel.speedups.fused_kernels.patterns.pool_arguments import take_max_pool
from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.kernels import bias, pool, tiles
from windtunnel.speedups.kernels.activation import REFERENCES, Activation
from windtunnel.speedups.kernels.pool import Window

LAYERS = (nn.Conv2d,)


class BiasLayer(nn.Module):
    def __init__(self, layer: nn.Conv2d, activation: Activation, window: Window | None, state: FusionState) -> None:
        super().__init__()
        self.layer, self.activation, self.window, self.state = layer, activation, window, state
        self.convolution = Convolution(layer, state)

    def forward(self, features: Tensor) -> Tensor:
        if self.state.kernels and self.layer.bias is not None:
            output = self._finished(self.convolution.without_bias(features), self.layer.bias)
        else:
            output = self._pooled(REFERENCES[self.activation](self.layer(features)))
        return self.state.watched(self.layer, output)

    def _finished(self, features: Tensor, added: Tensor) -> Tensor:
        if not tiles.is_rows(features):
            return self._pooled(bias.reference(features, added, self.activation))
        self.state.ran.add(self.layer)
        if self.window is not None and pool.takes(features, self.window):
            return pool.fused(features, self.window, added, self.activation == "relu")
        return self._pooled(bias.fused(features, added, self.activation))

    def _pooled(self, features: Tensor) -> Tensor:
        return features if self.window is None else pool.reference(features, self.window)


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.Conv2d):
        layer, run = editor.layer(node, nn.Conv2d), [node]
        if layer.bias is not None:
            activation = editor.take_activation(run)
            window = take_max_pool(editor, run) if activation in ("none", "relu") else None
            editor.replace(run, BiasLayer(layer, activation, window, editor.state), node.args)
