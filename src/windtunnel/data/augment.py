"""Stored images and rows in, a batch out. The same code runs in a loader's worker and on the GPU."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from windtunnel.data.order import DOWN, FLIP, INDEX, REAL, RIGHT

IGNORED = -100  # the label of padding; cross_entropy skips it


class Batch(NamedTuple):
    images: Tensor  # float32 (N, 3, H, W), normalised
    labels: Tensor


def shift_for(size: int) -> int:
    """Pixels each way: 4 for CIFAR, 1 for digits."""
    return max(1, size // 8)


class BatchMaker:
    """Shifts over a black border, flips and normalises, without ever waiting for the device."""

    def __init__(
        self,
        images: Tensor,
        labels: Tensor,
        mean: tuple[float, ...],
        std: tuple[float, ...],
        shift: int = 0,
        flip: bool = False,
        channels_last: bool = False,
    ) -> None:
        self.images, self.labels, self.shift, self.flip = images, labels, shift, flip
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        centre, spread = (torch.tensor(v, device=images.device).view(3, 1, 1) for v in (mean, std))
        self.scale, self.offset = 1 / (255 * spread), -centre / spread

    def __call__(self, rows: Tensor) -> Batch:
        pixels = self.images.index_select(0, rows[:, INDEX])
        if self.shift:
            pixels = self._shifted(pixels, rows)
        if self.flip:
            pixels = torch.where(rows[:, FLIP].bool().view(-1, 1, 1, 1), pixels.flip(2), pixels)
        planes = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=self.layout)
        labels = self.labels.index_select(0, rows[:, INDEX]).masked_fill_(rows[:, REAL] == 0, IGNORED)
        return Batch(planes.mul_(self.scale).add_(self.offset), labels)

    def _shifted(self, pixels: Tensor, rows: Tensor) -> Tensor:
        count, height, width, _ = pixels.shape
        padded = functional.pad(pixels, (0, 0) + (self.shift,) * 4)
        windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
        return windows[torch.arange(count, device=rows.device), rows[:, DOWN], rows[:, RIGHT]]
