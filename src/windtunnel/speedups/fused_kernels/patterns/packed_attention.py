"""A Linear that is cut into heads, and `scaled_dot_product_attention` of them without a mask or dropout."""

import operator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from windtunnel.speedups.fused_kernels.editor import Editor, only_consumer
from windtunnel.speedups.fused_kernels.nodes import is_call
from windtunnel.speedups.fused_kernels.patterns.linear import SplitLinear
from windtunnel.speedups.fused_kernels.state import half_dtype
from windtunnel.speedups.kernels import attention

LAYERS = (nn.Linear,)
_PLAIN = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None}


class PackedAttention(nn.Module):
    def __init__(self, split: SplitLinear) -> None:
        super().__init__()
        self.split, self.state = split, split.state

    def forward(self, features: Tensor, *shape: int) -> Tensor:
        layer, heads = self.split.layer, shape[3]
        takes = attention.takes(features, layer.weight, layer.bias, heads) and shape[:2] == features.shape[:2]
        if not takes or (dtype := half_dtype(features)) is None:
            return functional.scaled_dot_product_attention(*self.split(features, *shape))
        if not self.state.kernels:
            pieces = self.split.cut(layer(features), *shape)
            return self.state.watched(layer, functional.scaled_dot_product_attention(*pieces))
        self.state.ran.add(layer)
        mixed = attention.fused(features, layer.weight, layer.bias, heads, dtype)
        return self.state.watched(layer, mixed.unflatten(2, shape[3:]).transpose(1, 2))


def rewrite(editor: Editor) -> None:
    for node in editor.calls(SplitLinear):
        split, pieces = editor.layer(node, SplitLinear), list(node.users)
        if len(node.args) == 1 or not split.pieces == len(pieces) == 3:
            continue
        attending: Any = pieces[-1].next
        if not is_call(attending, functional.scaled_dot_product_attention) or list(attending.args) != pieces:
            continue
        in_order = all(
            is_call(piece, operator.getitem) and piece.args[1] == place and only_consumer(piece) is attending
            for place, piece in enumerate(pieces)
        )
        plain = all(name in _PLAIN and value == _PLAIN[name] for name, value in attending.kwargs.items())
        if in_order and plain and node.next.next.next.next is attending:
            editor.replace([node, *pieces, attending], PackedAttention(split), node.args)
