import copy

import pytest
import torch
from harness import assert_near
from torch import nn

from windtunnel.speedups.kernels import rgb_conv

LAYERS = [
    {"out_channels": 64, "kernel_size": 3, "padding": 1, "bias": False},
    {"out_channels": 24, "kernel_size": 2},
    {"out_channels": 5, "kernel_size": 3, "stride": 2, "padding": 2},
]


def rounded_parts(options, device, half):
    layer = nn.Conv2d(3, **options).to(device, half).float()
    return torch.randn(7, 3, 13, 10, device=device).to(half).float(), layer, copy.deepcopy(layer).double()


@pytest.mark.parametrize("options", LAYERS, ids=str)
def test_values_and_gradients_are_pytorchs(device, half, options):
    activation = "none" if "bias" in options else "relu"
    images, layer, exact = rounded_parts(options, device, half)
    assert rgb_conv.suits(layer)
    assert rgb_conv.takes(images, layer)
    ours, theirs = (
        rgb_conv.fused(images, layer, activation, half),
        rgb_conv.reference(images.double(), exact, activation),
    )
    arriving = torch.randn_like(ours)
    ours.backward(arriving)
    theirs.backward(arriving.double())
    assert ours.dtype == half
    assert_near(ours, theirs, half)
    for own, other in zip(layer.parameters(), exact.parameters(), strict=True):
        assert_near(own.grad, other.grad, torch.float32)


@pytest.mark.parametrize("trains", [False, True])
def test_the_activation_follows(device, half, trains):
    images, layer, exact = rounded_parts(LAYERS[1], device, half)
    ours = rgb_conv.fused(images, layer.requires_grad_(trains), "gelu", half)
    assert ours.requires_grad == trains
    assert_near(ours, rgb_conv.reference(images.double(), exact, "gelu"), half)


def test_other_convolutions_are_left_to_cudnn():
    changes = [{"kernel_size": 7}, {"kernel_size": (1, 3)}, {"dilation": 2}, {"groups": 3}, {"padding": "same"}]
    for change in (*changes, {"in_channels": 4}, {"padding_mode": "reflect"}, {"stride": (1, 2)}):
        assert not rgb_conv.suits(nn.Conv2d(**{"in_channels": 3, "out_channels": 6, "kernel_size": 3} | change))
    assert not rgb_conv.takes(torch.zeros(2, 3, 8, 8, requires_grad=True), nn.Conv2d(3, 6, 3))
