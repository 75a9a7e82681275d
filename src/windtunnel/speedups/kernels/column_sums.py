"""Finishes the gradients of biases and other vectors, of which each program of a backward kernel sums a part.

Atomic additions would save this launch, but their order, and so the result, would change from run to run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = tl.constexpr(256), tl.constexpr(16)


def totals(parts: Tensor) -> Tensor:
    """Return `parts.sum(0)` of a contiguous float32 tensor."""
    sums = torch.empty(parts.shape[1:], dtype=parts.dtype, device=parts.device)
    _add_up[(triton.cdiv(sums.numel(), _COLUMNS.value),)](parts, sums, len(parts), sums.numel(), num_warps=8)
    return sums


@triton.jit(do_not_specialize=("rows",))
def _add_up(parts: tl.tensor, sums: tl.tensor, rows: tl.tensor, width: tl.tensor) -> None:
    column = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for first in range(0, rows, _ROWS):
        row = first + tl.arange(0, _ROWS)[:, None]
        total += tl.load(parts + row * width + column[None, :], (row < rows) & (column[None, :] < width), 0.0)
    tl.store(sums + column, tl.sum(total, 0), column < width)


@triton.jit
def fold_rows(tile: tl.tensor, FOLD: tl.constexpr) -> tl.tensor:
    """Adds up a tile's rows to FOLD of them: as many as the threads load at once, so that no thread needs another."""
    return tl.sum(tl.reshape(tile, (tile.shape[0] // FOLD, FOLD, tile.shape[1])), 0)
