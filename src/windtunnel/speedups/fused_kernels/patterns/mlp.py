"""Linear, activation, Linear, in a graph that has a LayerNorm."""

import torch
from torch import Tensor, nn

from windtunnel.speedups.fused_kernels.editor import Editor, follower
from windtunnel.speedups.fused_kernels.nodes import layer_norms
from windtunnel.speedups.fused_kernels.patterns.linear import Projection
from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.kernels import mlp
from windtunnel.speedups.kernels.activation import REFERENCES, Activation

LAYERS = (nn.Linear,)


class MlpLayer(Projection):
    def __init__(self, first: nn.Linear, activation: Activation, second: nn.Linear, state: FusionState) -> None:
        super().__init__(second, state)
        self.first, self.activation = first, activation

    def takes(self, features: Tensor) -> bool:
        return mlp.takes(features, self.first, self.layer)

    def fused(self, features: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return mlp.fused(features, self.first, self.activation, self.layer.weight, bias, dtype)

    def reference(self, features: Tensor) -> Tensor:
        return self.layer(REFERENCES[self.activation](self.first(features)))


def rewrite(editor: Editor) -> None:
    taken = set()
    for node in editor.calls(nn.Linear) if layer_norms(editor.graph) else ():
        run = [node]
        if node in taken or (activation := editor.take_activation(run)) == "none":
            continue
        if (last := follower(run[-1])) is not None and (second := editor.layer(last, nn.Linear)) is not None:
            taken.add(last)
            editor.replace(
                [*run, last], MlpLayer(editor.layer(node, nn.Linear), activation, second, editor.state), node.args
            )
