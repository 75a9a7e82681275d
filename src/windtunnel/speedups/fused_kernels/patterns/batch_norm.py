"""BatchNorm and its activation, with a 2 x 2 max-pool before them, a residual addition between or a max-pool after."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from windtunnel.speedups.fused_kernels.editor import Editor, follower, only_consumer
from windtunnel.speedups.fused_kernels.patterns.pool_arguments import take_max_pool, window_of
from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.kernels import norm, pool
from windtunnel.speedups.kernels.activation import Activation
from windtunnel.speedups.kernels.pool import Window

LAYERS = (nn.BatchNorm2d,)
ALIAS = "_windtunnel_alias"


class NormLayer(nn.Module):
    def __init__(
        self,
        layer: nn.BatchNorm2d,
        activation: Activation,
        pool: bool,
        state: FusionState,
        window: Window | None = None,
    ) -> None:
        """`pool` is the max-pool before the norm, and `window` that of the one after its activation."""
        super().__init__()
        self.layer, self.activation, self.pool, self.state, self.window = layer, activation, pool, state, window
        self.unbiased: nn.Conv2d | None = None  # the convolution before, if it leaves its bias to this layer

    def forward(self, features: Tensor, residual: Tensor | None) -> Tensor:
        skipped = self.unbiased.bias if self.unbiased is not None and self.state.kernels else None
        poolable = self.window is None or pool.takes(features, self.window)
        if not (self.state.kernels and poolable and norm.takes(features, self.layer, residual, self.pool)):
            output = norm.reference(features, self.layer, residual, self.activation, self.pool, skipped)
            return self.state.watched(
                self.layer, output if self.window is None else pool.reference(output, self.window)
            )
        self.state.ran.add(self.layer)
        if self.window is None:
            outputs = norm.fused(features, self.layer, residual, self.activation, self.pool, skipped)
        else:
            outputs = pool.after_norm(features, self.layer, self.activation == "relu", self.window, skipped)
        return self.state.watched(self.layer, with_alias(*outputs))


def with_alias(output: Tensor, alias: Tensor) -> Tensor:
    if output.requires_grad:  # otherwise it may be from inference mode, which counts no versions
        setattr(output, ALIAS, (alias, output._version))
    return output


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.BatchNorm2d):
        layer, run = editor.layer(node, nn.BatchNorm2d), [node]
        source: Any = node.args[0]
        if pools := window_of(editor, source) == Window((2, 2), (2, 2)) and follower(source) is node:
            run, source = [source, node], source.args[0]
        adding, residual = (None, None) if pools else _addition(editor, node, layer)
        run += [adding] if adding else []
        activation = editor.take_activation(run)
        window = take_max_pool(editor, run) if activation in ("none", "relu") and not (pools or adding) else None
        editor.replace(run, NormLayer(layer, activation, pools, editor.state, window), (source, residual))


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
