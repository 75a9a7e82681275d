"""Puts the augmentation kernel behind a feed whose images lie on the device."""

from torch import Tensor

from windtunnel.data.augment import Batch, BatchMaker
from windtunnel.data.feeds import DeviceFeed, Feed
from windtunnel.data.order import CUT_LEFT, CUT_TOP, DOWN, FLIP, INDEX, RIGHT, VERTICAL_FLIP
from windtunnel.kernels import augment


def fuse_feed(feed: Feed) -> None:
    """The kernel does not resample, so crops stay with PyTorch."""
    if isinstance(feed, DeviceFeed) and isinstance(plain := feed.make, BatchMaker) and not plain.crop:
        feed.make = lambda rows: fused_batch(plain, rows)


def fused_batch(plain: BatchMaker, rows: Tensor) -> Batch:
    assert isinstance(plain.images, Tensor)
    steps = {DOWN: plain.shift, RIGHT: plain.shift, FLIP: plain.flip, VERTICAL_FLIP: plain.vertical_flip}
    steps |= {CUT_TOP: plain.cutout, CUT_LEFT: plain.cutout}
    draws = augment.Draws(rows[:, INDEX], *(rows[:, column] if on else None for column, on in steps.items()))
    settings = plain.scale, plain.offset, plain.shift, plain.mirrored is not None, plain.cutout
    return Batch(augment.fused(plain.images.contiguous(), draws, *settings), plain.labels_of(rows))
