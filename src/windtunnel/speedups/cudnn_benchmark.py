"""The train.cudnn_benchmark switch: cuDNN times its kernels for each new shape, and keeps the fastest."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def set_autotuning(enabled: bool) -> None:
    torch.backends.cudnn.benchmark = enabled


@contextmanager
def without_autotuning() -> Iterator[None]:
    """Skip the search, for shapes that run too seldom to repay it. What cuDNN picks here stays cached for the shape."""
    before = torch.backends.cudnn.benchmark
    set_autotuning(False)
    try:
        yield
    finally:
        set_autotuning(before)


@contextmanager
def before_autotuning() -> Iterator[None]:
    """Skip the search, and leave it open for these shapes: PyTorch caches deterministic picks apart from the others."""
    before = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = before or torch.backends.cudnn.benchmark
    try:
        with without_autotuning():
            yield
    finally:
        torch.backends.cudnn.deterministic = before
