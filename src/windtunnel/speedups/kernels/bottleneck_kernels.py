"""The kernels of `bottleneck`. Its input has `inputs` channels, and its output `filters`."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(128)  # of filters. ReLU's signs are stored block by block, with one bit for each output
_WORDS = tl.constexpr(BLOCK.value // 8)


@triton.jit
def _signs_at(signs: tl.tensor, block: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return signs + (block * rows + row) * _WORDS + tl.arange(0, _WORDS)[None, :]


@triton.jit(do_not_specialize=("rows",))
def sum_products(
    left: tl.tensor,
    also: tl.tensor,
    signs: tl.tensor,
    inner: tl.tensor,
    right: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    filters: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each part's share of the transposed `left` times `right`, followed by its share of the sums of `left`'s columns.

    With `inner`, `left` is a gradient. It first gets `also` added and goes back through the ReLU, and is stored there.
    """
    term = tl.program_id(0) * RIGHT + tl.arange(0, RIGHT)[None, :]
    column, first = tl.program_id(1) * LEFT + tl.arange(0, LEFT), tl.program_id(0) == 0
    products, totals = tl.zeros((LEFT, RIGHT), tl.float32), tl.zeros((LEFT, 16), tl.float32)
    ones, tiles = tl.full((ROWS, 16), 1.0, tl.float32).to(left.dtype.element_ty), tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(2), tiles, tl.num_programs(2), num_stages=STAGES):
        # From the end, which the layer before has just left in the cache.
        row = (tiles - 1 - tile) * ROWS + tl.arange(0, ROWS)[:, None]
        at = row * filters + column[None, :]
        values = tl.load(left + at, row < rows, 0.0)
        if also is not None:
            values = (values.to(tl.float32) + tl.load(also + at, row < rows, 0.0).to(tl.float32)).to(values.dtype)
        if signs is not None:
            words = tl.load(_signs_at(signs, tl.program_id(1), row, rows), row < rows, 0).to(tl.int32)
            passes = tl.reshape(words[:, :, None] & (1 << tl.arange(0, 8))[None, None, :], (ROWS, LEFT)) != 0
            values = tl.where(passes, values, tl.zeros_like(values))
        if inner is not None:
            tl.store(inner + at, values, (row < rows) & first)
        products = tl.dot(tl.trans(values), tl.load(right + row * inputs + term, row < rows, 0.0), products)
        totals = tl.dot(tl.trans(values), ones, totals)
    own = sums + tl.program_id(2) * filters * (inputs + 1)
    tl.store(own + column[:, None] * inputs + term, products)
    tl.store(own + filters * inputs + column, tl.sum(totals, 1) / 16, first)


