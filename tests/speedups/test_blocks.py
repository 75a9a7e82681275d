"""Concatenation, squeeze-and-excitation and stochastic depth, through their patterns, against PyTorch's own layers."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from timm.layers import SEModule
from timm.models import _efficientnet_blocks as timm_blocks
from torch import nn
from torch.nn import functional
from torchvision import models, ops

from windtunnel.speedups.comparison import StepResult, relative_error, relative_errors
from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.fused_kernels.checks import FusionCheck
from windtunnel.speedups.fused_kernels.patterns import rewrite
from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.fused_kernels.switch import Fusion
from windtunnel.speedups.fused_kernels.tracing import traced
from windtunnel.speedups.kernels import concat, concat_norm, depthwise, squeeze_excitation, stochastic_depth
from windtunnel.speedups.model_state.state import ModelState
from windtunnel.workloads.classifier.training.evaluation import evaluating


class Net(nn.Module):
    """Its pass is the function given."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.conv, self.other = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        self.one, self.two, self.three = (nn.BatchNorm2d(8 * pieces) for pieces in (1, 2, 3))
        self.drop = ops.StochasticDepth(0.3, "row")

    def forward(self, x):
        return self.function(self, x)


def dense(layers=2, first=12, growth=6):
    block = models.densenet._DenseBlock(layers, first, 1, growth, 0.0)
    return nn.Sequential(block, nn.BatchNorm2d(first + layers * growth), nn.SiLU())


def mobile(channels=8):
    config = models.efficientnet.MBConvConfig(3, 3, 1, channels, channels, 1)
    return models.efficientnet.MBConv(config, 0.4, nn.BatchNorm2d)


def compare(model, shape, device, dtype=torch.float32, allowed=1e-4):
    """Train for one step and evaluate, with kernels and without. Return the classes that they replaced."""
    for name, weight in model.named_parameters():
        nn.init.normal_(weight, 0.5 * name.endswith("weight") * (weight.dim() == 1), weight[0].numel() ** -0.5 / 2)
    model, images = model.to(device, memory_format=torch.channels_last), 2 * torch.randn(shape, device=device) + 1
    plain, fusion, results = copy.deepcopy(model), Fusion(model, None), []
    for one in (model, plain):
        torch.manual_seed(1)
        features = images.to(dtype, copy=True, memory_format=torch.channels_last).requires_grad_()
        with fusion.applied(), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            output = one(features * 1)
            with torch.no_grad():
                evaluated = one.eval()(features * 1)
        output.backward(torch.randn(output.shape, device=device).to(output))
        results.append((StepResult.of(one, []), output, evaluated, features.grad))
    (ours, *tensors), (theirs, *right) = results
    errors = relative_errors(ours.gradients, theirs.gradients) | relative_errors(ours.buffers, theirs.buffers)
    errors |= dict(zip(("output", "evaluated", "input"), map(relative_error, tensors, right), strict=True))
    assert all(tensor.isfinite().all() for tensor in right)
    assert {name: error for name, error in errors.items() if error > allowed} == {}
    return {type(layer).__name__ for layer in fusion.state.ran}


@pytest.fixture(autouse=True)
def strict_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "shape", "replaced"),
    [
        (dense, (3, 12, 7, 5), {"BatchNorm2d"}),
        (lambda: models.squeezenet.Fire(8, 4, 72, 6), (3, 8, 7, 5), {"Fire"}),
        (mobile, (4, 8, 7, 5), {"BatchNorm2d", "Conv2d"}),
        (
            lambda: timm_blocks.DepthwiseSeparableConv(6, 6, drop_path_rate=0.4, se_layer=SEModule),
            (4, 6, 3, 2),
            {"Conv2d"},
        ),
        (lambda: ops.SqueezeExcitation(136, 18, scale_activation=nn.Hardsigmoid), (2, 136, 2, 3), {"Conv2d"}),
        (lambda: ops.SqueezeExcitation(8, 2), (1, 8, 12, 11), {"Conv2d"}),
    ],
    ids=["dense", "fire", "mobile", "timm", "wide gate", "large image"],
)
def test_a_block_trains_as_it_does_plainly(device, build, shape, replaced):
    assert compare(build(), shape, device) >= replaced


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: dense(4, 96, 32), (37, 96, 29, 31)),
        (lambda: models.squeezenet.Fire(64, 16, 192, 64), (37, 64, 29, 31)),
        (lambda: mobile(48), (137, 48, 15, 14)),
    ],
    ids=["dense", "fire", "mobile"],
)
def test_blocks_that_fill_the_gpu_in_half_precision(build, shape):
    torch.manual_seed(0)
    assert compare(build(), shape, torch.device("cuda"), torch.float16, allowed=0.1)


def changes_a_piece(net, x):
    first = net.one(torch.cat([x], 1)).sin()
    x *= 2
    return net.two(torch.cat([x, first], 1))


def drops_the_last_reader(net, x):
    y = net.conv(x)
    kept = net.two(torch.cat([x, y], 1))
    net.three(torch.cat([x, y, y], dim=1))
    return kept


def changes_the_concatenation(net, x):
    joined = torch.cat([net.conv(x).relu(), x, functional.silu(net.other(x))], 1)
    joined *= 2
    return joined


