"""A residual addition and the LayerNorm after it as one operation, on rows of channels. Every part is optional.

    stream = residual + (branch + bias) * scale * noise
    normalised = layer_norm(stream)

Each direction reads and writes each tensor once, and the backward pass also sums the gradients of all four vectors.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton import cdiv, next_power_of_2

from windtunnel.speedups.kernels import column_sums, layer_norm_kernels, operands, tiles

MOST_CHANNELS = 4096  # a program holds a whole row in its registers
_COLUMNS = 128  # of a tile, where no LayerNorm needs whole rows
_PER_THREAD, _WARPS = 16, 4
_PROGRAMS = 4  # of the backward pass, for each multiprocessor


class Branch(NamedTuple):
    """What is added to the residual."""

    values: Tensor
    bias: Tensor | None  # that the Linear has left out
    scale: Tensor | None  # layer scale
    noise: Tensor | None  # stochastic depth: a factor for each index of the first dimension
    dtype: torch.dtype  # of the sum


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float


def takes(features: Any, *vectors: Tensor | None) -> bool:
    """Return whether the last dimension holds channels that the kernels take, with one float32 of each vector."""
    if not operands.is_rows(features) or features.shape[-1] > MOST_CHANNELS:
        return False
    return all(operands.is_vector(vector, features.shape[-1], features) for vector in vectors)


def fused(residual: Tensor, branch: Branch | None, norm: Norm | None, dtype: torch.dtype | None) -> tuple[Tensor, Any]:
    """Return the stream, and in `dtype` its LayerNorm. Without a `norm` that is a plain cast, or None without `dtype`.

    Without a `branch` the stream is an alias of `residual`. Give it to the next addition, whose gradient then reaches
    the backward kernel, so that no other kernel has to add the two.
    """
    values, *factors, stream_dtype = branch or (None, None, None, None, residual.dtype)
    return _AddNorm.apply(
        residual.contiguous(), _dense(values), *factors, *(norm or (None, None, None)), stream_dtype, dtype
    )


def _dense(tensor: Any) -> Any:
    return None if tensor is None else tensor.contiguous()


def _tiling(width: int, whole_rows: bool, *dtypes: torch.dtype | None) -> dict[str, int]:
    """A thread reads a GROUP of channels at once. It is 16 bytes of the widest dtype, so that all tensors agree."""
    group = math.gcd(width, 4 if torch.float32 in dtypes else 8)
    columns = max(next_power_of_2(width), 32) if whole_rows else _COLUMNS
    warps = max(_WARPS, columns // (32 * _PER_THREAD))
    rows = max(32 * warps * _PER_THREAD // columns, 1)
    return {"groups": width // group, "GROUP": group, "ROWS": rows, "COLUMNS": columns, "num_warps": warps}


def _noise(noise: Tensor | None, rows: int, like: Tensor) -> tuple[Tensor, int]:
    """Return the factors and the rows that share each. No rows means no noise, which spares a compilation."""
    return (like.new_empty(1, dtype=torch.float32), 0) if noise is None else (noise.float(), rows // noise.numel())


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        residual: Tensor,
        branch: Tensor | None,
        branch_bias: Tensor | None,
        scale: Tensor | None,
        noise: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float | None,
        stream_dtype: torch.dtype,
        dtype: torch.dtype | None,
    ) -> tuple[Tensor, Tensor | None]:
        width, normalises = residual.shape[-1], eps is not None
        rows, tiling = residual.numel() // width, _tiling(width, normalises, residual.dtype, stream_dtype, dtype)
        stream = residual.detach() if branch is None else torch.empty_like(residual, dtype=stream_dtype)
        output = None if dtype is None else torch.empty_like(residual, dtype=dtype)
        statistics = residual.new_empty((rows, 2), dtype=torch.float32) if normalises else None
        noise, sharing = _noise(noise, rows, residual)
        layer_norm_kernels.add_and_normalise[(cdiv(rows, tiling["ROWS"]) * cdiv(width, tiling["COLUMNS"]),)](
            *(residual, branch, branch_bias, scale, noise, weight, bias, stream, output, statistics),
            *(float(eps or 0), rows, sharing),
            **tiling,
        )
        scaled = None if scale is None else branch
        context.save_for_backward(stream if normalises else None, statistics, weight, scaled, branch_bias, scale, noise)
        context.set_materialize_grads(False)
        context.facts = residual.dtype, None if branch is None else branch.dtype, sharing
        context.summed = [vector is not None for vector in (branch_bias, scale, weight, bias)]
        return stream, output

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_stream: Tensor | None, of_output: Tensor | None) -> tuple[Tensor | None, ...]:
        if (like := of_output if of_stream is None else of_stream) is None:
            return (None,) * 10
        stream, statistics, weight, scaled, branch_bias, scale, noise = context.saved_tensors
        (residual_dtype, branch_dtype, sharing), summed = context.facts, context.summed
        if of_output is None:
            statistics, summed = None, [*summed[:2], False, False]
        of_stream, of_output = _dense(of_stream), _dense(of_output)
        width = like.shape[-1]
        rows, tiling = like.numel() // width, _tiling(width, statistics is not None, residual_dtype, like.dtype)
        passes_on = of_output is None and like.dtype == residual_dtype  # the residual's gradient is the stream's
        of_residual = None if passes_on else like.new_empty(like.shape, dtype=residual_dtype)
        of_branch = None if branch_dtype is None else like.new_empty(like.shape, dtype=branch_dtype)
        blocks = cdiv(width, tiling["COLUMNS"])
        parts = min(cdiv(_PROGRAMS * tiles.multiprocessors(like.device), blocks), cdiv(rows, tiling["ROWS"]))
        sums = like.new_empty((parts, sum(summed), width), dtype=torch.float32)
        fold = max(32 * tiling["num_warps"] * tiling["GROUP"] // tiling["COLUMNS"], 1)
        slots = iter(sums.unbind(1))
        layer_norm_kernels.gradients[(parts * blocks,)](
            *(of_stream, of_output, stream, statistics, weight, scaled, branch_bias, scale, noise),
            *(of_residual, of_branch, *(next(slots) if wanted else None for wanted in summed)),
            *(rows, sharing, parts, sum(summed) * tiling["groups"]),
            FOLD=fold,
            **tiling,
        )
        totals = iter(column_sums.totals(sums) if any(summed) else ())
        of_bias, of_scale, *of_norm = (next(totals) if wanted else None for wanted in summed)
        return of_stream if passes_on else of_residual, of_branch, of_bias, of_scale, None, *of_norm, None, None, None