@triton.jit(do_not_specialize=("rows",))
def derive_statistics(
    moments: tl.tensor,
    weights: tl.tensor,
    half_weights: tl.tensor,
    covariances: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    running_means: tl.tensor,
    running_variances: tl.tensor,
    batches: tl.tensor,
    momentum: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    FILTERS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """The output's statistics, from the input's `moments`. `covariances` gets those of each output with each input."""
    HALF: tl.constexpr = half_weights.dtype.element_ty
    channel = tl.program_id(0) * FILTERS + tl.arange(0, FILTERS)
    own, totals = channel[:, None] * inputs, moments + inputs * inputs
    mean, variance = tl.zeros((FILTERS,), tl.float32), tl.zeros((FILTERS,), tl.float32)
    for start in range(0, inputs, TERMS):
        term = start + tl.arange(0, TERMS)[None, :]
        input_mean, covariance = tl.load(totals + term) / rows, tl.zeros((FILTERS, TERMS), tl.float32)
        for other_start in range(0, inputs, TERMS):
            other = other_start + tl.arange(0, TERMS)
            among_inputs = (
                tl.load(moments + other[:, None] * inputs + term) - tl.load(totals + other[:, None]) * input_mean
            )
            factors = tl.load(weights + own + other[None, :]).to(HALF).to(tl.float32)
            covariance = tl.dot(factors, among_inputs, covariance, input_precision="tf32x3")
        covariance /= rows
        weight = tl.load(weights + own + term).to(HALF)
        tl.store(half_weights + own + term, weight)
        tl.store(covariances + own + term, covariance)
        mean += tl.sum(weight.to(tl.float32) * input_mean, 1)
        variance += tl.sum(weight.to(tl.float32) * covariance, 1)
    variance = tl.where(variance < 0, 0.0, variance)
    old_mean, old_variance = tl.load(running_means + channel), tl.load(running_variances + channel)
    seen = tl.load(batches, tl.program_id(0) == 0, 0)
    tl.debug_barrier()  # several threads hold a copy of each value, and all must have read it before one replaces it
    tl.store(means + channel, mean)
    tl.store(variances + channel, variance)
    tl.store(running_means + channel, (1 - momentum) * old_mean + momentum * mean)
    tl.store(running_variances + channel, (1 - momentum) * old_variance + momentum * variance * rows / (rows - 1))
    tl.store(batches, seen + 1, tl.program_id(0) == 0)


@triton.jit(do_not_specialize=("rows",))
def conv_norm(
    features: tl.tensor,
    half_weights: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    signs: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    filters: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The convolution, BatchNorm, the addition, and with `signs` a ReLU. A program keeps one block of filters."""
    block, term = tl.program_id(0), tl.arange(0, TERMS)
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    own_filters = tl.load(half_weights + column * inputs + term[:, None], term[:, None] < inputs, 0.0)
    scale = tl.load(weights + column) * tl.rsqrt(tl.load(variances + column) + eps)
    shift = tl.load(biases + column) - tl.load(means + column) * scale
    # A product packs the signs, as a sum along the rows would move the whole tile between threads.
    place = tl.arange(0, BLOCK)[:, None]
    bits = tl.where(place // 8 == tl.arange(0, _WORDS)[None, :], 1 << place % 8, 0).to(tl.float16)
    for tile in tl.range(tl.program_id(1), tl.cdiv(rows, ROWS), tl.num_programs(1), num_stages=STAGES):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        values = tl.load(features + row * inputs + term[None, :], (row < rows) & (term[None, :] < inputs), 0.0)
        at, z = row * filters + column, tl.dot(values, own_filters) * scale + shift
        if residual is not None:
            z += tl.load(residual + at, row < rows, 0.0).to(tl.float32)
        if signs is not None:
            z = tl.where(z < 0, 0.0, z)
            words = tl.dot(tl.where(z <= 0, 0.0, 1.0).to(tl.float16), bits)
            tl.store(_signs_at(signs, block, row, rows), words.to(tl.int32), row < rows)
        tl.store(output + at, z, row < rows)


@triton.jit(do_not_specialize=("rows",))
def derive_gradients(
    products: tl.tensor,
    moments: tl.tensor,
    half_weights: tl.tensor,
    covariances: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    weights: tl.tensor,
    of_filters: tl.tensor,
    of_weights: tl.tensor,
    of_biases: tl.tensor,
    direct: tl.tensor,
    through_statistics: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    TERMS: tl.constexpr,
) -> None:
    """One filter's gradients, and its rows of the two matrices from which the input's gradient follows.

    The gradient of its convolution's output x is `scale * gradient + slope * x + offset`. A row of `direct` is the
    filter times the scale. One of `through_statistics` is the filter times the slope, the offset, and seven zeros.
    """
    channel, term = tl.program_id(0), tl.arange(0, TERMS)
    at, inside = channel * inputs + term, term < inputs
    of_bias = tl.load(products + tl.num_programs(0) * inputs + channel)
    input_mean = tl.load(moments + inputs * inputs + term, inside, 0.0) / rows
    centred = tl.load(products + at, inside, 0.0) - of_bias * input_mean
    weight, inverse = (
        tl.load(half_weights + at, inside, 0.0).to(tl.float32),
        tl.rsqrt(tl.load(variances + channel) + eps),
    )
    scale, of_weight = tl.load(weights + channel) * inverse, tl.sum(centred * weight) * inverse
    tl.store(of_biases + channel, of_bias)
    tl.store(of_weights + channel, of_weight)
    tl.store(of_filters + at, scale * (centred - of_weight * inverse * tl.load(covariances + at, inside, 0.0)), inside)
    slope, last = -scale * inverse * of_weight / rows, tl.arange(0, 8)
    offset = -scale * of_bias / rows - slope * tl.load(means + channel)
    tl.store(direct + at, scale * weight, inside)
    tl.store(through_statistics + channel * (inputs + 8) + term, slope * weight, inside)
    tl.store(through_statistics + channel * (inputs + 8) + inputs + last, tl.where(last == 0, offset, 0.0))
