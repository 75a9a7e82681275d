"""The activation functions that the fused kernels can apply, and their gradients."""

from collections.abc import Callable
from typing import Literal

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

Activation = Literal["none", "relu", "relu6", "gelu", "gelu_tanh", "silu", "hardswish"]
REFERENCES: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda values: values,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "gelu": functional.gelu,
    "gelu_tanh": lambda values: functional.gelu(values, approximate="tanh"),
    "silu": functional.silu,
    "hardswish": functional.hardswish,
}


@triton.jit
def sigmoid(z: tl.tensor) -> tl.tensor:
    """In five instructions. `tl.sigmoid` takes over twice as many, to keep results below 1e-38 from becoming 0."""
    root = tl.rsqrt(1 + tl.exp2(-1.4426950409 * z))
    return root * root


@triton.jit
def _normal(z: tl.tensor) -> tl.tensor:
    """The distribution and the density from one exponential, to 1e-7: Abramowitz and Stegun, 26.2.17."""
    density = 0.3989422804 * tl.exp2(-0.7213475204 * z * z)
    t = 1 / (1 + 0.2316419 * tl.abs(z))
    tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(z < 0, tail, 1 - tail), density


@triton.jit
def _tanh_gate(z: tl.tensor) -> tl.tensor:
    """GELU's approximation of the distribution. (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return sigmoid(z * (1.5957691216 + 0.0713548163 * z * z))


@triton.jit
def _between(z: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    return tl.where(z < low, low, tl.where(z > high, high, z))


@triton.jit
def activated(z: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "relu":
        z = tl.where(z < 0, 0.0, z)  # tl.maximum would drop a NaN, and hide an overflow from the loss scaler
    elif KIND == "gelu":
        below, _ = _normal(z)
        z *= below
    elif KIND == "silu":
        z *= sigmoid(z)
    elif KIND == "gelu_tanh":
        z *= _tanh_gate(z)
    elif KIND == "relu6":
        z = _between(z, 0.0, 6.0)
    elif KIND == "hardswish":
        z *= _between(z * (1 / 6) + 0.5, 0.0, 1.0)
    return z


@triton.jit
def activation_backward(gradient: tl.tensor, z: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The gradient before the activation. For ReLU, `z` may be its output."""
    if KIND == "relu":
        gradient = tl.where(z <= 0, 0.0, gradient)
    elif KIND == "gelu":
        below, density = _normal(z)
        gradient *= below + z * density
    elif KIND == "silu":
        gate = sigmoid(z)
        gradient *= gate * (1 + z * (1 - gate))
    elif KIND == "gelu_tanh":
        gate = _tanh_gate(z)
        gradient *= gate * (1 + z * (1 - gate) * (1.5957691216 + 0.2140644489 * z * z))
    elif KIND == "relu6":
        gradient = tl.where((z <= 0) | (z >= 6), 0.0, gradient)
    elif KIND == "hardswish":
        gradient = tl.where(z <= -3, 0.0, tl.where(z < 3, gradient * (z * (1 / 3) + 0.5), gradient))
    return gradient
