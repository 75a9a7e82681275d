"""Concatenation along the channels: with the BatchNorm that follows it, or with its pieces' biases and ReLUs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from windtunnel.speedups.fused_kernels.editor import Editor, follower, only_consumer
from windtunnel.speedups.fused_kernels.patterns.convolution import Convolution
from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.kernels import concat, norm
from windtunnel.speedups.kernels.activation import Activation
from windtunnel.speedups.kernels.concat_norm import Concatenation

LAYERS = (nn.BatchNorm2d, nn.Conv2d)


class ConcatNormLayer(nn.Module):
    def __init__(self, layer: nn.BatchNorm2d, activation: Activation, state: FusionState) -> None:
        super().__init__()
        self.layer, self.activation, self.state = layer, activation, state

    def forward(self, pieces: Sequence[Tensor], shared: Concatenation) -> Tensor:
        if not (self.state.kernels and shared.takes(pieces, self.layer)):
            output = norm.reference(torch.cat(list(pieces), 1), self.layer, None, self.activation, False)
            return self.state.watched(self.layer, output)
        self.state.ran.add(self.layer)
        return self.state.watched(self.layer, shared.normalised(pieces, self.layer, self.activation))


class Branch(Convolution):
    """A convolution whose bias and ReLU are left to the `ConcatLayer` that reads it, if that may run its kernel."""

    def forward(self, features: Tensor) -> Tensor:
        return self.without_bias(features) if self.state.kernels else functional.relu(self.layer(features))


class ConcatLayer(nn.Module):
    def __init__(self, owner: nn.Module, branches: list[nn.Conv2d | None], state: FusionState) -> None:
        """`owner` is the module that concatenates. `branches` has the convolution of each piece that is a `Branch`."""
        super().__init__()
        self.owner, self.branches, self.state = owner, branches, state

    def forward(self, pieces: Sequence[Tensor]) -> Tensor:
        biases = [None if layer is None or not self.state.kernels else layer.bias for layer in self.branches]
        if not (self.state.kernels and concat.takes(pieces, biases)):
            return self.state.watched(self.owner, concat.reference(pieces, biases))
        self.state.ran.add(self.owner)
        return self.state.watched(self.owner, concat.fused(pieces, biases))


def rewrite(editor: Editor) -> None:
    growing: list[tuple[list[fx.Node], fx.Node]] = []  # each shared concatenation, after its latest pieces
    for node in list(editor.graph.nodes):
        if not (pieces := _pieces(node)):
            continue
        if (layer := editor.layer(follower(node), nn.BatchNorm2d)) is not None:
            run = [node, node.next]
            fused = ConcatNormLayer(layer, editor.take_activation(run), editor.state)
            editor.replace(run, fused, (pieces, _shared(growing, node, layer.num_features)))
        elif sum(isinstance(part, nn.Conv2d) for part in node.meta["owner"].modules()) > 1:  # it may join images
            branches = [_take_branch(editor, piece, node) for piece in pieces]
            editor.replace([node], ConcatLayer(node.meta["owner"], branches, editor.state), (_pieces(node),))


def _pieces(node: Any) -> list[fx.Node]:
    """Return what the node concatenates along dimension 1, or nothing if it does something else."""
    if node.op != "call_function" or node.target not in (torch.cat, torch.concat) or not node.args:
        return []
    pieces, along_channels = node.args[0], (node.args[1:], node.kwargs) in (((1,), {}), ((), {"dim": 1}))
    return list(pieces) if along_channels and isinstance(pieces, list | tuple) else []


def _shared(growing: list[tuple[list[fx.Node], fx.Node]], node: fx.Node, channels: int) -> fx.Node:
    """Return the node that makes this one's `Concatenation`: that of an earlier one which it extends, or a new one."""
    pieces = _pieces(node)
    for earlier, shared in growing:
        if earlier == pieces[: len(earlier)]:
            earlier[:], shared.args = pieces, (max(channels, *shared.args),)  # type: ignore[type-var]
            return shared
    with node.graph.inserting_before(node):
        growing.append((pieces, node.graph.call_function(Concatenation, (channels,))))
    return growing[-1][1]


def _take_branch(editor: Editor, piece: fx.Node, joining: fx.Node) -> nn.Conv2d | None:
    """If the piece is a ReLU of a convolution with a bias, and has no other reader, replace the two with a `Branch`."""
    layer, run = editor.layer(piece.prev, nn.Conv2d), [piece.prev]
    if layer is None or layer.bias is None or only_consumer(piece) is not joining or _pieces(joining).count(piece) > 1:
        return None
    if editor.take_activation(run) != "relu":
        return None
    editor.replace(run, Branch(layer, editor.state), run[0].args)
    return layer