@pytest.mark.parametrize(
    "function",
    [
        changes_a_piece,
        drops_the_last_reader,
        changes_the_concatenation,
        lambda net, x: torch.cat([y := net.conv(x).relu(), y], 1),
        lambda net, x: torch.cat([net.conv(x).relu(), x.double()], 1).float(),
        lambda net, x: net.two(torch.cat([x.half(), net.conv(x)], 1)),
        lambda net, x: net.one(torch.cat([x, net.conv(x)], 2)),
        lambda net, x: (y := net.one(x)) * net.other(net.conv(y.mean((2, 3), True)).relu()).sigmoid() + y,
        lambda net, x: x * net.other(net.conv(x.mean((1, 3), True).expand(-1, 8, -1, -1))).sigmoid(),
    ],
)
def test_unusual_passes_keep_their_meaning(device, function):
    compare(Net(function), (2, 8, 3, 2), device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "owner", "name"),
    [
        (lambda: dense(1, 8, 8), concat_norm.Concatenation, "normalised"),
        (lambda: models.squeezenet.Fire(8, 8, 8, 8), concat, "fused"),
        (lambda: ops.SqueezeExcitation(8, 2), squeeze_excitation, "fused"),
        (lambda: Net(lambda net, x: net.drop(net.one(x)) + x), stochastic_depth, "fused"),
        (lambda: nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, groups=8)), depthwise, "fused"),
    ],
    ids=["dense", "fire", "squeeze-excitation", "stochastic-depth", "depthwise"],
)
def test_the_warm_up_passes_a_right_kernel_and_refuses_a_wrong_one(device, monkeypatch, build, owner, name):
    model = build().to(device, memory_format=torch.channels_last)
    images = torch.randn(4, 8, 3, 2, device=device).to(torch.float16, memory_format=torch.channels_last)
    fusion, right = Fusion(model, None), getattr(owner, name)

    def forward():
        with fusion.applied(), torch.autocast(device.type, torch.float16):
            output = model(images)
        return output, output.float().sin().mean()

    check = FusionCheck(fusion, partial(evaluating, model), ModelState(model, copy_tensors=True))
    check.check_tracing(forward)
    check.check_kernels(forward)
    monkeypatch.setattr(owner, name, lambda *given: 1.1 * right(*given))
    with pytest.raises(CannotUse, match="the output of model"):
        check.check_kernels(forward)


@pytest.mark.gpu
def test_a_whole_densenet_passes_the_warm_up_in_bfloat16():
    """Only BatchNorms read its stem, so the stem's gradient is what is left when large sums cancel."""
    torch.manual_seed(0)
    model = models.densenet121(num_classes=10).to("cuda", memory_format=torch.channels_last)
    images = functional.interpolate(torch.randn(64, 3, 8, 8, device="cuda"), size=224, mode="bilinear")
    labels, fusion = torch.randint(10, (64,), device="cuda"), Fusion(model, None)

    def forward():
        with fusion.applied(), torch.autocast("cuda", torch.bfloat16):
            logits = model(images.contiguous(memory_format=torch.channels_last))
        return logits, functional.cross_entropy(logits.float(), labels)

    FusionCheck(fusion, partial(evaluating, model), ModelState(model, copy_tensors=True)).check_kernels(forward)
    assert all(layer in fusion.state.ran for layer in model.modules() if isinstance(layer, nn.BatchNorm2d))


def test_a_mean_gradient_below_the_rounding_step_is_still_taken_out(device):
    """BatchNorm's input gradients add up to 0. In a large batch, what it subtracts for that is tiny beside each."""
    piece, arriving = torch.randn(2, 4, 8, 16, 32, device=device)
    arriving = arriving - arriving.mean((0, 2, 3), keepdim=True) + 1e-4
    layer, piece = nn.BatchNorm2d(8).to(device), (3 * piece).half().requires_grad_()
    centred = functional.batch_norm(piece.detach().float(), None, None, training=True)
    arriving = (arriving - centred * (arriving * centred).mean((0, 2, 3), keepdim=True)).half()
    concat_norm.Concatenation(8).normalised([piece], layer, "none").backward(arriving)
    assert piece.grad.double().sum().abs() < 0.1 * arriving.double().sum() / 3


def test_tensors_without_a_version_are_left_to_pytorch():
    shared, layer = concat_norm.Concatenation(8), nn.BatchNorm2d(8)
    assert shared.takes([torch.zeros(2, 8, 2, 2)], layer)
    with torch.inference_mode():
        assert not shared.takes([torch.zeros(2, 8, 2, 2)], layer)


def fused_layers(module):
    graph = traced(module)
    rewrite(graph, FusionState(None))
    called = (graph.get_submodule(node.target) for node in graph.graph.nodes if node.op == "call_module")
    return graph, [*called]


def test_a_dense_block_and_its_transition_share_one_concatenation():
    graph, layers = fused_layers(dense(layers=3))
    assert Counter(type(layer).__name__ for layer in layers)["ConcatNormLayer"] == 4
    assert [node.args for node in graph.graph.nodes if node.op == "call_function"] == [(30,)]


@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_only_the_pointwise_convolutions_of_an_inverted_residual_are_left(library):
    options = {"exp_ratio": 3, "act_layer": nn.SiLU, "se_layer": timm_blocks.SqueezeExcite, "drop_path_rate": 0.1}
    _, layers = fused_layers(timm_blocks.InvertedResidual(8, 8, **options) if library == "timm" else mobile())
    names = ["Conv2d", "NormLayer", "DepthwiseLayer", "SqueezeExcitationLayer", "Conv2d", "StochasticDepthLayer"]
    assert [type(layer).__name__ for layer in layers] == names
    assert layers[3].activation == "silu"
