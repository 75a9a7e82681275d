"""Squeeze-and-excitation, `x * gate(conv(activation(conv(mean(x)))))`, and the BatchNorm before it."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from windtunnel.speedups.fused_kernels.editor import Editor, follower
from windtunnel.speedups.fused_kernels.state import FusionState, half_dtype
from windtunnel.speedups.kernels import squeeze_excitation
from windtunnel.speedups.kernels.activation import Activation

LAYERS = (nn.Conv2d,)
_GATES: dict[Any, Any] = {
    **dict.fromkeys((nn.Sigmoid, torch.sigmoid, "sigmoid", "sigmoid_"), "sigmoid"),
    **dict.fromkeys((nn.Hardsigmoid, functional.hardsigmoid), "hardsigmoid"),
}
_ONE_PIXEL = 1, (1, 1), [1, 1]
_BOTH_SIDES = (2, 3), [2, 3], (-2, -1), [-2, -1]


class SqueezeExcitationLayer(nn.Module):
    def __init__(
        self,
        layer: nn.BatchNorm2d | None,
        activation: Activation,
        gate: squeeze_excitation.Gate,
        reference: nn.Module,
        state: FusionState,
    ) -> None:
        super().__init__()
        self.layer, self.activation, self.gate, self.reference, self.state = layer, activation, gate, reference, state

    def forward(self, features: Tensor) -> Tensor:
        usual = features.dtype in (torch.float32, half_dtype(features))
        if not (self.state.kernels and usual and squeeze_excitation.takes(features, self.layer, self.gate)):
            return self.state.watched(self.gate.expand, self.reference(features))
        self.state.ran.update(layer for layer in (self.layer, self.gate.reduce, self.gate.expand) if layer is not None)
        return self.state.watched(
            self.gate.expand, squeeze_excitation.fused(features, self.layer, self.activation, self.gate)
        )


def rewrite(editor: Editor) -> None:
    for node in [node for node in editor.graph.nodes if _is_global_mean(editor, node)]:
        run, source = [node], node.args[0]
        if (gate := _take_gate(editor, run)) is None or not _scales(follower(run[-1]), source, run[-1]):
            continue
        run.append(run[-1].next)
        layer, activation = _take_norm(editor, run)
        fused = SqueezeExcitationLayer(layer, activation, gate, _as_module(editor, run), editor.state)
        editor.replace(run, fused, run[0].args[:1])


def _take_norm(editor: Editor, run: list[fx.Node]) -> tuple[nn.BatchNorm2d | None, Activation]:
    """Add the BatchNorm and activation that directly precede the run to it, if nothing else reads them."""
    source = run[0].prev
    for first in (source, source.prev) if run[0].args[0] is source and len(source.users) == 2 else ():
        if (layer := editor.layer(first, nn.BatchNorm2d)) is not None:
            activation = editor.take_activation(before := [first])
            if before[-1] is source:
                run[:0] = before
                return layer, activation
    return None, "none"


def _is_global_mean(editor: Editor, node: Any) -> bool:
    if (pool := editor.layer(node, nn.AdaptiveAvgPool2d)) is not None:
        return pool.output_size in _ONE_PIXEL
    if node.op == "call_function" and node.target is functional.adaptive_avg_pool2d:
        return len(node.args) == 2 and node.args[1] in _ONE_PIXEL
    if (node.op, node.target) not in (("call_method", "mean"), ("call_function", torch.mean)) or not node.args:
        return False
    given = dict(zip(("dim", "keepdim"), node.args[1:], strict=False)) | node.kwargs
    return any(given == {"dim": sides, "keepdim": True} for sides in _BOTH_SIDES)


def _take_gate(editor: Editor, run: list[fx.Node]) -> squeeze_excitation.Gate | None:
    """Add the gate's layers that directly follow the run to it."""
    if (reduce := _take_convolution(editor, run)) is None:
        return None
    activation = editor.take_activation(run)
    if (expand := _take_convolution(editor, run)) is None or (node := follower(run[-1])) is None:
        return None
    kind = type(editor.layer(node, nn.Sigmoid, nn.Hardsigmoid)) if node.op == "call_module" else node.target
    run.append(node)
    return (
        squeeze_excitation.Gate(reduce, activation, expand, _GATES[kind])
        if kind in _GATES and "out" not in node.kwargs
        else None
    )


def _take_convolution(editor: Editor, run: list[fx.Node]) -> nn.Conv2d | None:
    layer = editor.layer(follower(run[-1]), nn.Conv2d)
    run.append(run[-1].next)
    return layer if layer is not None and squeeze_excitation.suits_gate(layer) else None


def _scales(node: fx.Node | None, source: fx.Node, factors: fx.Node) -> bool:
    multiplies = node is not None and node.target in (operator.mul, torch.mul) and not node.kwargs
    return node is not None and multiplies and node.args in ((source, factors), (factors, source))


def _as_module(editor: Editor, run: list[fx.Node]) -> nn.Module:
    """Return a module that does what the run does to its one input."""
    graph = fx.Graph()
    copies: dict[Any, fx.Node] = {run[0].args[0]: graph.placeholder("features")}
    for node in run:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[run[-1]])
    return fx.GraphModule(editor.module, graph)
