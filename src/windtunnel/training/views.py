"""The data.test_views switch: an image is scored together with its mirror image and with shifted copies."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional


def further_views(images: Tensor, views: int) -> Iterator[tuple[Tensor, float]]:
    """Each with its weight, where the image itself has 1."""
    if views >= 2:
        yield images.flip(3), 1.0
    if views == 6:
        side, padded = images.shape[3], functional.pad(images, (1, 1, 1, 1), "reflect")
        for start in (0, 2):
            shifted = padded[:, :, start : start + side, start : start + side]
            yield shifted, 0.5
            yield shifted.flip(3), 0.5
