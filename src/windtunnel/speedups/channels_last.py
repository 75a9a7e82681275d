"""The train.channels_last switch: the NHWC memory format, which tensor cores prefer."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


def to_channels_last(model: nn.Module) -> None:
    """Convert the weights in place. The convolutions' outputs then follow their layout."""
    repair_average_pooling()
    model.to(memory_format=torch.channels_last)


@cache
def repair_average_pooling() -> torch.library.Library:
    """For the rest of the process, work around https://github.com/pytorch/pytorch/issues/188344.

    On CUDA, PyTorch's gradient of a padded average pool is shifted by the padding if the input is channels_last.
    """
    library = torch.library.Library("aten", "IMPL")  # the cache holds it, as deleting it would undo the change
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of every replaced kernel
        library.impl("avg_pool2d_backward", average_pool_gradient, "CUDA")
    return library


def average_pool_gradient(
    gradient: Tensor, features: Tensor, size: Any, stride: Any, padding: Any, *rest: Any
) -> Tensor:
    """Call PyTorch's kernel, for the contiguous layout if there is padding. It reads only the shape of `features`."""
    avoids = any(padding) and features.dim() == 4 and features.stride(1) == 1
    like = features.new_empty(features.shape) if avoids else features.detach()
    result = torch.ops.aten.avg_pool2d_backward.grad_input(
        gradient.detach(), like, size, stride, padding, *rest, grad_input=like.new_empty(0)
    )
    return result.contiguous(memory_format=torch.channels_last) if avoids else result


def is_channels_last(model: nn.Module) -> bool:
    """Return whether a weight is in that layout. A 1 x 1 convolution's is the same in both, and does not count."""
    return any(weight.dim() == 4 and weight.stride(1) == 1 < weight.stride(3) for weight in model.parameters())
