"""A shallow, wide network for short runs on small images, after Keller Jordan's cifar10-airbench."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

_FIRST_WIDTH = 24  # both signs of the 12 directions of a 2 x 2 colour patch, for model.whiten
# So small that the head and the normalisations' offsets, which need a far larger step, can share a learning rate.
_SCORE_SCALE = 1 / 72


class Sprint(nn.Module):
    def __init__(self, num_classes: int, widths: Sequence[int] = (64, 256, 256)) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, _FIRST_WIDTH, 2)
        blocks = (_block(inputs, outputs) for inputs, outputs in pairwise([_FIRST_WIDTH, *widths]))
        self.blocks = nn.Sequential(nn.GELU(), *blocks)
        self.head = nn.Linear(widths[-1], num_classes, bias=False)
        nn.init.normal_(self.head.weight, std=1 / (widths[-1] * _SCORE_SCALE))

    def forward(self, images: Tensor) -> Tensor:
        features = self.blocks(self.patches(images))
        return self.head(features.amax((2, 3))) * _SCORE_SCALE


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        _convolution(inputs, outputs),
        nn.MaxPool2d(2),
        _norm(outputs),
        nn.GELU(),
        _convolution(outputs, outputs),
        _norm(outputs),
        nn.GELU(),
    )


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    """Its first filters start by passing their channel on."""
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight[:inputs])
    return layer


def _norm(width: int) -> nn.BatchNorm2d:
    """Its statistics must keep up with a few hundred large steps."""
    layer = nn.BatchNorm2d(width, momentum=0.4)
    layer.weight.requires_grad = False
    return layer
