"""The two small linear layers of a squeeze-and-excitation gate, in float32: one launch each way for each layer.

`precision` is that of `tl.dot`: "tf32" is enough beside activations in half precision.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from windtunnel.speedups.kernels.activation import activated, activation_backward, sigmoid

_SIZES = ("rows", "inputs", "outputs")
_SIDE, _DEPTH = tl.constexpr(16), tl.constexpr(128)  # of a tile of the result, and of one step of its sum


def forward(
    source: Tensor, weight: Tensor, bias: Tensor | None, activation: str, precision: str
) -> tuple[Tensor, Tensor]:
    """Return the output before and after its activation."""
    (rows, inputs), outputs = source.shape, len(weight)
    before, after = source.new_empty((2, rows, outputs))
    _gate_forward[(_tiles(rows) * _tiles(outputs),)](
        source, weight, bias, before, after, rows, inputs, outputs, activation, precision
    )
    return before, after


def backward(
    gradient: Tensor, source: Tensor, weight: Tensor, before: Tensor | None, activation: str, precision: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the source, the weight and the bias.

    If `activation` made the source from `before`, the first is the gradient of `before`.
    """
    (rows, inputs), outputs = source.shape, len(weight)
    results = torch.empty_like(source), torch.empty_like(weight), source.new_empty(outputs)
    _gate_backward[((_tiles(rows) + _tiles(outputs)) * _tiles(inputs),)](
        gradient, source, weight, before, *results, rows, inputs, outputs, activation, precision
    )
    return results


def _tiles(size: int) -> int:
    return triton.cdiv(size, _SIDE.value)


@triton.jit
def gate_backward(gradient: tl.tensor, z: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "sigmoid":
        gate = sigmoid(z)
        gradient *= gate * (1 - gate)
    else:
        gradient = tl.where(tl.abs(z) >= 3, 0.0, gradient / 6)
    return gradient


@triton.jit
def _block(matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """The addresses of these rows and columns, and which of them exist."""
    return matrix + row[:, None] * columns + column[None, :], (row[:, None] < rows) & (column[None, :] < columns)


@triton.jit
def _read(matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    at, inside = _block(matrix, row, rows, column, columns)
    return tl.load(at, inside, 0.0)


@triton.jit
def _write(
    matrix: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor, values: tl.tensor
) -> None:
    at, inside = _block(matrix, row, rows, column, columns)
    tl.store(at, values, inside)


@triton.jit
def _own_tile(columns: tl.tensor) -> tl.tuple:
    across, side = tl.cdiv(columns, _SIDE), tl.arange(0, _SIDE)
    return tl.program_id(0) // across * _SIDE + side, tl.program_id(0) % across * _SIDE + side


@triton.jit(do_not_specialize=_SIZES)
def _gate_forward(
    source: tl.tensor,
    weight: tl.tensor,
    biases: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row, output = _own_tile(outputs)
    z = tl.zeros((_SIDE, _SIDE), tl.float32)
    if biases is not None:
        z += tl.load(biases + output, output < outputs, 0.0)[None, :]
    for start in range(0, inputs, _DEPTH):
        inner = start + tl.arange(0, _DEPTH)
        weights = tl.trans(_read(weight, output, outputs, inner, inputs))
        z = tl.dot(_read(source, row, rows, inner, inputs), weights, z, PRECISION)
    _write(before, row, rows, output, outputs, z)
    if ACTIVATION == "sigmoid":
        z = sigmoid(z)
    elif ACTIVATION == "hardsigmoid":
        z = tl.where(z <= -3, 0.0, tl.where(z >= 3, 1.0, z / 6 + 0.5))
    else:
        z = activated(z, ACTIVATION)
    _write(after, row, rows, output, outputs, z)


@triton.jit(do_not_specialize=_SIZES)
def _gate_backward(
    gradient: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    before: tl.tensor,
    of_source: tl.tensor,
    of_weight: tl.tensor,
    of_biases: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The first programs each write a tile of the source's gradient, and the others one of the weight's."""
    own, column = _own_tile(inputs)
    total = tl.zeros((_SIDE, _SIDE), tl.float32)
    if tl.program_id(0) < tl.cdiv(rows, _SIDE) * tl.cdiv(inputs, _SIDE):
        for start in range(0, outputs, _DEPTH):
            inner = start + tl.arange(0, _DEPTH)
            weights = _read(weight, inner, outputs, column, inputs)
            total = tl.dot(_read(gradient, own, rows, inner, outputs), weights, total, PRECISION)
        if before is not None:
            total = activation_backward(total, _read(before, own, rows, column, inputs), ACTIVATION)
        _write(of_source, own, rows, column, inputs, total)
    else:
        own -= tl.cdiv(rows, _SIDE) * _SIDE
        of_bias = tl.zeros((_SIDE,), tl.float32)
        for start in range(0, rows, _DEPTH):
            inner = start + tl.arange(0, _DEPTH)
            arriving = _read(gradient, inner, rows, own, outputs)
            total = tl.dot(tl.trans(arriving), _read(source, inner, rows, column, inputs), total, PRECISION)
            of_bias += tl.sum(arriving, 0)
        _write(of_weight, own, outputs, column, inputs, total)
        tl.store(of_biases + own, of_bias, (own < outputs) & (tl.program_id(0) % tl.cdiv(inputs, _SIDE) == 0))
