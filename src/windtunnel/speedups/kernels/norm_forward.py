"""The forward kernels of `norm`: partial sums, then the batch's mean and variance, then the normalised output."""

import triton
import triton.language as tl

from windtunnel.speedups.kernels.activation import activated
from windtunnel.speedups.kernels.tiles import CHANNELS, FOLD, SIZES, each_channel, folded, own_tile


@triton.jit(do_not_specialize=SIZES)
def sum_moments(
    source: tl.tensor,
    pooled: tl.tensor,
    winners: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each part's sums of the values and their squares, less the first row, or a large mean would drown the variance.

    With `pooled`, the values are the maxima of 2 x 2 windows, which are stored with their places in the window.
    """
    channels = groups * GROUP
    part, channel = own_tile(channels)
    origin = each_channel(source, channel, channels)
    total, squares = tl.zeros((FOLD, CHANNELS), tl.float32), tl.zeros((FOLD, CHANNELS), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for tile in range(part, tiles, parts):
        # From the end, which the layer before has just left in the cache.
        row = (tiles - 1 - tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside, at = (row < rows) & (channel[None, :] < channels), row * channels + channel[None, :]
        if pooled is None:
            value = tl.load(source + at, inside, 0.0).to(tl.float32)
        else:
            line = row // (width // 2)
            top = line // (height // 2) * height + line % (height // 2) * 2
            corner = source + (top * width + row % (width // 2) * 2) * channels + channel[None, :]
            value, winner = tl.load(corner, inside, 0.0).to(tl.float32), tl.zeros((ROWS, CHANNELS), tl.int32)
            for place in tl.static_range(1, 4):
                other = tl.load(corner + (place // 2 * width + place % 2) * channels, inside, 0.0).to(tl.float32)
                wins = (other > value) | (other != other)
                value, winner = tl.where(wins, other, value), tl.where(wins, place, winner)
            tl.store(pooled + at, value, inside)
            tl.store(winners + at, winner, inside)
        value = tl.where(inside, value - origin, 0.0)
        total += folded(value)
        squares += folded(value * value)
    tl.store(sums + channel * parts + part, tl.sum(total, 0), channel < channels)
    tl.store(sums + (channels + channel) * parts + part, tl.sum(squares, 0), channel < channels)


@triton.jit
def both_totals(sums: tl.tensor, parts: tl.tensor, MOST_PARTS: tl.constexpr) -> tl.tensor:
    """Of the program's channel. In a fixed order, unlike atomic additions, so that a run repeats bit for bit."""
    part = tl.arange(0, MOST_PARTS)
    first = tl.load(sums + tl.program_id(0) * parts + part, part < parts, 0.0)
    second = tl.load(sums + (tl.num_programs(0) + tl.program_id(0)) * parts + part, part < parts, 0.0)
    return tl.sum(first), tl.sum(second)


@triton.jit(do_not_specialize=SIZES)
def finalize_statistics(
    source: tl.tensor,
    sums: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    running_means: tl.tensor,
    running_variances: tl.tensor,
    batches: tl.tensor,
    momentum: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    MOST_PARTS: tl.constexpr,
    skipped_biases: tl.tensor = None,
) -> None:
    channel = tl.program_id(0)
    origin = tl.load(source + channel).to(tl.float32)
    old_mean, old_variance = tl.load(running_means + channel), tl.load(running_variances + channel)
    seen = tl.load(batches, channel == 0, 0)
    total, squares = both_totals(sums, parts, MOST_PARTS)
    offset = total / rows
    variance = squares / rows - offset * offset
    mean, variance = origin + offset, tl.where(variance < 0, 0.0, variance)
    tl.store(means + channel, mean)
    tl.store(variances + channel, variance)
    if skipped_biases is not None:
        mean += tl.load(skipped_biases + channel)
    tl.store(running_means + channel, (1 - momentum) * old_mean + momentum * mean)
    tl.store(running_variances + channel, (1 - momentum) * old_variance + momentum * variance * rows / (rows - 1))
    tl.store(batches, seen + 1, channel == 0)


@triton.jit(do_not_specialize=SIZES)
def normalise(
    source: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    channels = groups * GROUP
    tile, channel = own_tile(channels)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    inside, at = (row < rows) & (channel[None, :] < channels), row * channels + channel[None, :]
    centred = tl.load(source + at, inside).to(tl.float32) - each_channel(means, channel, channels)
    scale = each_channel(weights, channel, channels) * tl.rsqrt(each_channel(variances, channel, channels) + eps)
    z = centred * scale + each_channel(biases, channel, channels)
    if residual is not None:
        z += tl.load(residual + at, inside).to(tl.float32)
    tl.store(output + at, activated(z, ACTIVATION), inside)
