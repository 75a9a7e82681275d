"""A Linear, alone or with the cut of its output into queries, keys and values."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from windtunnel.speedups.fused_kernels.editor import Editor, follower, only_consumer
from windtunnel.speedups.fused_kernels.nodes import is_call, layer_norms, permutes, reads_shape, sizes_given
from windtunnel.speedups.fused_kernels.state import FusionState, half_dtype
from windtunnel.speedups.kernels import linear

LAYERS = (nn.Linear,)
_LARGE = 2**22  # weights: from here on it pays not to cast their gradient, even for a classifier's few rows
_HEADS_FIRST = 2, 0, 3, 1, 4


class Unbiased(NamedTuple):
    """A product and the bias that is still to be added to it."""

    product: Tensor
    bias: Tensor

    def added(self) -> Tensor:
        return self.product + self.bias.to(self.product.dtype)


class Projection(nn.Module):
    """Layers that end in the Linear `layer`, and that cast their input to half precision under autocast.

    With `leaves_bias`, the kernel's result is `Unbiased`. The residual addition that follows then adds the bias, and
    sums its gradient in a pass that it makes anyway.
    """

    def __init__(self, layer: nn.Linear, state: FusionState) -> None:
        super().__init__()
        self.layer, self.state, self.leaves_bias = layer, state, False

    def takes(self, features: Tensor) -> bool:
        raise NotImplementedError

    def fused(self, features: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def reference(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor | Unbiased:
        if not (self.state.kernels and self.takes(features)) or (dtype := half_dtype(features)) is None:
            return self.state.watched(self.layer, self.reference(features))
        self.state.ran.update(part for part in self.modules() if isinstance(part, nn.Linear))
        if not self.leaves_bias or self.layer.bias is None:
            return self.state.watched(self.layer, self.fused(features, self.layer.bias, dtype))
        output = Unbiased(self.fused(features, None, dtype), self.layer.bias)
        if self.state.watch is not None:
            self.state.watched(self.layer, output.added())
        return output


class LinearLayer(Projection):
    def takes(self, features: Tensor) -> bool:
        return linear.takes(features, self.layer.weight, self.layer.bias)

    def fused(self, features: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return linear.fused(features, self.layer.weight, bias, dtype)

    def reference(self, features: Tensor) -> Tensor:
        return self.layer(features)


class SplitLinear(nn.Module):
    """A Linear on (batch, tokens, channels), and `cut`, which makes equal pieces of its output's channels.

    With a `shape`, that is `reshape(batch, tokens, pieces, heads, -1).permute(2, 0, 3, 1, 4)`.
    """

    def __init__(self, layer: nn.Linear, pieces: int, cut: Callable[..., Any], state: FusionState) -> None:
        super().__init__()
        self.layer, self.pieces, self.cut, self.state = layer, pieces, cut, state

    def forward(self, features: Tensor, *shape: int) -> tuple[Tensor, ...]:
        weight, bias = self.layer.weight, self.layer.bias
        takes = self.state.kernels and linear.takes(features, weight, bias) and features.dim() == 3
        if takes and shape[:2] in ((), features.shape[:2]) and (dtype := half_dtype(features)):
            self.state.ran.add(self.layer)
            pieces = linear.in_pieces(features, weight, bias, dtype, self.pieces)
            if shape:
                pieces = [piece.view(*shape[:2], *shape[3:]).transpose(1, 2) for piece in pieces]
        else:
            pieces = self.cut(self.layer(features), *shape)
        for piece in pieces:
            self.state.watched(self.layer, piece)
        return tuple(pieces)


def rewrite(editor: Editor) -> None:
    in_transformer = bool(layer_norms(editor.graph))
    for node in editor.calls(nn.Linear):
        layer = editor.layer(node, nn.Linear)
        worthwhile = in_transformer or layer.weight.numel() >= _LARGE
        if worthwhile and not (_fuse_split(editor, node, layer) or _fuse_heads(editor, node, layer)):
            editor.replace([node], LinearLayer(layer, editor.state), node.args)


def _fuse_split(editor: Editor, node: fx.Node, layer: nn.Linear) -> bool:
    """`linear(x).chunk(3, dim=-1)` or `.split(width, dim=2)`."""
    cutting: Any = follower(node)
    if not is_call(cutting, "chunk", "split") or len(given := (*cutting.args[1:], *cutting.kwargs.values())) != 2:
        return False
    (amount, dim), width = given, layer.out_features
    if len(cutting.args) < 2 or type(amount) is not int or amount < 1 or dim not in (2, -1) or width % amount:
        return False
    pieces = amount if cutting.target == "chunk" else width // amount
    if not 1 < pieces <= linear.MOST_PIECES:
        return False
    cut = operator.methodcaller(cutting.target, amount, dim)
    editor.replace([node, cutting], SplitLinear(layer, pieces, cut, editor.state), node.args)
    return True


def _fuse_heads(editor: Editor, node: fx.Node, layer: nn.Linear) -> bool:
    """`linear(x).reshape(batch, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4)`, which is then unbound or indexed."""
    reshaping: Any = only_consumer(node)
    if not is_call(reshaping, "reshape", "view") or not permutes(moving := follower(reshaping), _HEADS_FIRST):
        return False
    assert moving is not None
    run, shape, between = [node, reshaping, moving], sizes_given(reshaping), node.next
    while is_call(between, operator.floordiv, operator.getitem) or reads_shape(between):
        between = between.next
    if between is not reshaping or len(shape) != 5 or shape[2] not in range(2, linear.MOST_PIECES + 1):
        return False
    unbinding: Any = follower(moving)
    if is_call(unbinding, "unbind") and (*unbinding.args[1:], *unbinding.kwargs.values()) in ((), (0,)):
        run.append(unbinding)
    elif not all(is_call(user, operator.getitem) and type(user.args[1]) is int for user in moving.users):
        return False
    editor.replace(run, SplitLinear(layer, shape[2], _cut_into_heads, editor.state), (*node.args, *shape))
    return True


def _cut_into_heads(output: Tensor, *shape: int) -> tuple[Tensor, ...]:
    return output.reshape(shape).permute(_HEADS_FIRST).unbind()
