import copy
import random

import pytest
import torch
from harness import assert_near
from speedups.test_norm import random_images, random_layer

from windtunnel.speedups.channels_last import average_pool_gradient, repair_average_pooling
from windtunnel.speedups.kernels import bias, pool
from windtunnel.speedups.kernels.pool import Window

RESNET, VGG, SQUEEZENET = Window((3, 3), (2, 2), (1, 1)), Window((2, 2), (2, 2)), Window((3, 3), (2, 2), ceil_mode=True)


def compare(ours, theirs, inputs, dtype):
    """Values and gradients, against float64 on the same inputs. Each function gives one output or several."""
    results, arriving = [], None
    for function, exact in ((ours, False), (theirs, True)):
        own = [each.to(torch.float64 if exact else each.dtype, copy=True).requires_grad_() for each in inputs]
        outputs = function(*own)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        arriving = arriving or [torch.randn_like(output) for output in outputs]
        torch.autograd.backward(outputs, [each.to(outputs[0].dtype) for each in arriving])
        results.append([outputs[0], *(each.grad for each in own)])
    for one, other in zip(*results, strict=True):
        assert_near(one, other, dtype)


def rounded(values, dtype):
    """With the gradient of no rounding. Maxima tie where PyTorch's would in that dtype."""
    return values + (values.to(dtype).double() - values).detach()


def random_window(seed):
    draw = random.Random(seed)
    size, stride = (draw.randint(1, 4), draw.randint(2, 4)), (draw.randint(1, 3), draw.randint(1, 3))
    padding = tuple(draw.randint(0, side // 2) for side in size)
    return Window(size, stride, padding, draw.random() < 0.5, seed % 2 == 1, draw.random() < 0.5)


@pytest.mark.parametrize("seed", range(8))
def test_any_window_pools_as_in_pytorch(device, seed):
    window, features = random_window(seed), random_images((2, 8, 5, 6), device, torch.float16).round() - 3  # with ties
    assert pool.takes(features, window)
    compare(
        lambda x: pool.fused(x, window), lambda x: pool.reference(x.cpu(), window).to(device), [features], torch.float16
    )


@pytest.mark.parametrize("seed", [1, 3, 7])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_pytorchs_average_pool_has_the_cpus_gradient_once_repaired(device, seed, layout):
    window, features = random_window(seed), torch.randn(2, 8, 5, 6).contiguous(memory_format=layout).requires_grad_()
    output = pool.reference(features, window)
    (right,) = torch.autograd.grad(output, features, arriving := torch.randn_like(output))
    if device.type == "cuda":
        repair_average_pooling()
        (ours,) = torch.autograd.grad(pool.reference(own := features.to(device), window), own, arriving.to(device))
    else:
        ours = average_pool_gradient(arriving, features, *window[:4], window.counts_padding, None)
    torch.testing.assert_close(ours.cpu(), right, check_stride=True)


def test_the_output_has_pytorchs_size():
    for seed in range(300):
        window, features = random_window(seed), torch.zeros(1, 1, 4 + seed % 5, 4 + seed % 7)
        assert window.output_sides(features) == pool.reference(features, window).shape[2:]


def compare_bias_and_pool(device, dtype, shape, window):
    def theirs(features, added):
        return pool.reference(rounded(features + added[:, None, None], dtype).relu(), window)

    inputs = random_images(shape, device, dtype), (torch.randn(shape[1], device=device) - 3).to(dtype).float()
    compare(lambda features, added: pool.fused(features, window, added, True), theirs, inputs, dtype)


@pytest.mark.parametrize("window", [VGG, SQUEEZENET], ids=["2x2", "3x3"])
def test_a_bias_and_relu_before_the_pool(device, window):
    compare_bias_and_pool(device, torch.float16, (2, 72, 5, 6), window)


def compare_norm_and_pool(device, dtype, shape, window, readers, relu=True):
    layer = random_layer(shape[1], device)
    exact = copy.deepcopy(layer).double()

    def theirs(features):
        normalised = rounded(exact(features), dtype)
        return (pool.reference(normalised.relu() if relu else normalised, window),) * readers

    features = random_images(shape, device, dtype)
    compare(lambda x: pool.after_norm(x, layer, relu, window)[:readers], theirs, [features], dtype)
    for name in ("weight", "bias"):
        assert_near(getattr(layer, name).grad, getattr(exact, name).grad, dtype)
    assert_near(layer.running_var, exact.running_var, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("window", "readers", "relu"), [(RESNET, 2, True), (VGG, 1, True), (VGG, 1, False)])
def test_batchnorm_before_the_pool(device, window, readers, relu):
    compare_norm_and_pool(device, torch.float32, (2, 72, 5, 6), window, readers, relu)


def compare_bias(device, dtype, shape, activation):
    inputs = random_images(shape, device, dtype), torch.randn(shape[1], device=device).to(dtype).float()
    compare(
        lambda *given: bias.fused(*given, activation), lambda *given: bias.reference(*given, activation), inputs, dtype
    )


@pytest.mark.parametrize(("activation", "channels"), [("none", 5), ("relu", 72), ("silu", 8)])
def test_a_bias_and_its_activation(device, activation, channels):
    compare_bias(device, torch.float16, (3, channels, 7, 9), activation)


@pytest.mark.gpu
def test_tensors_that_fill_the_gpu():
    device, shape = torch.device("cuda"), (33, 96, 55, 53)
    compare_bias(device, torch.bfloat16, shape, "relu")
    compare_bias_and_pool(device, torch.bfloat16, shape, SQUEEZENET)
    compare_norm_and_pool(device, torch.bfloat16, shape, RESNET, 2)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_and_infinities_pass_as_in_pytorch(device):
    features = torch.full((1, 8, 4, 4), -torch.inf, device=device).half().contiguous(memory_format=torch.channels_last)
    features[0, 0, 1, 1], features[0, 1, 2, 2] = torch.nan, torch.inf
    ours, theirs = pool.fused(features, RESNET), pool.reference(features, RESNET)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert torch.equal(pool.fused(features, RESNET, features.new_zeros(8).float(), True).isnan(), theirs.isnan())


def test_what_the_kernels_do_not_cover_is_left_to_pytorch():
    features = torch.zeros(2, 4, 9, 9).contiguous(memory_format=torch.channels_last)
    assert pool.takes(features, VGG)
    for other in (features.contiguous(), features.double(), features[0], features[:0], features[:, :, :1, :1].clone()):
        assert not pool.takes(other, VGG)
    for window in (Window((9, 9), (1, 1)), Window((2, 2), (5, 5)), Window((2, 2), (2, 2), (2, 2))):
        assert not pool.takes(features, window)
