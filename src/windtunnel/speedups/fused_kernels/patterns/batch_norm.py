"""BatchNorm, with a 2 x 2 max-pool before it or a residual addition after it, and an activation."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from windtunnel.speedups.fused_kernels.editor import Editor, follower, only_consumer
from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.kernels import norm
from windtunnel.speedups.kernels.activation import Activation

LAYERS = (nn.BatchNorm2d,)
ALIAS = "_windtunnel_alias"


class NormLayer(nn.Module):
    def __init__(self, layer: nn.BatchNorm2d, activation: Activation, pool: bool, state: FusionState) -> None:
        super().__init__()
        self.layer, self.activation, self.pool, self.state = layer, activation, pool, state

    def forward(self, features: Tensor, residual: Tensor | None) -> Tensor:
        if not (self.state.kernels and norm.takes(features, self.layer, residual, self.pool)):
            output = norm.reference(features, self.layer, residual, self.activation, self.pool)
            return self.state.watched(self.layer, output)
        self.state.ran.add(self.layer)
        output, alias = norm.fused(features, self.layer, residual, self.activation, self.pool)
        setattr(output, ALIAS, (alias, output._version))
        return self.state.watched(self.layer, output)


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.BatchNorm2d):
        layer, run = editor.layer(node, nn.BatchNorm2d), [node]
        source: Any = node.args[0]
        if pool := _is_2x2_max_pool(editor, source) and follower(source) is node:
            run, source = [source, node], source.args[0]
        adding, residual = (None, None) if pool else _addition(editor, node, layer)
        run += [adding] if adding else []
        activation = editor.take_activation(run)
        editor.replace(run, NormLayer(layer, activation, pool, editor.state), (source, residual))


def _is_2x2_max_pool(editor: Editor, node: Any) -> bool:
    if (pool := editor.layer(node, nn.MaxPool2d)) is None:
        return False
    wanted = ((pool.kernel_size, 2), (pool.stride, 2), (pool.padding, 0), (pool.dilation, 1))
    return all(value in (one, (one, one)) for value, one in wanted) and not (pool.ceil_mode or pool.return_indices)


def _addition(editor: Editor, node: fx.Node, layer: nn.Module) -> tuple[fx.Node | None, fx.Node | None]:
    """Return the residual addition after this norm and its other operand, if the two can be fused.

    The norm then runs where the addition did, so nothing between the two may touch its input or its state.
    """
    adding, source = only_consumer(node), node.args[0]
    if adding is None or adding.kwargs or len(adding.args) != 2 or adding.op != "call_function":
        return None, None
    others = [given for given in adding.args if given is not node and isinstance(given, fx.Node)]
    adds_into_norm = adding.target is operator.iadd and adding.args[0] is node
    leaves_other = adding.target in (operator.add, torch.add) or adds_into_norm
    fresh = editor.layer(source, nn.Conv2d) is not None and only_consumer(source) is node
    return (adding, others[0]) if others and leaves_other and fresh and editor.called_once(layer) else (None, None)
