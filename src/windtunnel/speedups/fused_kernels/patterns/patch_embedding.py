"""The convolution that cuts images into patches, as one copy and a matrix product.

Its windows don't overlap, so the copy is no larger than the images. cuDNN has no fast kernel for so few channels.
"""

from torch import Tensor, nn

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.state import FusionState, half_dtype
from windtunnel.speedups.kernels import linear, operands

LAYERS = (nn.Conv2d,)
_MOST_CHANNELS = 4


class PatchEmbedding(nn.Module):
    def __init__(self, layer: nn.Conv2d, state: FusionState) -> None:
        super().__init__()
        self.layer, self.state = layer, state

    def forward(self, images: Tensor) -> Tensor:
        layer = self.layer
        if self.state.kernels and self._takes(images) and (dtype := half_dtype(images)):
            height, width = layer.kernel_size
            # (image, patch's y, patch's x, y, x, channel)
            patches = images.unflatten(3, (-1, width)).unflatten(2, (-1, height)).permute(0, 2, 4, 3, 5, 1)
            rows = patches.new_empty(patches.shape, dtype=dtype).copy_(patches).flatten(3)
            weight = layer.weight.permute(0, 2, 3, 1).flatten(1)
            if linear.takes(rows, weight, layer.bias):
                self.state.ran.add(layer)
                return self.state.watched(layer, linear.fused(rows, weight, layer.bias, dtype).permute(0, 3, 1, 2))
        return self.state.watched(layer, layer(images))

    def _takes(self, images: Tensor) -> bool:
        if not operands.is_plain(images) or images.dim() != 4 or images.shape[1] != self.layer.in_channels:
            return False
        return not any(side % patch for side, patch in zip(images.shape[2:], self.layer.kernel_size, strict=True))


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.Conv2d):
        layer = editor.layer(node, nn.Conv2d)
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        cuts_patches = geometry == (layer.kernel_size, (0, 0), (1, 1), 1) and min(layer.kernel_size) > 1
        if cuts_patches and layer.in_channels <= _MOST_CHANNELS:
            editor.replace([node], PatchEmbedding(layer, editor.state), node.args)
