"""Linear, activation, Linear under autocast.

The hidden layer is the widest tensor of a transformer. Its bias, its activation and the bias's gradient take one pass
in each direction, or none where they are the epilogue of a matrix product.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from windtunnel.speedups.kernels import column_sums, linear, mlp_kernels, tiles
from windtunnel.speedups.kernels.activation import Activation

_ROWS, _PROGRAMS = 32, 8
_PRODUCT = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}
_MOST_INPUTS = 384  # with more, cuBLAS's product and a separate pass are faster than our product


def takes(features: Any, first: nn.Linear, second: nn.Linear) -> bool:
    if not linear.takes(features, first.weight, first.bias):
        return False
    return linear.takes_weights(features, len(first.weight), second.weight, second.bias)


def fused(
    features: Tensor, first: nn.Linear, activation: Activation, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`weight` and `bias` are the second Linear's."""
    output = _Mlp.apply(linear.as_rows(features, dtype), first.weight, first.bias, weight, bias, activation)
    return linear.shaped_like(features, output)


def _in_epilogue(narrow: Tensor, width: int) -> bool:
    """Return whether to use our product. It needs Hopper's copy engine, whose rows start at multiples of 16 bytes."""
    aligned = narrow.shape[1] % 8 == width % 8 == narrow.data_ptr() % 16 == 0
    return tiles.on_hopper(narrow) and aligned and narrow.shape[1] <= _MOST_INPUTS


def _tiled(matrix: Tensor, *sides: str) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, [_PRODUCT[side] for side in sides])


def _hidden(features: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> tuple[Tensor, Tensor]:
    """Return the product without its bias, and the activation."""
    (rows, depth), width = features.shape, len(weight)
    hidden = features.new_empty((rows, width))
    if _in_epilogue(features, width):
        product = torch.empty_like(hidden)
        mlp_kernels.multiply_and_activate[(cdiv(rows, _PRODUCT["ROWS"]) * cdiv(width, _PRODUCT["COLUMNS"]),)](
            *(_tiled(features, "ROWS", "DEPTH"), _tiled(weight, "COLUMNS", "DEPTH"), bias),
            *(_tiled(product, "ROWS", "COLUMNS"), _tiled(hidden, "ROWS", "COLUMNS"), depth, width, activation),
            **_PRODUCT,
        )
    else:
        product = torch.mm(features, weight.T)
        grid = (cdiv(rows, _ROWS) * tiles.channel_blocks(width),)
        mlp_kernels.activate[grid](product, bias, hidden, rows, width, activation, _ROWS)
    return product, hidden


def _hidden_gradient(
    of_output: Tensor, weight: Tensor, product: Tensor, bias: Tensor | None, activation: Activation
) -> tuple[Tensor, Tensor]:
    """Return the gradient before the activation, and partial sums of its columns."""
    (rows, depth), width = of_output.shape, product.shape[1]
    if _in_epilogue(of_output, width):
        gradient = torch.empty_like(product)
        sums = product.new_empty((cdiv(rows, _PRODUCT["ROWS"]), width), dtype=torch.float32)
        mlp_kernels.multiply_by_slope[(len(sums) * cdiv(width, _PRODUCT["COLUMNS"]),)](
            *(_tiled(of_output, "ROWS", "DEPTH"), _tiled(weight, "DEPTH", "COLUMNS"), bias),
            *(_tiled(product, "ROWS", "COLUMNS"), _tiled(gradient, "ROWS", "COLUMNS"), sums, depth, width, activation),
            **_PRODUCT,
        )
    else:
        gradient, blocks = torch.mm(of_output, weight), tiles.channel_blocks(width)
        parts = min(cdiv(_PROGRAMS * tiles.multiprocessors(product.device), blocks), cdiv(rows, _ROWS))
        sums = product.new_empty((parts, width), dtype=torch.float32)
        mlp_kernels.apply_slope[(parts * blocks,)](gradient, product, bias, sums, rows, parts, width, activation, _ROWS)
    return gradient, sums


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        features: Tensor,
        first: Tensor,
        bias: Tensor | None,
        second: Tensor,
        second_bias: Tensor | None,
        activation: Activation,
    ) -> Tensor:
        first, second = (linear.as_rows(weight, features.dtype) for weight in (first, second))
        product, hidden = _hidden(features, first, bias, activation)
        context.save_for_backward(features, first, bias, second, product, hidden)
        context.activation = activation
        return linear.product(hidden, second, second_bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        (features, first, bias, second, product, hidden), wanted = context.saved_tensors, context.needs_input_grad
        of_output = of_output.contiguous()
        of_second = linear.weight_gradient(of_output, hidden) if wanted[3] else None
        of_second_bias = linear.bias_gradient(of_output) if wanted[4] else None
        if not any(wanted[:3]):
            return None, None, None, of_second, of_second_bias, None
        gradient, sums = _hidden_gradient(of_output, second, product, bias, context.activation)
        of_first = linear.weight_gradient(gradient, features) if wanted[1] else None
        of_bias = column_sums.totals(sums) if wanted[2] else None
        return torch.mm(gradient, first) if wanted[0] else None, of_first, of_bias, of_second, of_second_bias, None
