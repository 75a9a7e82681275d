"""A Linear that makes queries, keys and values, and self-attention over them, for short sequences without a mask.

cuDNN's attention is about as fast, but gives three gradients that must then be joined. These kernels read and write
the Linear's own layout, and sum its bias's gradient as they go.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton import cdiv

from windtunnel.speedups.kernels import attention_kernels, column_sums, linear, tiles

_MOST_TOKENS, _DEPTHS = 320, (32, 64)
_OWN, _TILING = 64, {"STEP": 32, "num_warps": 4, "num_stages": 3}


def takes(features: Any, weight: Tensor, bias: Tensor | None, heads: int) -> bool:
    """`features` is (batch, tokens, channels)."""
    return (
        linear.takes(features, weight, bias)
        and features.dim() == 3
        and features.shape[1] <= _MOST_TOKENS
        and len(weight) in (3 * heads * depth for depth in _DEPTHS)
        and tiles.on_hopper(features)
    )


def fused(features: Tensor, weight: Tensor, bias: Tensor | None, heads: int, dtype: torch.dtype) -> Tensor:
    """Return (batch, tokens, the heads' channels side by side)."""
    output = _Attention.apply(linear.as_rows(features, dtype), weight, bias, features.shape[1], heads)
    return output.unflatten(0, features.shape[:2])


def _launch(kernel: Any, packed: Tensor, *others: Tensor, tokens: int, heads: int) -> None:
    depth = packed.shape[1] // (3 * heads)
    programs = len(packed) // tokens * heads * cdiv(tokens, _OWN)
    kernel[(programs,)](packed, *others, depth**-0.5, tokens, heads, depth, _OWN, **_TILING)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, bias: Tensor | None, tokens: int, heads: int) -> Tensor:
        half, context.sizes = weight.to(features.dtype), {"tokens": tokens, "heads": heads}
        packed = linear.product(features, half, bias)
        output = packed.new_empty((len(packed), len(weight) // 3))
        log_sums = packed.new_empty(len(packed) // tokens * heads * cdiv(tokens, _OWN) * _OWN, dtype=torch.float32)
        _launch(attention_kernels.attend, packed, output, log_sums, **context.sizes)
        context.save_for_backward(features, half, packed, output, log_sums)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        (features, half, packed, output, log_sums), sizes = context.saved_tensors, context.sizes
        parts = len(packed) // sizes["tokens"] * cdiv(sizes["tokens"], _OWN)
        of_packed, sums = torch.empty_like(packed), log_sums.new_empty((parts, len(half)))
        shared = log_sums, of_output.contiguous(), torch.empty_like(log_sums), of_packed, sums
        _launch(attention_kernels.query_gradient, packed, output, *shared, **sizes)
        _launch(attention_kernels.key_and_value_gradients, packed, *shared, **sizes)
        wanted = context.needs_input_grad
        of_weight = linear.weight_gradient(of_packed, features) if wanted[1] else None
        of_bias = column_sums.totals(sums) if wanted[2] else None
        return torch.mm(of_packed, half) if wanted[0] else None, of_weight, of_bias, None, None
