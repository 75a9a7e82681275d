"""Checks whether a tensor has the type, size and layout that a kernel needs."""

from typing import Any

import torch
from torch import Tensor, nn

from windtunnel.speedups.kernels.tiles import MOST_ELEMENTS


def is_plain(value: Any) -> bool:
    """Return whether this is a dense tensor of floats, whose offsets fit 32 bits."""
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and value.layout == torch.strided
        and not value.is_nested
        and 0 < value.numel() <= MOST_ELEMENTS
    )


def is_rows(value: Any) -> bool:
    return is_plain(value) and value.dim() >= 2


def is_vector(vector: Any, length: int, like: Tensor) -> bool:
    """Return whether this is None, or `length` float32 values side by side on the device of `like`."""
    if vector is None:
        return True
    wanted = torch.float32, like.device, (length,), True
    return is_plain(vector) and (vector.dtype, vector.device, vector.shape, vector.is_contiguous()) == wanted
