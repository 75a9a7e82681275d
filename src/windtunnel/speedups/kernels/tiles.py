"""How the kernels cut a channels_last tensor, seen as rows of channels, into tiles.

Sizes are passed at run time and never specialised, so a kernel is compiled once for all of a model's layers.
"""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

CHANNELS = tl.constexpr(64)  # of a tile: in half precision, one 128-byte line a row
FOLD = tl.constexpr(16)  # the rows that a program's 128 threads load at once
MOST_ELEMENTS = 2**31 - 2**24  # offsets have 32 bits, and the last tile may reach past the end
SIZES = ("rows", "groups", "height", "width", "parts")
_HOPPER = 9


def grouped(channels: int) -> dict[str, int]:
    """As a product with a constant, from which the compiler sees that it may load 16 bytes at once."""
    group = math.gcd(channels, 8)
    return {"groups": channels // group, "GROUP": group}


def channel_blocks(channels: int) -> int:
    return -(-channels // CHANNELS.value)


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def filling(like: Tensor, programs: int) -> int:
    """Into how many parts to cut the rows, for so many programs on each multiprocessor."""
    return -(-programs * multiprocessors(like.device) // channel_blocks(like.shape[1]))


def as_rows(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous(memory_format=torch.channels_last)


def is_rows(tensor: Any) -> bool:
    """Whether this is a batch of images that the kernels can read as it lies."""
    return (
        isinstance(tensor, Tensor)
        and tensor.dim() == 4
        and tensor.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and 0 < tensor.numel() <= MOST_ELEMENTS
        and tensor.is_contiguous(memory_format=torch.channels_last)
    )


def on_hopper(like: Tensor) -> bool:
    """For kernels whose tiles need Hopper's shared memory. Triton's interpreter takes any tile."""
    return not like.is_cuda or torch.cuda.get_device_capability(like.device)[0] == _HOPPER


def empty_images(count: int, channels: int, height: int, width: int, like: Tensor, dtype: torch.dtype) -> Tensor:
    shape = (count, channels, height, width)
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


@triton.jit
def own_tile(channels: tl.tensor) -> tl.tensor:
    """This program's number among those with its channels, and those channels. Neighbours share their rows."""
    blocks = tl.cdiv(channels, CHANNELS)
    return tl.program_id(0) // blocks, (tl.program_id(0) % blocks) * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit
def each_channel(values: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return tl.load(values + channel[None, :], channel[None, :] < channels, 0.0).to(tl.float32)


@triton.jit
def folded(tile: tl.tensor) -> tl.tensor:
    """Adds up the rows that each thread holds, so that a running sum needs few registers and no other thread."""
    return tl.sum(tl.reshape(tile, (tile.shape[0] // FOLD, FOLD, CHANNELS)), 0)
