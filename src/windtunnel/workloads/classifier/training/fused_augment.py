"""Puts the augmentation kernel behind a feed whose images lie on the device."""

from functools import partial

import torch
from torch import Tensor

from windtunnel.speedups.fused_kernels.checks import kernels_disagree
from windtunnel.speedups.kernels import augment
from windtunnel.speedups.kernels.compilation import compiling_instead_of_launching
from windtunnel.workloads.classifier.data.loading.augment import Batch, BatchMaker
from windtunnel.workloads.classifier.data.loading.feeds import DeviceFeed, Feed
from windtunnel.workloads.classifier.data.loading.order import (
    CUT_LEFT,
    CUT_TOP,
    DOWN,
    FLIP,
    INDEX,
    RIGHT,
    VERTICAL_FLIP,
    Passes,
)


def fuse_feeds(feeds: dict[Feed, Passes], threads: int) -> None:
    """Make each feed use the kernel, after comparing it with PyTorch on the first of its passes.

    The kernel does not resample, so a feed with RandomResizedCrop stays as it is. So does a `LookaheadFeed`.
    """
    fusable = [
        (feed, feed.make, torch.from_numpy(passes.rows[: passes.sizes[0]]).to(feed.make.device))
        for feed, passes in feeds.items()
        if isinstance(feed, DeviceFeed) and isinstance(feed.make, BatchMaker) and not feed.make.crop
    ]
    with compiling_instead_of_launching(threads):
        for _, plain, rows in fusable:
            if rows.is_cuda:
                fused_batch(plain, rows)
    for feed, plain, rows in fusable:
        if not torch.allclose(fused_batch(plain, rows).images, plain(rows).images, rtol=1e-4, atol=1e-4):
            raise kernels_disagree("the augmented images differ")
        feed.make = partial(fused_batch, plain)


def fused_batch(plain: BatchMaker, rows: Tensor) -> Batch:
    assert isinstance(plain.images, Tensor)
    steps = {DOWN: plain.shift, RIGHT: plain.shift, FLIP: plain.flip, VERTICAL_FLIP: plain.vertical_flip}
    steps |= {CUT_TOP: plain.cutout, CUT_LEFT: plain.cutout}
    draws = augment.Draws(rows[:, INDEX], *(rows[:, column] if on else None for column, on in steps.items()))
    settings = plain.scale, plain.offset, plain.shift, plain.mirrored is not None, plain.cutout
    return Batch(augment.fused(plain.images.contiguous(), draws, *settings), plain.labels_of(rows))
