"""The kernels of `squeeze_excitation`. A program's tiles lie in one image, so that it has one factor for each channel.

`statistics` is BatchNorm's means, variances, weights and biases, or None where there is no BatchNorm.
"""

import triton
import triton.language as tl

from windtunnel.speedups.kernels.activation import activated, activation_backward
from windtunnel.speedups.kernels.gate_linear import gate_backward
from windtunnel.speedups.kernels.tiles import CHANNELS, FOLD, each_channel, folded, own_tile

_SIZES = ("images", "pixels", "groups", "parts")
SUMS = 5  # of `sum_scaled_gradients`


@triton.jit
def _affine(statistics: tl.tuple, eps: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """BatchNorm's mean, scale and bias."""
    mean, scale, bias = 0.0, 1.0, 0.0
    if statistics is not None:
        mean, bias = each_channel(statistics[0], channel, channels), each_channel(statistics[3], channel, channels)
        inverse = tl.rsqrt(each_channel(statistics[1], channel, channels) + eps)
        scale = each_channel(statistics[2], channel, channels) * inverse
    return mean, scale, bias


@triton.jit
def _tile(
    image: tl.tensor, tile: tl.tensor, pixels: tl.tensor, channel: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """The tile's offsets, and which of them lie in the image."""
    pixel = tile * ROWS + tl.arange(0, ROWS)[:, None]
    return (image * pixels + pixel) * channels + channel[None, :], (pixel < pixels) & (channel[None, :] < channels)


@triton.jit(do_not_specialize=_SIZES)
def squeeze(
    source: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tuple,
    eps: tl.tensor,
    images: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
    parts: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Each part's share of an image's mean activation."""
    channels = groups * GROUP
    own, channel = own_tile(channels)
    image, part = own // parts, own % parts
    mean, scale, bias = _affine(statistics, eps, channel, channels)
    total = tl.zeros((FOLD, CHANNELS), tl.float32)
    for tile in range(part, tl.cdiv(pixels, ROWS), parts):
        at, inside = _tile(image, tile, pixels, channel, channels, ROWS)
        z = (tl.load(source + at, inside, 0.0).to(tl.float32) - mean) * scale + bias
        total += folded(tl.where(inside, activated(z, ACTIVATION), 0.0))
    tl.store(sums + (part * images + image) * channels + channel, tl.sum(total, 0) / pixels, channel < channels)


@triton.jit(do_not_specialize=_SIZES)
def scale_images(
    source: tl.tensor,
    factors: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    statistics: tl.tuple,
    eps: tl.tensor,
    images: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    channels = groups * GROUP
    own, channel = own_tile(channels)
    image = images - 1 - own // tl.cdiv(pixels, ROWS)  # the last images are still in the cache
    at, inside = _tile(image, own % tl.cdiv(pixels, ROWS), pixels, channel, channels, ROWS)
    value = tl.load(source + at, inside).to(tl.float32)
    mean, scale, bias = _affine(statistics, eps, channel, channels)
    factor = each_channel(factors + image * channels, channel, channels)
    value = activated((value - mean) * scale + bias, ACTIVATION) * factor
    if residual is not None:
        value += tl.load(residual + at, inside).to(tl.float32)
    tl.store(output + at, value, inside)


@triton.jit(do_not_specialize=_SIZES)
def sum_scaled_gradients(
    grad_output: tl.tensor,
    source: tl.tensor,
    before_gate: tl.tensor,
    sums: tl.tensor,
    statistics: tl.tuple,
    eps: tl.tensor,
    images: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
    parts: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """Each part's share of five sums over an image, so that one pass serves both the gate and BatchNorm.

    The first is the gradient of the gate's input. The activation's gradient is the output's times the factor, plus a
    term from the gate that is the same for a whole image and is not known yet. BatchNorm needs its sum times the
    activation's slope, with and without the centred input. The other four are those sums for each of the two terms.
    """
    channels = groups * GROUP
    own, channel = own_tile(channels)
    image, part = images - 1 - own // parts, own % parts
    mean, scale, bias = _affine(statistics, eps, channel, channels)
    zeros = tl.zeros((FOLD, CHANNELS), tl.float32)
    of_factor, total, products, slopes, slope_products = zeros, zeros, zeros, zeros, zeros
    for tile in range(part, tl.cdiv(pixels, ROWS), parts):
        at, inside = _tile(image, tile, pixels, channel, channels, ROWS)
        centred = tl.load(source + at, inside, 0.0).to(tl.float32) - mean
        gradient = tl.load(grad_output + at, inside, 0.0).to(tl.float32)
        z = centred * scale + bias
        slope = activation_backward(inside.to(tl.float32), z, ACTIVATION)
        of_factor += folded(gradient * activated(z, ACTIVATION))
        total += folded(gradient * slope)
        products += folded(gradient * (slope * centred))
        slopes += folded(slope)
        slope_products += folded(slope * centred)
    each, exists = images * channels, channel < channels
    first = sums + (part * 5 * images + image) * channels + channel
    if statistics is not None:
        tl.store(first + each, tl.sum(total, 0), exists)
        tl.store(first + 2 * each, tl.sum(products, 0), exists)
    if GATE is not None:
        before = tl.load(before_gate + image * channels + channel, exists, 0.0)
        tl.store(first, gate_backward(tl.sum(of_factor, 0), before, GATE), exists)
        if statistics is not None:
            tl.store(first + 3 * each, tl.sum(slopes, 0), exists)
            tl.store(first + 4 * each, tl.sum(slope_products, 0), exists)


@triton.jit(do_not_specialize=_SIZES)
def finalize_scaled_gradients(
    sums: tl.tensor,
    factors: tl.tensor,
    of_means: tl.tensor,
    of_weights: tl.tensor,
    of_biases: tl.tensor,
    variances: tl.tensor,
    eps: tl.tensor,
    images: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """BatchNorm's gradients, for one group of channels. `of_means` is the gradient of each image's mean activation."""
    channels = groups * GROUP
    channel, each = tl.program_id(0) * GROUP + tl.arange(0, GROUP), images * channels
    total, products = tl.zeros((ROWS, GROUP), tl.float32), tl.zeros((ROWS, GROUP), tl.float32)
    for start in range(0, images, ROWS):
        image = start + tl.arange(0, ROWS)[:, None]
        at, inside = image * channels + channel[None, :], image < images
        factor = tl.load(factors + at, inside, 0.0)
        total += factor * tl.load(sums + each + at, inside, 0.0)
        products += factor * tl.load(sums + 2 * each + at, inside, 0.0)
        if of_means is not None:
            spread = tl.load(of_means + at, inside, 0.0) / pixels
            total += spread * tl.load(sums + 3 * each + at, inside, 0.0)
            products += spread * tl.load(sums + 4 * each + at, inside, 0.0)
    tl.store(of_biases + channel, tl.sum(total, 0))
    tl.store(of_weights + channel, tl.sum(products, 0) * tl.rsqrt(tl.load(variances + channel) + eps))


@triton.jit(do_not_specialize=_SIZES)
def scaled_input_gradient(
    grad_output: tl.tensor,
    source: tl.tensor,
    factors: tl.tensor,
    of_means: tl.tensor,
    of_weights: tl.tensor,
    of_biases: tl.tensor,
    leaving: tl.tensor,
    statistics: tl.tuple,
    eps: tl.tensor,
    images: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    channels = groups * GROUP
    own, channel = own_tile(channels)
    image = own // tl.cdiv(pixels, ROWS)
    at, inside = _tile(image, own % tl.cdiv(pixels, ROWS), pixels, channel, channels, ROWS)
    gradient = tl.load(grad_output + at, inside).to(tl.float32)
    if statistics is not None:
        value = tl.load(source + at, inside).to(tl.float32)
    gradient *= each_channel(factors + image * channels, channel, channels)
    if of_means is not None:
        gradient += each_channel(of_means + image * channels, channel, channels) * (1.0 / pixels)
    if statistics is not None:
        mean, scale, bias = _affine(statistics, eps, channel, channels)
        inverse, share = tl.rsqrt(each_channel(statistics[1], channel, channels) + eps), 1.0 / (images * pixels)
        gradient = activation_backward(gradient, (value - mean) * scale + bias, ACTIVATION)
        gradient -= each_channel(of_biases, channel, channels) * share
        gradient -= (value - mean) * (each_channel(of_weights, channel, channels) * inverse * share)
        gradient *= scale
    tl.store(leaving + at, gradient, inside)
