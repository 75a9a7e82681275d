"""The kernels of `mlp`: a bias and an activation, alone or as the epilogue of a matrix product."""

import triton
import triton.language as tl

from windtunnel.speedups.kernels.activation import activated, activation_backward
from windtunnel.speedups.kernels.tiles import CHANNELS, FOLD, SIZES, each_channel, folded, own_tile


@triton.jit
def _biased(product: tl.tensor, bias: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    values = product.to(tl.float32)
    if bias is not None:
        values += each_channel(bias, channel, channels)
    return values


@triton.jit(do_not_specialize=SIZES)
def activate(
    product: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Starts at the last rows, which the product has just left in the cache."""
    tile, channel = own_tile(channels)
    row = (tl.cdiv(rows, ROWS) - 1 - tile) * ROWS + tl.arange(0, ROWS)[:, None]
    inside, at = (row < rows) & (channel[None, :] < channels), row * channels + channel[None, :]
    z = _biased(tl.load(product + at, inside, 0.0), bias, channel, channels)
    tl.store(hidden + at, activated(z, ACTIVATION), inside)


@triton.jit(do_not_specialize=SIZES)
def apply_slope(
    gradient: tl.tensor,
    product: tl.tensor,
    bias: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Turns the gradient after the activation into that before it, in place."""
    part, channel = own_tile(channels)
    total, tiles = tl.zeros((FOLD, CHANNELS), tl.float32), tl.cdiv(rows, ROWS)
    for tile in range(part, tiles, parts):
        row = (tiles - 1 - tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside, at = (row < rows) & (channel[None, :] < channels), row * channels + channel[None, :]
        arriving = tl.load(gradient + at, inside, 0.0).to(tl.float32)
        z = _biased(tl.load(product + at, inside, 0.0), bias, channel, channels)
        leaving = activation_backward(arriving, z, ACTIVATION)
        tl.store(gradient + at, leaving, inside)
        total += folded(leaving)
    tl.store(sums + part * channels + channel, tl.sum(total, 0), channel < channels)


@triton.jit(do_not_specialize=("depth", "channels"))
def multiply_and_activate(
    features: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    product: tl.tensor_descriptor,
    hidden: tl.tensor_descriptor,
    depth: tl.tensor,
    channels: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    blocks = tl.cdiv(channels, COLUMNS)
    top, left = tl.program_id(0) // blocks * ROWS, tl.program_id(0) % blocks * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for term in range(0, depth, DEPTH):
        total = tl.dot(features.load([top, term]), weight.load([left, term]).T, total)
    rounded = total.to(product.dtype)
    product.store([top, left], rounded)
    z = _biased(rounded, bias, left + tl.arange(0, COLUMNS), channels)
    hidden.store([top, left], activated(z, ACTIVATION).to(hidden.dtype))


@triton.jit(do_not_specialize=("depth", "channels"))
def multiply_by_slope(
    of_output: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    product: tl.tensor_descriptor,
    gradient: tl.tensor_descriptor,
    sums: tl.tensor,
    depth: tl.tensor,
    channels: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    blocks = tl.cdiv(channels, COLUMNS)
    tile, left = tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS
    top, channel = tile * ROWS, left + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for term in range(0, depth, DEPTH):
        total = tl.dot(of_output.load([top, term]), weight.load([term, left]), total)
    leaving = activation_backward(total, _biased(product.load([top, left]), bias, channel, channels), ACTIVATION)
    gradient.store([top, left], leaving.to(gradient.dtype))
    tl.store(sums + tile * channels + channel, tl.sum(leaving, 0), channel < channels)
