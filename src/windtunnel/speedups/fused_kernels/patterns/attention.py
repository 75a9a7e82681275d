"""nn.MultiheadAttention as self-attention without masks, where nothing reads the attention weights.

PyTorch's own pass copies the tokens to put the sequence first, then the queries, keys and values, and then the output.
Here attention reads them where one product has written them, and writes where the next one reads.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.nodes import is_call
from windtunnel.speedups.fused_kernels.patterns.linear import Projection
from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.fused_kernels.tracing import runs_own_forward, unhooked
from windtunnel.speedups.kernels import attention as short
from windtunnel.speedups.kernels import linear

LAYERS = (nn.MultiheadAttention,)
_INPUTS = "query", "key", "value"
_WITHOUT_MASKS = {"key_padding_mask": None, "attn_mask": None, "is_causal": False}


class SelfAttention(Projection):
    def __init__(self, attention: nn.MultiheadAttention, need_weights: bool, state: FusionState) -> None:
        super().__init__(attention.out_proj, state)
        self.attention, self.need_weights = attention, need_weights

    def takes(self, features: Tensor) -> bool:
        layers = (self.attention.in_proj_weight, self.attention.in_proj_bias), (self.layer.weight, self.layer.bias)
        return all(linear.takes(features, *layer) for layer in layers) and features.dim() == 3

    def fused(self, features: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        attention = self.attention
        inward = attention.in_proj_weight, attention.in_proj_bias
        dropout = attention.dropout if attention.training else 0.0
        if attention.batch_first and not dropout and short.takes(features, *inward, attention.num_heads):
            mixed = short.fused(features, *inward, attention.num_heads, dtype)
            return linear.fused(mixed, self.layer.weight, bias, dtype)
        there, back = ((0, 2, 1, 3), (0, 2, 1, 3)) if attention.batch_first else ((1, 2, 0, 3), (2, 0, 1, 3))
        pieces = linear.in_pieces(features, *inward, dtype, 3)
        query, key, value = (piece.unflatten(2, (attention.num_heads, -1)).permute(there) for piece in pieces)
        mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout)
        return linear.fused(mixed.permute(back).flatten(2), self.layer.weight, bias, dtype)

    def reference(self, features: Tensor) -> Tensor:
        output = self.attention(features, features, features, need_weights=self.need_weights)[0]
        # Dropout draws its mask in the order of memory, so the check needs the kernels' layout.
        return output if self.state.watch is None else output.contiguous()


def rewrite(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        attention: Any = editor.module.get_submodule(node.target) if node.op == "call_module" else None
        if not _is_ordinary(attention) or len(node.args) > len(_INPUTS):
            continue
        given = dict(zip(_INPUTS, node.args, strict=False)) | node.kwargs
        features, need_weights = given.get("query"), given.get("need_weights", True)
        attends_to_itself = isinstance(features, fx.Node) and given.get("key") is given.get("value") is features
        unmasked = all(given.get(name, value) is value for name, value in _WITHOUT_MASKS.items())
        same_dropout = need_weights is False or (need_weights is True and attention.dropout == 0)
        if attends_to_itself and unmasked and same_dropout and all(map(_ignores_weights, node.users)):
            outputs = list(node.users)
            call = editor.replace([node], SelfAttention(attention, need_weights, editor.state), (features,))
            for output in outputs:
                output.replace_all_uses_with(call)
                editor.graph.erase_node(output)


def _is_ordinary(layer: Any) -> bool:
    if type(layer) is not nn.MultiheadAttention or not unhooked(layer) or not runs_own_forward(layer):
        return False
    return layer.in_proj_weight is not None and layer.bias_k is None and not layer.add_zero_attn


def _ignores_weights(user: Any) -> bool:
    return is_call(user, operator.getitem) and (user.args[1] == 0 or not user.users)
