import copy

import pytest
import torch
from harness import assert_near
from torch import nn

from windtunnel.speedups.kernels import norm

# Odd sides, channels that fill no tile, several tiles across, and several for each program.
SHAPES = [(3, 5, 7, 9), (2, 136, 2, 3), (5, 64, 13, 8)]
KINDS = [("none", ""), ("relu", ""), ("gelu", "pool"), ("silu", "pool"), ("relu", "residual"), ("gelu", "residual")]


def random_layer(channels, device):
    layer = nn.BatchNorm2d(channels, eps=1e-3, momentum=0.3)
    for tensor in (layer.weight, layer.bias, layer.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(layer.running_var, 0.5, 2)
    return layer.to(device)


def random_images(shape, device, dtype):
    return (2 * torch.randn(shape, device=device) + 1).to(dtype, memory_format=torch.channels_last)


def compare(device, dtype, shape, activation, extra, readers=1):
    """With PyTorch in float64, on the same rounded inputs."""
    pool, layer = extra == "pool", random_layer(shape[1], device)
    smaller = (*shape[:2], shape[2] >> pool, shape[3] >> pool)
    inputs = [random_images(shape, device, dtype), random_images(smaller, device, dtype)]
    arriving = [random_images(smaller, device, dtype) for _ in range(readers)]
    results = []
    for exact in (False, True):
        own = copy.deepcopy(layer).to(torch.float64 if exact else torch.float32)
        features, residual = (each.to(torch.float64 if exact else dtype, copy=True).requires_grad_() for each in inputs)
        added = residual if extra == "residual" else None
        if exact:
            outputs = [norm.reference(features, own, added, activation, pool)] * readers
        else:
            assert norm.takes(features, own, added, pool)
            outputs = norm.fused(features, own, added, activation, pool)[-readers:]
        torch.autograd.backward(outputs, [each.to(features.dtype) for each in arriving])
        gradients = [each.grad for each in (features, own.weight, own.bias, residual) if each.grad is not None]
        results.append(([outputs[0], *gradients], own.state_dict().values()))
    for ours, theirs in zip(results[0][0], results[1][0], strict=True):
        assert_near(ours, theirs, dtype)
    for ours, theirs in zip(results[0][1], results[1][1], strict=True):
        assert_near(ours, theirs, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "extra"), KINDS)
def test_values_gradients_and_statistics_are_pytorchs(device, half, activation, extra):
    for shape in SHAPES if half == torch.float16 else SHAPES[-1:]:
        compare(device, half, shape, activation, extra)


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "extra"), [("relu", ""), ("gelu", "pool"), ("relu", "residual"), ("silu", "")])
def test_two_readers_gradients_are_added_in_float32_too(device, activation, extra):
    compare(device, torch.float32, SHAPES[-1], activation, extra, readers=2)


@pytest.mark.parametrize("activation", ["relu6", "gelu_tanh", "hardswish"])
def test_the_further_activations(device, activation):
    compare(device, torch.float32, (3, 64, 3, 3), activation, "residual")


@pytest.mark.gpu
@pytest.mark.parametrize(("activation", "extra"), [("gelu", "pool"), ("relu", "residual")])
def test_tensors_that_fill_the_gpu(activation, extra):
    compare(torch.device("cuda"), torch.float16, (301, 192, 31, 29), activation, extra)


@pytest.mark.parametrize("pool", [False, True])
def test_evaluation_reads_the_running_statistics_and_leaves_them(device, pool):
    layer, features = random_layer(64, device).eval(), random_images((3, 64, 5, 4), device, torch.float16)
    before = copy.deepcopy(layer)
    assert not norm.takes(features, layer, None, pool)  # frozen statistics have another gradient
    with torch.no_grad():
        output, _ = norm.fused(features, layer, None, "gelu", pool)
        torch.testing.assert_close(layer.state_dict(), before.state_dict(), rtol=0, atol=0)
        assert_near(output, norm.reference(features.double(), before.double(), None, "gelu", pool), torch.float16)


def test_a_large_mean_does_not_drown_the_variance(device):
    features = random_images((4, 64, 8, 8), device, torch.float32) + 10_000
    layer = nn.BatchNorm2d(64, momentum=1.0).to(device)
    norm.fused(features, layer, None, "silu", False)
    assert_near(layer.running_var, features.double().var((0, 2, 3)), torch.float32)


@pytest.mark.parametrize(("activation", "pool"), [("relu", False), ("gelu", True)])
@pytest.mark.parametrize("value", [float("inf"), float("nan")])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_overflow_stays_visible_to_the_loss_scaler(device, activation, pool, value):
    features = random_images((2, 64, 4, 4), device, torch.float16)
    features[1, 3, 1, 1] = value
    output, _ = norm.fused(features, random_layer(64, device), None, activation, pool)
    assert output.isnan().all((0, 2, 3)).nonzero().tolist() == [[3]]


def test_a_tie_in_a_window_goes_to_its_first_place(device):
    features = random_images((2, 64, 2, 2), device, torch.float16).repeat_interleave(2, 2).repeat_interleave(2, 3)
    output, _ = norm.fused(features.requires_grad_(), random_layer(64, device), None, "gelu", True)
    output.backward(torch.randn_like(output))
    assert features.grad.count_nonzero() == features.grad[:, :, ::2, ::2].count_nonzero() > 0


def test_what_the_kernels_do_not_cover_is_left_to_pytorch():
    features, layer = torch.zeros(2, 4, 2, 2), nn.BatchNorm2d(4)
    assert norm.takes(features, layer, features, False)
    assert not norm.takes(features, layer, features[:, :, :1], False)
    assert not norm.takes(features, layer, features.half(), False)
    assert not norm.takes(features[:1], layer, None, True)
    assert not norm.takes(features.double(), layer, None, False)
    for options in ({"affine": False}, {"track_running_stats": False}, {"momentum": None}):
        assert not norm.takes(features, nn.BatchNorm2d(4, **options), None, False)
