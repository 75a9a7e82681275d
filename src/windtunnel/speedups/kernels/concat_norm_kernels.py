"""The kernels of `concat_norm`. The rows of `joined` and `accumulated` are `pitch` groups of channels apart."""

import triton
import triton.language as tl

from windtunnel.speedups.kernels.activation import activated, activation_backward
from windtunnel.speedups.kernels.norm_forward import both_totals
from windtunnel.speedups.kernels.tiles import CHANNELS, FOLD, each_channel, folded, own_tile

_SIZES = ("rows", "groups", "pitch", "parts", "adds")
# `accumulated` holds the gradient times this. The statistics' share, which is added last, is often smaller than a
# rounding step of half precision. Added to a value that half precision holds exactly, it would always be rounded away.
_OFF_GRID = tl.constexpr(0.618034)


@triton.jit(do_not_specialize=_SIZES)
def append(
    piece: tl.tensor,
    joined: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    pitch: tl.tensor,
    parts: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Copy the piece, and give each part's sums of its values and their squares, less the first row."""
    channels = groups * GROUP
    part, channel = own_tile(channels)
    origin = each_channel(piece, channel, channels)
    total, squares = tl.zeros((FOLD, CHANNELS), tl.float32), tl.zeros((FOLD, CHANNELS), tl.float32)
    for tile in range(part, tl.cdiv(rows, ROWS), parts):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (channel[None, :] < channels)
        value = tl.load(piece + row * channels + channel[None, :], inside, 0.0)
        tl.store(joined + row * (pitch * GROUP) + channel[None, :], value, inside)
        shifted = tl.where(inside, value.to(tl.float32) - origin, 0.0)
        total += folded(shifted)
        squares += folded(shifted * shifted)
    tl.store(sums + channel * parts + part, tl.sum(total, 0), channel < channels)
    tl.store(sums + (channels + channel) * parts + part, tl.sum(squares, 0), channel < channels)


@triton.jit(do_not_specialize=_SIZES)
def finalize_moments(
    piece: tl.tensor,
    sums: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    MOST_PARTS: tl.constexpr,
) -> None:
    channel = tl.program_id(0)
    origin = tl.load(piece + channel).to(tl.float32)
    total, squares = both_totals(sums, parts, MOST_PARTS)
    offset = total / rows
    variance = squares / rows - offset * offset
    tl.store(means + channel, origin + offset)
    tl.store(variances + channel, tl.where(variance < 0, 0.0, variance))


@triton.jit(do_not_specialize=_SIZES)
def normalise_joined(
    joined: tl.tensor,
    output: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    eps: tl.tensor,
    running_means: tl.tensor,
    running_variances: tl.tensor,
    batches: tl.tensor,
    momentum: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    pitch: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """With `batches`, the first tile's programs also update the running statistics."""
    channels = groups * GROUP
    tile, channel = own_tile(channels)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (row < rows) & (channel[None, :] < channels)
    value = tl.load(joined + row * (pitch * GROUP) + channel[None, :], inside).to(tl.float32)
    scale = each_channel(weights, channel, channels) * tl.rsqrt(each_channel(variances, channel, channels) + eps)
    z = (value - each_channel(means, channel, channels)) * scale + each_channel(biases, channel, channels)
    tl.store(output + row * channels + channel[None, :], activated(z, ACTIVATION), inside)
    if batches is not None:  # noqa: SIM102  # decided by the compiler
        if tile == 0:
            own = channel < channels
            mean, variance = tl.load(means + channel, own), tl.load(variances + channel, own) * rows / (rows - 1)
            old_mean, old_variance = tl.load(running_means + channel, own), tl.load(running_variances + channel, own)
            seen = tl.load(batches, tl.program_id(0) == 0, 0)
            tl.debug_barrier()  # several warps may hold one channel, and all must read it before one writes it
            tl.store(running_means + channel, (1 - momentum) * old_mean + momentum * mean, own)
            tl.store(running_variances + channel, (1 - momentum) * old_variance + momentum * variance, own)
            tl.store(batches, seen + 1, tl.program_id(0) == 0)


@triton.jit(do_not_specialize=_SIZES)
def accumulate(
    grad_output: tl.tensor,
    joined: tl.tensor,
    accumulated: tl.tensor,
    sums: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    eps: tl.tensor,
    adds: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    pitch: tl.tensor,
    parts: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Add the input's gradient for fixed statistics, and give each part's share of the biases' and the weights'."""
    channels = groups * GROUP
    part, channel = own_tile(channels)
    mean, bias = each_channel(means, channel, channels), each_channel(biases, channel, channels)
    scale = each_channel(weights, channel, channels) * tl.rsqrt(each_channel(variances, channel, channels) + eps)
    total, products = tl.zeros((FOLD, CHANNELS), tl.float32), tl.zeros((FOLD, CHANNELS), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for tile in range(part, tiles, parts):
        row = (tiles - 1 - tile) * ROWS + tl.arange(0, ROWS)[:, None]  # the end is still in the cache
        inside, at = (row < rows) & (channel[None, :] < channels), row * (pitch * GROUP) + channel[None, :]
        centred = tl.load(joined + at, inside, 0.0).to(tl.float32) - mean
        gradient = tl.load(grad_output + row * channels + channel[None, :], inside, 0.0).to(tl.float32)
        before = tl.load(accumulated + at, inside & (adds != 0), 0.0).to(tl.float32)
        gradient = tl.where(inside, activation_backward(gradient, centred * scale + bias, ACTIVATION), 0.0)
        tl.store(accumulated + at, before + gradient * (scale * _OFF_GRID), inside)
        total += folded(gradient)
        products += folded(gradient * centred)
    tl.store(sums + channel * parts + part, tl.sum(total, 0), channel < channels)
    tl.store(sums + (channels + channel) * parts + part, tl.sum(products, 0), channel < channels)


@triton.jit(do_not_specialize=_SIZES)
def finalize_accumulation(
    sums: tl.tensor,
    variances: tl.tensor,
    weights: tl.tensor,
    of_means: tl.tensor,
    of_variances: tl.tensor,
    of_weights: tl.tensor,
    of_biases: tl.tensor,
    eps: tl.tensor,
    parts: tl.tensor,
    MOST_PARTS: tl.constexpr,
) -> None:
    """Write the layer's own gradients, and add to those of the batch's statistics."""
    channel = tl.program_id(0)
    inverse = tl.rsqrt(tl.load(variances + channel) + eps)
    scale = tl.load(weights + channel) * inverse
    of_mean, of_variance = tl.load(of_means + channel), tl.load(of_variances + channel)
    total, products = both_totals(sums, parts, MOST_PARTS)
    tl.store(of_biases + channel, total)
    tl.store(of_weights + channel, products * inverse)
    tl.store(of_means + channel, of_mean - scale * total)
    tl.store(of_variances + channel, of_variance - 0.5 * scale * inverse * inverse * products)


@triton.jit(do_not_specialize=_SIZES)
def piece_gradient(
    accumulated: tl.tensor,
    joined: tl.tensor,
    leaving: tl.tensor,
    means: tl.tensor,
    of_means: tl.tensor,
    of_variances: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    pitch: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    channels = groups * GROUP
    tile, channel = own_tile(channels)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    inside, at = (row < rows) & (channel[None, :] < channels), row * (pitch * GROUP) + channel[None, :]
    centred = tl.load(joined + at, inside).to(tl.float32) - each_channel(means, channel, channels)
    gradient, share = tl.load(accumulated + at, inside).to(tl.float32) * (1 / _OFF_GRID), 1.0 / rows
    gradient += each_channel(of_means, channel, channels) * share
    gradient += centred * (each_channel(of_variances, channel, channels) * (2 * share))
    tl.store(leaving + row * channels + channel[None, :], gradient, inside)
