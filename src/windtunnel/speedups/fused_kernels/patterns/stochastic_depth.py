"""BatchNorm, torchvision's or timm's stochastic depth, and the residual addition."""

import operator

import torch
from torch import Tensor, fx, nn

from windtunnel.speedups.fused_kernels.editor import Editor, follower
from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.kernels import norm, stochastic_depth

LAYERS = (nn.BatchNorm2d,)
# Each multiplies an image by one random number. They are known by name, as the kernels need neither library.
_CLASSES = ("torchvision.ops.stochastic_depth", "StochasticDepth"), ("timm.layers.drop", "DropPath")


class StochasticDepthLayer(nn.Module):
    def __init__(self, layer: nn.BatchNorm2d, drop: nn.Module, state: FusionState) -> None:
        super().__init__()
        self.layer, self.drop, self.state = layer, drop, state

    def forward(self, features: Tensor, residual: Tensor) -> Tensor:
        if not (self.state.kernels and norm.takes(features, self.layer, residual, False)):
            return self.state.watched(self.layer, self.drop(self.layer(features)) + residual)
        self.state.ran.add(self.layer)
        noise = self.drop(features.new_ones((len(features), 1, 1, 1)))  # the same draws as for the whole tensor
        return self.state.watched(self.layer, stochastic_depth.fused(features, self.layer, noise, residual))


def rewrite(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        if drop_of(node) is not None and getattr(node.target, "__name__", "") == "stochastic_depth":
            given, probability, _, training = node.args
            if not (probability and training):  # it returns its input, and would only separate the layers of a run
                node.replace_all_uses_with(given)
                editor.graph.erase_node(node)
    for node in editor.calls(nn.BatchNorm2d):
        run, drop = [node], drop_of(node.next)
        while drop is not None and drop_of(run[-1].next) is drop:
            run.append(run[-1].next)
        if drop is None or (residual := _residual(run)) is None:
            continue
        fused = StochasticDepthLayer(editor.layer(node, nn.BatchNorm2d), drop, editor.state)
        editor.replace([*run, run[-1].next], fused, (node.args[0], residual))


def drop_of(node: fx.Node) -> nn.Module | None:
    """Return the stochastic depth whose pass made this node, if one did."""
    owner = node.meta.get("owner")
    return owner if (type(owner).__module__, type(owner).__name__) in _CLASSES else None


def _residual(run: list[fx.Node]) -> fx.Node | None:
    """Return what is added to the run's result, if the run is one call on the norm's output that nothing else reads."""
    adding, inside = follower(run[-1]), set(run)
    closed = all(set(node.users) <= inside for node in run[:-1])
    if not closed or any(not set(node.all_input_nodes) <= inside for node in run[1:]):
        return None
    draws = sum(getattr(node.target, "__name__", node.target) in ("stochastic_depth", "bernoulli_") for node in run[1:])
    if adding is None or adding.op != "call_function" or adding.kwargs or len(adding.args) != 2 or draws != 1:
        return None
    others = [given for given in adding.args if given is not run[-1] and isinstance(given, fx.Node)]
    leaves_other = adding.target in (operator.add, torch.add) or (
        adding.target is operator.iadd and adding.args[0] is run[-1]
    )
    return others[0] if others and leaves_other else None
