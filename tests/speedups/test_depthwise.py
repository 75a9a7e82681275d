import copy

import pytest
import torch
from harness import assert_near
from torch import nn

from windtunnel.speedups.kernels import depthwise, tiles


def compare(device, dtype, shape, size, stride, bias):
    """With PyTorch in float64, on the same rounded inputs."""
    layer = nn.Conv2d(shape[1], shape[1], size, stride, size // 2, groups=shape[1], bias=bias).to(device)
    layer.weight.data = layer.weight.data.to(dtype).float()
    features = torch.randn(shape, device=device).to(dtype).requires_grad_()
    exact, wide = copy.deepcopy(layer).double(), features.detach().double().requires_grad_()
    assert depthwise.suits(layer)
    assert depthwise.takes(features, layer)
    ours, theirs = depthwise.fused(features, layer, dtype), exact(wide)
    ours.backward(arriving := torch.randn_like(ours))
    theirs.backward(arriving.double())
    assert_near(ours, theirs, dtype)
    assert_near(features.grad, wide.grad, dtype)
    for weight, right in zip(layer.parameters(), exact.parameters(), strict=True):
        assert_near(weight.grad, right.grad, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "stride", "sides", "bias"),
    [(3, 1, (8, 9), False), (3, 2, (15, 10), True), (5, 1, (1, 2), False), (5, 2, (8, 9), False), (7, 1, (8, 8), True)],
)
def test_values_and_gradients_are_pytorchs(device, size, stride, sides, bias):
    compare(device, torch.bfloat16 if device.type == "cuda" else torch.float16, (2, 6, *sides), size, stride, bias)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "stride"), depthwise.TILINGS)
def test_tensors_of_many_programs(size, stride):
    for shape in ((9, 144, 37, 30), (33, 96, 14, 15)):
        compare(torch.device("cuda"), torch.bfloat16, shape, size, stride, bias=size == 7)


def test_what_the_kernels_do_not_cover_is_left_to_pytorch():
    usual = {"in_channels": 4, "out_channels": 4, "kernel_size": 3, "padding": 1, "groups": 4}
    changes = [{"groups": 2}, {"out_channels": 8}, {"padding": 0}, {"dilation": 2}, {"stride": (1, 2)}, {"stride": 3}]
    for change in (*changes, {"kernel_size": (3, 1)}, {"padding_mode": "reflect"}):
        assert not depthwise.suits(nn.Conv2d(**usual | change))
    features = torch.zeros(2, 4, 3, 3)
    huge = features[:1].expand(tiles.MOST_ELEMENTS, -1, -1, -1)
    for other in (features[0], features[:0], features[:, :2], features.double(), huge):
        assert not depthwise.takes(other, nn.Conv2d(**usual))
