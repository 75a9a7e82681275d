import copy

import pytest
import torch
from harness import assert_near
from speedups.test_norm import random_images, random_layer
from torch import nn

from windtunnel.speedups.kernels import bottleneck, norm


def compare(device, dtype, shape, filters, relu, readers):
    """With PyTorch in float64, on the same rounded inputs. The features have a mean, as they do after a ReLU."""
    wide = (shape[0], filters, *shape[2:])
    layers = nn.Sequential(
        nn.Conv2d(shape[1], wide[1], 1, bias=False).to(device, dtype).float(), random_layer(wide[1], device)
    )
    inputs = random_images(shape, device, dtype).relu(), random_images(wide, device, dtype)
    arriving = [random_images(wide, device, dtype) for _ in range(readers)]
    results, passed = [], None
    for exact in (False, True):
        own = copy.deepcopy(layers).to(torch.float64 if exact else torch.float32)
        features, residual = (each.to(torch.float64 if exact else dtype, copy=True).requires_grad_() for each in inputs)
        added = residual if relu else None
        if exact:
            output = norm.reference(own[0](features), own[1], added, "none", False)
            outputs = [output * passed if relu else output] * readers  # within rounding of 0, either side is right
        else:
            outputs = bottleneck.fused(features, *own, added, relu)[:readers]
            passed = outputs[0] > 0
        torch.autograd.backward(outputs, [each.to(features.dtype) for each in arriving])
        gradients = [each.grad for each in (features, *own.parameters(), added) if each is not None]
        results.append(([output.relu() if exact and relu else outputs[0], *gradients], own.buffers()))
    for ours, theirs in zip(results[0][0], results[1][0], strict=True):
        assert_near(ours, theirs, dtype)
    torch.testing.assert_close(*([*buffers] for _, buffers in results), rtol=2e-4, atol=2e-4, check_dtype=False)


@pytest.mark.slow
@pytest.mark.parametrize(("relu", "readers"), [(True, 2), (False, 1)])
def test_values_gradients_and_statistics_are_pytorchs(device, relu, readers):
    compare(device, torch.float16, (3, 64, 5, 7), 128, relu, readers)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(65, 64, 55, 55), (33, 128, 27, 27), (9, 192, 27, 27), (129, 256, 13, 13)])
def test_tensors_that_fill_the_gpu(shape):
    compare(torch.device("cuda"), torch.bfloat16, shape, 4 * shape[1], True, 2)


def test_other_convolutions_and_small_batches_are_left_to_cudnn():
    usual = {"in_channels": 64, "out_channels": 256, "kernel_size": 1, "bias": False}
    for change in ({"stride": 2}, {"bias": True}, {"groups": 2}, {"out_channels": 128}, {"in_channels": 48}):
        assert not bottleneck.suits(nn.Conv2d(**usual | change))
    convolution, layer = nn.Conv2d(**usual), nn.BatchNorm2d(256)
    features = torch.empty((8, 64, 128, 128), dtype=torch.float16, memory_format=torch.channels_last)
    assert bottleneck.suits(convolution)
    assert bottleneck.takes(features, convolution, layer, None, torch.float16)
    assert not bottleneck.takes(features[:1, :, :4], convolution, layer, None, torch.float16)
    assert not bottleneck.takes(features, convolution, layer, features, torch.float16)
    with torch.no_grad():
        assert not bottleneck.takes(features, convolution, layer.eval(), None, torch.float16)
