"""The kernels of `pool`. A max-pool can first add a bias or apply BatchNorm, and can end in a ReLU."""

import triton
import triton.language as tl

from windtunnel.speedups.kernels.tiles import CHANNELS, FOLD, SIZES, each_channel, folded, own_tile

NO_WINNER = tl.constexpr(255)  # of a window whose maximum the ReLU has set to zero
_SIZES = (*SIZES, "high", "wide", "top", "left", "cells_down", "cells_across", "pixels")
_MOST_UNROLLED = tl.constexpr(9)


@triton.jit
def _unravelled(row: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    line = row // width
    return line // height, line % height, row % width


@triton.jit
def _extent(start: tl.tensor, size: tl.constexpr, side: tl.tensor, margin: tl.tensor) -> tl.tensor:
    """How many of a window's places along one side an average counts."""
    return tl.minimum(start + size, side + margin) - tl.maximum(start, -margin)


@triton.jit(do_not_specialize=_SIZES)
def take_maxima(
    source: tl.tensor,
    output: tl.tensor,
    winners: tl.tensor,
    chosen: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    high: tl.tensor,
    wide: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE_Y: tl.constexpr,
    SIZE_X: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    STRIDE_X: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    """`winners` gets each maximum's place in its window, and `chosen` the source's value there.

    Values are rounded before they are compared, so that the same ones tie as in PyTorch, and the first of them wins.
    """
    DTYPE: tl.constexpr = source.dtype.element_ty
    channels = groups * GROUP
    tile, channel = own_tile(channels)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    wanted = (row < rows) & (channel[None, :] < channels)
    image, y, x = _unravelled(row, high, wide)
    y, x = y * STRIDE_Y - top, x * STRIDE_X - left
    corner = source + ((image * height + y) * width + x) * channels + channel[None, :]
    if biases is not None:
        bias = each_channel(biases, channel, channels)
    if means is not None:
        mean = each_channel(means, channel, channels)
        scale = each_channel(weights, channel, channels) * tl.rsqrt(each_channel(variances, channel, channels) + eps)
    best, raw = tl.full((ROWS, CHANNELS), float("-inf"), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    winner = tl.broadcast_to(tl.maximum(-y, 0) * SIZE_X + tl.maximum(-x, 0), (ROWS, CHANNELS))
    PLACES: tl.constexpr = SIZE_Y * SIZE_X
    for place in tl.range(PLACES, loop_unroll_factor=PLACES if PLACES <= _MOST_UNROLLED else SIZE_X):
        down, across = place // SIZE_X, place % SIZE_X
        inside = wanted & (y + down >= 0) & (y + down < height) & (x + across >= 0) & (x + across < width)
        value = tl.load(corner + (down * width + across) * channels, inside).to(tl.float32)
        z = value
        if means is not None:
            z = ((value - mean) * scale + bias).to(DTYPE).to(tl.float32)
        elif biases is not None:
            z = (value + bias.to(DTYPE).to(tl.float32)).to(DTYPE).to(tl.float32)
        wins = inside & ((z > best) | (z != z))
        best, winner, raw = tl.where(wins, z, best), tl.where(wins, place, winner), tl.where(wins, value, raw)
    if RELU:
        best, winner = tl.where(best <= 0, 0.0, best), tl.where(best <= 0, NO_WINNER, winner)
    at = row * channels + channel[None, :]
    tl.store(output + at, best, wanted)
    tl.store(winners + at, winner, wanted)
    if chosen is not None:
        tl.store(chosen + at, raw, wanted)


@triton.jit(do_not_specialize=_SIZES)
def take_averages(
    source: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    high: tl.tensor,
    wide: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE_Y: tl.constexpr,
    SIZE_X: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    STRIDE_X: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
) -> None:
    channels = groups * GROUP
    tile, channel = own_tile(channels)
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    wanted = (row < rows) & (channel[None, :] < channels)
    image, y, x = _unravelled(row, high, wide)
    y, x = y * STRIDE_Y - top, x * STRIDE_X - left
    corner = source + ((image * height + y) * width + x) * channels + channel[None, :]
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    PLACES: tl.constexpr = SIZE_Y * SIZE_X
    for place in tl.range(PLACES, loop_unroll_factor=PLACES if PLACES <= _MOST_UNROLLED else SIZE_X):
        down, across = place // SIZE_X, place % SIZE_X
        inside = wanted & (y + down >= 0) & (y + down < height) & (x + across >= 0) & (x + across < width)
        total += tl.load(corner + (down * width + across) * channels, inside, 0.0).to(tl.float32)
    count = _extent(y, SIZE_Y, height, top * COUNTS_PADDING) * _extent(x, SIZE_X, width, left * COUNTS_PADDING)
    tl.store(output + row * channels + channel[None, :], total * (1.0 / count), wanted)


@triton.jit(do_not_specialize=_SIZES)
def spread_gradient(
    grad_output: tl.tensor,
    winners: tl.tensor,
    leaving: tl.tensor,
    sums: tl.tensor,
    source: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    weights: tl.tensor,
    of_weights: tl.tensor,
    of_biases: tl.tensor,
    eps: tl.tensor,
    pixels: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    cells_down: tl.tensor,
    cells_across: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    high: tl.tensor,
    wide: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE_Y: tl.constexpr,
    SIZE_X: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    STRIDE_X: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
) -> None:
    """Each input pixel collects from the windows that cover it: a maximum's with `winners`, or else an average's.

    A row is a cell of stride x stride pixels, which lie under the same few windows. Nothing is stored until all are
    known, so the compiler loads each window once. `sums` gets each part's share of a bias's gradient. With `source`,
    the gradient goes on through BatchNorm.
    """
    channels = groups * GROUP
    part, channel = own_tile(channels)
    if source is not None:
        mean, inverse = (
            each_channel(means, channel, channels),
            tl.rsqrt(each_channel(variances, channel, channels) + eps),
        )
        scale = each_channel(weights, channel, channels) * inverse
        shift = each_channel(of_biases, channel, channels) * scale / pixels
        slope = each_channel(of_weights, channel, channels) * inverse * scale / pixels
    of_bias = tl.zeros((FOLD, CHANNELS), tl.float32)
    for tile in range(part, tl.cdiv(rows, ROWS), parts):
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        wanted = (row < rows) & (channel[None, :] < channels)
        image, cell_y, cell_x = _unravelled(row, cells_down, cells_across)
        stores = ()
        for down in tl.static_range(STRIDE_Y):
            for across in tl.static_range(STRIDE_X):
                y, x = cell_y * STRIDE_Y + down - top, cell_x * STRIDE_X + across - left
                inside = wanted & (y >= 0) & (y < height) & (x >= 0) & (x < width)
                at = ((image * height + y) * width + x) * channels + channel[None, :]
                total = tl.zeros((ROWS, CHANNELS), tl.float32)
                for up in tl.static_range((SIZE_Y - down + STRIDE_Y - 1) // STRIDE_Y):
                    for back in tl.static_range((SIZE_X - across + STRIDE_X - 1) // STRIDE_X):
                        window_y, window_x = cell_y - up, cell_x - back
                        exists = wanted & (window_y >= 0) & (window_y < high) & (window_x >= 0) & (window_x < wide)
                        window = ((image * high + window_y) * wide + window_x) * channels + channel[None, :]
                        gradient = tl.load(grad_output + window, exists, 0.0).to(tl.float32)
                        if winners is None:
                            count = _extent(window_y * STRIDE_Y - top, SIZE_Y, height, top * COUNTS_PADDING)
                            count *= _extent(window_x * STRIDE_X - left, SIZE_X, width, left * COUNTS_PADDING)
                            total += gradient * (1.0 / tl.maximum(count, 1))
                        else:
                            place = (down + up * STRIDE_Y) * SIZE_X + across + back * STRIDE_X
                            total += tl.where(tl.load(winners + window, exists).to(tl.int32) == place, gradient, 0.0)
                if sums is not None:
                    of_bias += folded(total)
                if source is not None:
                    total = total * scale - shift - (tl.load(source + at, inside).to(tl.float32) - mean) * slope
                stores += ((at, total.to(leaving.dtype.element_ty), inside),)  # type: ignore[assignment]
        for pixel in tl.static_range(STRIDE_Y * STRIDE_X):
            tl.store(leaving + stores[pixel][0], stores[pixel][1], stores[pixel][2])
    if sums is not None:
        tl.store(sums + channel * parts + part, tl.sum(of_bias, 0), channel < channels)
