"""Whole runs of layers through `Fusion`, against the plain model."""

from functools import partial

import pytest
import torch
from speedups.test_fusion import Net, assert_same_pass, strict_float32  # noqa: F401
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn import functional
from torchvision import models

from windtunnel.speedups.channels_last import to_channels_last
from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.fused_kernels.checks import FusionCheck
from windtunnel.speedups.fused_kernels.switch import Fusion
from windtunnel.speedups.kernels import bias, bottleneck, pool, stem_conv
from windtunnel.speedups.model_state.state import ModelState
from windtunnel.workloads.classifier.training.evaluation import evaluating


def assert_same_model(model, device, layers, shape=(2, 8, 6, 6)):
    """In training, and then in evaluation with the statistics that training has left."""
    to_channels_last(model.to(device))
    images = torch.randn(shape, device=device)
    plain = assert_same_pass(model, images, layers)
    with Fusion(model.eval(), None).applied(), torch.inference_mode():
        torch.testing.assert_close(model(images.clone()), plain.eval()(images.clone()), rtol=2e-3, atol=2e-4)


def convolution():
    layer = nn.Conv2d(8, 8, 3, padding=1)
    nn.init.normal_(layer.bias)
    return layer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after", "layers"),
    [
        (lambda: [nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, ceil_mode=True)], 1),
        (lambda: [nn.Hardswish(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(3), nn.AdaptiveAvgPool2d(1)], 2),
        (lambda: [nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)], 1),
        (lambda: [nn.BatchNorm2d(8), nn.AvgPool2d(3, 2, 1, count_include_pad=False)], 2),
        (lambda: [nn.BatchNorm2d(8).eval(), nn.MaxPool2d(2, dilation=2)], 0),
    ],
    ids=["bias and pool", "bias, then pools", "cancelled bias and pool", "cancelled bias", "frozen norm"],
)
def test_what_follows_a_convolution_with_a_bias(device, after, layers):
    assert_same_model(nn.Sequential(convolution(), *after()), device, layers)


@pytest.mark.slow
def test_pooling_functions_are_found_too(device):
    net = Net(lambda _, x: functional.avg_pool2d(functional.max_pool2d(x, 3, 1, padding=1), [2, 3], None, 1, True))
    assert_same_model(nn.Sequential(convolution(), net), device, 2)


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2


class OtherEpsilon(nn.BatchNorm2d):
    def forward(self, x):
        self.num_batches_tracked.add_(1)
        state = self.running_mean, self.running_var, self.weight, self.bias
        return functional.batch_norm(x, *state, self.training, self.momentum, 0.5)


@pytest.mark.parametrize(("kind", "layers"), [(BatchNormAct2d, 1), (Doubled, 1), (OtherEpsilon, 0)])
def test_a_subclass_is_fused_if_it_does_batchnorms_own_work(device, kind, layers):
    assert_same_model(nn.Sequential(kind(8)), device, layers)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.BatchNorm2d(8)

    def forward(self, *inputs, **options):
        return self.function(self.norm, *inputs, **options)


def appends(norm, values):
    values.append(norm(values[0]))
    return values[-1]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, values):
        return values

    @staticmethod
    def backward(_, gradient):
        return -gradient


class Reversal(nn.Module):
    def forward(self, x):
        return Reversed.apply(x)


@pytest.mark.parametrize(
    ("function", "call", "layers"),
    [
        (lambda norm, x, by, skip=None: norm(x) * by + skip, lambda b, x: b(x, 2, skip=x) + b(x, 3, skip=-x), 1),
        (lambda norm, values: norm(sum(values)), lambda block, x: block([x, x * x]), 1),
        (appends, lambda block, x: block(values := [x]) * len(values), 0),
        (lambda norm, x, other: norm(x), lambda block, x: block(x, object()), 0),
    ],
    ids=["keywords", "a list", "a changed list", "an object"],
)
def test_a_block_may_take_any_arguments(device, function, call, layers):
    net = Net(lambda net, x: call(net.block, x) if x.sum() > -1e9 else x)
    net.block = Block(function)
    assert_same_pass(net.to(device), torch.randn(2, 8, 3, 3, device=device), layers)


def test_a_wrappers_own_backward_pass_is_kept(device):
    assert_same_model(nn.Sequential(nn.BatchNorm2d(8), Reversal()), device, 1)


def check_kernels(model, images, dtype):
    """Run the warm-up's checks, and return the layers in whose place a kernel ran."""
    model.to(images.device, memory_format=torch.channels_last)
    fusion, labels = Fusion(model, dtype if images.is_cuda else None), torch.arange(len(images), device=images.device)

    def forward():
        with torch.autocast(images.device.type, dtype), fusion.applied():
            logits = model(images.contiguous(memory_format=torch.channels_last)).flatten(1)
        return logits, functional.cross_entropy(logits.float(), labels)

    check = FusionCheck(fusion, partial(evaluating, model), ModelState(model, copy_tensors=True))
    check.check_tracing(forward)
    check.check_kernels(forward)
    with torch.no_grad():
        check.check_kernels(forward, training=False)
    return {name for name, layer in model.named_modules() if layer in fusion.state.ran}


@pytest.fixture
def small_network(monkeypatch):
    monkeypatch.setattr(bottleneck, "_LEAST_ROWS", 0)
    stem = nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(2)
    shortcut = nn.Sequential(nn.Conv2d(64, 256, 1, bias=False), nn.BatchNorm2d(256))
    return nn.Sequential(*stem, models.resnet.Bottleneck(64, 64, 1, shortcut), nn.Conv2d(256, 8, 1))


@pytest.mark.gpu
def test_the_warm_up_accepts_the_kernels(small_network):
    ran = check_kernels(small_network, torch.randn(8, 3, 32, 32, device="cuda"), torch.float16)
    assert ran == {"0", "3.bn1", "3.bn2", "3.conv3", "3.bn3", "3.downsample.0", "3.downsample.1", "4"}


@pytest.mark.parametrize("kernel", [stem_conv, pool, bias, bottleneck], ids=lambda one: one.__name__)
def test_the_warm_up_refuses_a_wrong_kernel(device, small_network, monkeypatch, kernel):
    if kernel is bottleneck and device.type == "cpu":
        pytest.skip("takes seconds in Triton's interpreter")

    def wrong(*given, right=kernel.fused):
        output = right(*given)
        return tuple(1.1 * each for each in output) if isinstance(output, tuple) else 1.1 * output

    monkeypatch.setattr(kernel, "fused", wrong)
    model = small_network if kernel is bottleneck else small_network[:3].append(nn.Conv2d(64, 8, 1))
    with pytest.raises(CannotUse, match="the output of model"):
        check_kernels(model, torch.randn(2, 3, 12, 12, device=device), torch.float16)
