import copy

import pytest
import torch
from harness import assert_near
from torch import nn

from windtunnel.speedups.kernels import stem_conv


def compare(device, dtype, shape, *options):
    layer = nn.Conv2d(shape[1], *options, bias=False).to(device, dtype).float()
    images = torch.randn(shape, device=device).to(dtype).to(torch.float32, memory_format=torch.channels_last)
    exact = copy.deepcopy(layer).double()
    assert stem_conv.suits(layer)
    assert stem_conv.takes(images, layer)
    ours, theirs = stem_conv.fused(images, layer, dtype), exact(images.double())
    ours.backward(arriving := torch.randn_like(ours))
    theirs.backward(arriving.double())
    assert_near(ours, theirs, dtype)
    assert_near(layer.weight.grad, exact.weight.grad, torch.float32)


@pytest.mark.parametrize(
    ("channels", "options"), [(3, (64, 7, 2, 3)), (3, (96, 7, 2, 0)), (1, (24, 11, 4, 2))], ids=str
)
def test_values_and_gradients_are_pytorchs(device, channels, options):
    compare(device, torch.float16, (2, channels, 18, 15), *options)


@pytest.mark.gpu
def test_images_that_fill_the_gpu():
    compare(torch.device("cuda"), torch.bfloat16, (5, 3, 224, 224), 64, 7, 2, 3)


def test_other_convolutions_are_left_to_cudnn():
    usual = {"in_channels": 3, "out_channels": 8, "kernel_size": 7, "stride": 2}
    changes = {"stride": 1}, {"stride": 8}, {"kernel_size": (7, 5)}, {"dilation": 2}, {"padding_mode": "reflect"}
    for change in (*changes, {"in_channels": 5}, {"out_channels": 192}):
        assert not stem_conv.suits(nn.Conv2d(**usual | change))
    images = torch.zeros(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    for other in (images.contiguous(), images[:, :, :4, :4].clone(), images.double(), images.clone().requires_grad_()):
        assert not stem_conv.takes(other, nn.Conv2d(**usual))
