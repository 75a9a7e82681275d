"""The kernels of `attention`. They follow FlashAttention-2 (Dao, 2023), with no atomic additions.

A program owns OWN tokens of one head, and goes through all of that head's tokens: STEP at a time, and the rest in
masked steps of TAIL. Logits are in base 2.
"""

import triton
import triton.language as tl

TAIL = tl.constexpr(16)
_LOG2_E = tl.constexpr(1.4426950408889634)
_SIZES = ("tokens", "heads")


@triton.jit
def _place(tokens: tl.tensor, heads: tl.tensor, OWN: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Returns the program's tokens, its sample's first row, its head's columns, and its head's first statistic.

    The statistics are padded to whole programs, with values that give the padding no weight.
    """
    blocks = tl.cdiv(tokens, OWN)
    pair = tl.program_id(0) // blocks
    token = tl.program_id(0) % blocks * OWN + tl.arange(0, OWN)
    return token, pair // heads * tokens, pair % heads * DEPTH + tl.arange(0, DEPTH)[None, :], pair * blocks * OWN


@triton.jit
def _rows(head: tl.tensor, token: tl.tensor, stride: tl.tensor, tokens: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    if MASKED:
        rows = tl.load(head + token[:, None] * stride, token[:, None] < tokens, 0.0)
    else:
        rows = tl.load(head + token[:, None] * stride)
    return rows


@triton.jit
def _store_gradient(
    gradient: tl.tensor,
    head: tl.tensor,
    sums: tl.tensor,
    token: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
) -> None:
    inside = token[:, None] < tokens
    tl.store(head + token[:, None] * stride, gradient, inside)
    tl.store(sums, tl.sum(tl.where(inside, gradient, 0.0), 0, keep_dims=True))


@triton.jit
def _own_sums(sums: tl.tensor, first: tl.tensor, tokens: tl.tensor, stride: tl.tensor, OWN: tl.constexpr) -> tl.tensor:
    blocks = tl.cdiv(tokens, OWN)
    return sums + (first // tokens * blocks + tl.program_id(0) % blocks) * stride


@triton.jit(do_not_specialize=_SIZES)
def attend(
    packed: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    DEPTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    token, first, column, statistic = _place(tokens, heads, OWN, DEPTH)
    width, whole = heads * DEPTH, tokens // STEP * STEP
    queries = packed + first * 3 * width + column
    query = _rows(queries, token, 3 * width, tokens, True)
    largest, total = tl.full((OWN,), float("-inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    mixed, factor = tl.zeros((OWN, DEPTH), tl.float32), scale * _LOG2_E
    for masked in tl.static_range(2):
        for start in range(whole * masked, tokens if masked else whole, TAIL if masked else STEP):
            other = start + tl.arange(0, TAIL if masked else STEP)
            logits = tl.dot(query, _rows(queries + width, other, 3 * width, tokens, masked).T)
            if masked:
                logits = tl.where(other[None, :] < tokens, logits, float("-inf"))
            larger = tl.maximum(largest, tl.max(logits, 1) * factor)
            weights, shrink = tl.exp2(logits * factor - larger[:, None]), tl.exp2(largest - larger)
            value = _rows(queries + 2 * width, other, 3 * width, tokens, masked)
            mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None])
            largest, total = larger, total * shrink + tl.sum(weights, 1)
    tl.store(log_sums + statistic + token, tl.where(token < tokens, largest + tl.log2(total), float("inf")))
    tl.store(output + (first + token[:, None]) * width + column, mixed * (1 / total)[:, None], token[:, None] < tokens)


@triton.jit(do_not_specialize=_SIZES)
def query_gradient(
    packed: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    of_output: tl.tensor,
    means: tl.tensor,
    of_packed: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    DEPTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Also writes `means`: for each query, the mean of its weights' gradients under those weights."""
    token, first, column, statistic = _place(tokens, heads, OWN, DEPTH)
    width, whole = heads * DEPTH, tokens // STEP * STEP
    queries = packed + first * 3 * width + column
    query = _rows(queries, token, 3 * width, tokens, True)
    arriving = _rows(of_output + first * width + column, token, width, tokens, True)
    mixed = _rows(output + first * width + column, token, width, tokens, True)
    log_sum = tl.load(log_sums + statistic + token)
    mean = tl.sum(arriving.to(tl.float32) * mixed.to(tl.float32), 1)
    tl.store(means + statistic + token, mean)
    gradient, factor = tl.zeros((OWN, DEPTH), tl.float32), scale * _LOG2_E
    for masked in tl.static_range(2):
        for start in range(whole * masked, tokens if masked else whole, TAIL if masked else STEP):
            other = start + tl.arange(0, TAIL if masked else STEP)
            key = _rows(queries + width, other, 3 * width, tokens, masked)
            value = _rows(queries + 2 * width, other, 3 * width, tokens, masked)
            weights = tl.exp2(tl.dot(query, key.T) * factor - log_sum[:, None])
            if masked:
                weights = tl.where(other[None, :] < tokens, weights, 0.0)
            of_logits = weights * (tl.dot(arriving, value.T) - mean[:, None])
            gradient = tl.dot(of_logits.to(key.dtype), key, gradient)
    sums = _own_sums(sums, first, tokens, 3 * width, OWN) + column
    _store_gradient(gradient * scale, of_packed + first * 3 * width + column, sums, token, 3 * width, tokens)


@triton.jit(do_not_specialize=_SIZES)
def key_and_value_gradients(
    packed: tl.tensor,
    log_sums: tl.tensor,
    of_output: tl.tensor,
    means: tl.tensor,
    of_packed: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    DEPTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    token, first, column, statistic = _place(tokens, heads, OWN, DEPTH)
    width, whole = heads * DEPTH, tokens // STEP * STEP
    queries, factor = packed + first * 3 * width + column, scale * _LOG2_E
    key = _rows(queries + width, token, 3 * width, tokens, True)
    value = _rows(queries + 2 * width, token, 3 * width, tokens, True)
    of_key, of_value = tl.zeros((OWN, DEPTH), tl.float32), tl.zeros((OWN, DEPTH), tl.float32)
    for masked in tl.static_range(2):
        for start in range(whole * masked, tokens if masked else whole, TAIL if masked else STEP):
            other = start + tl.arange(0, TAIL if masked else STEP)
            query = _rows(queries, other, 3 * width, tokens, masked)
            arriving = _rows(of_output + first * width + column, other, width, tokens, masked)
            log_sum = tl.load(log_sums + statistic + other)
            mean = tl.load(means + statistic + other)
            weights = tl.exp2(tl.dot(key, query.T) * factor - log_sum[None, :])
            of_value = tl.dot(weights.to(query.dtype), arriving, of_value)
            of_logits = weights * (tl.dot(value, arriving.T) - mean[None, :])
            of_key = tl.dot(of_logits.to(query.dtype), query, of_key)
    head, sums = of_packed + first * 3 * width + column, _own_sums(sums, first, tokens, 3 * width, OWN) + column
    tl.store(head + width + token[:, None] * 3 * width, of_key * scale, token[:, None] < tokens)
    tl.store(sums + width, 0.0)  # the keys' bias shifts all of a query's logits alike, which softmax ignores
    _store_gradient(of_value, head + 2 * width, sums + 2 * width, token, 3 * width, tokens)
