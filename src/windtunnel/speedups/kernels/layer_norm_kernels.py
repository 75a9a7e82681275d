"""The two kernels of `layer_norm`. A pointer that is None leaves its part out when the kernel is compiled."""

import triton
import triton.language as tl

from windtunnel.speedups.kernels.column_sums import fold_rows

_SIZES = ("rows", "sharing", "parts", "groups", "part_groups")


@triton.jit
def _own_columns(width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """This program's number among those with its columns, and those columns."""
    blocks = tl.cdiv(width, COLUMNS)
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _each_row(vector: tl.tensor, column: tl.tensor, width: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Loads a vector in the shape of a tile, so that each thread gets its own columns without shared memory."""
    column = tl.broadcast_to(column[None, :], (ROWS, column.shape[0]))
    return tl.load(vector + column, column < width, 0.0)


@triton.jit
def _row_factors(noise: tl.tensor, row: tl.tensor, rows: tl.tensor, sharing: tl.tensor) -> tl.tensor:
    return tl.load(noise + row // tl.maximum(sharing, 1), (row < rows) & (sharing > 0), 1.0)


@triton.jit(do_not_specialize=_SIZES)
def add_and_normalise(
    residual: tl.tensor,
    branch: tl.tensor,
    branch_bias: tl.tensor,
    scale: tl.tensor,
    noise: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    stream: tl.tensor,
    output: tl.tensor,
    statistics: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    sharing: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    width = groups * GROUP
    tile, column = _own_columns(width, COLUMNS)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    inside, at = (row < rows) & (column[None, :] < width), row * width + column[None, :]
    values = tl.load(residual + at, inside, 0.0).to(tl.float32)
    if branch is not None:
        added = tl.load(branch + at, inside, 0.0).to(tl.float32)
        if branch_bias is not None:
            added += _each_row(branch_bias, column, width, ROWS)
        if scale is not None:
            added *= _each_row(scale, column, width, ROWS)
        rounded = (values + added * _row_factors(noise, row, rows, sharing)).to(stream.dtype.element_ty)
        tl.store(stream + at, rounded, inside)
        values = rounded.to(tl.float32)
    if statistics is not None:
        share = 1.0 / width
        mean = tl.sum(values, 1, keep_dims=True) * share
        values = tl.where(inside, values - mean, 0.0)
        inverse = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * share + eps)
        tl.store(statistics + 2 * row, mean, row < rows)
        tl.store(statistics + 2 * row + 1, inverse, row < rows)
        values *= inverse
        if weight is not None:
            values *= _each_row(weight, column, width, ROWS)
        if bias is not None:
            values += _each_row(bias, column, width, ROWS)
    if output is not None:
        tl.store(output + at, values, inside)


@triton.jit(do_not_specialize=_SIZES)
def gradients(
    of_stream: tl.tensor,
    of_output: tl.tensor,
    stream: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    branch: tl.tensor,
    branch_bias: tl.tensor,
    scale: tl.tensor,
    noise: tl.tensor,
    of_residual: tl.tensor,
    of_branch: tl.tensor,
    of_branch_bias: tl.tensor,
    of_scale: tl.tensor,
    of_weight: tl.tensor,
    of_bias: tl.tensor,
    rows: tl.tensor,
    sharing: tl.tensor,
    parts: tl.tensor,
    part_groups: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FOLD: tl.constexpr,
) -> None:
    """Each of `parts` programs writes its share of the four vectors' gradients."""
    width = groups * GROUP
    part, column = _own_columns(width, COLUMNS)
    added_sum, scale_sum = tl.zeros((FOLD, COLUMNS), tl.float32), tl.zeros((FOLD, COLUMNS), tl.float32)
    weight_sum, bias_sum = tl.zeros((FOLD, COLUMNS), tl.float32), tl.zeros((FOLD, COLUMNS), tl.float32)
    weights, scales, share = 1.0, 1.0, 1.0 / width
    if weight is not None:
        weights = _each_row(weight, column, width, ROWS)
    if scale is not None:
        scales = _each_row(scale, column, width, ROWS)
    for tile in range(part, tl.cdiv(rows, ROWS), parts):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        inside, at = (row < rows) & (column[None, :] < width), row * width + column[None, :]
        # All loads come first, as none is moved across the barrier of a sum.
        gradient = tl.zeros((ROWS, COLUMNS), tl.float32)
        if of_stream is not None:
            gradient = tl.load(of_stream + at, inside, 0.0).to(tl.float32)
        if of_branch is not None:
            factors = _row_factors(noise, row, rows, sharing)
        if scale is not None:
            unscaled = tl.load(branch + at, inside, 0.0)
        if of_output is not None:
            arriving = tl.load(of_output + at, inside, 0.0).to(tl.float32)
            if statistics is not None:
                inverse = tl.load(statistics + 2 * row + 1, row < rows, 0.0)
                mean = tl.load(statistics + 2 * row, row < rows, 0.0)
                normalised = (tl.load(stream + at, inside, 0.0).to(tl.float32) - mean) * inverse
                weight_sum += fold_rows(arriving * normalised, FOLD)
                bias_sum += fold_rows(arriving, FOLD)
                arriving *= weights
                along = tl.sum(arriving * normalised, 1, keep_dims=True) * share
                arriving = (arriving - tl.sum(arriving, 1, keep_dims=True) * share - normalised * along) * inverse
            gradient += arriving
        if of_residual is not None:
            tl.store(of_residual + at, gradient, inside)
        if of_branch is not None:
            gradient *= factors
            added_sum += fold_rows(gradient, FOLD)
            if scale is not None:
                scale_sum += fold_rows(gradient * unscaled.to(tl.float32), FOLD)
            tl.store(of_branch + at, gradient * scales, inside)
    first = part * part_groups * GROUP
    if of_branch_bias is not None:
        if scale is not None:
            scale_sum += added_sum * _each_row(branch_bias, column, width, FOLD)
            added_sum *= _each_row(scale, column, width, FOLD)
        _store_part(of_branch_bias + first, added_sum, column, width)
    if of_scale is not None:
        _store_part(of_scale + first, scale_sum, column, width)
    if of_weight is not None:
        _store_part(of_weight + first, weight_sum, column, width)
    if of_bias is not None:
        _store_part(of_bias + first, bias_sum, column, width)


@triton.jit
def _store_part(target: tl.tensor, folded: tl.tensor, column: tl.tensor, width: tl.tensor) -> None:
    tl.store(target + column, tl.sum(folded, 0), column < width)
