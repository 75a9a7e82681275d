import copy
import random
from functools import partial

import pytest
import torch
from torch import nn
from torchvision import models

from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.fused_kernels.checks import FusionCheck
from windtunnel.speedups.fused_kernels.patterns import rewrite
from windtunnel.speedups.fused_kernels.patterns.batch_norm import NormLayer
from windtunnel.speedups.fused_kernels.patterns.second_consumer import for_second_consumer
from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.fused_kernels.switch import Fusion
from windtunnel.speedups.fused_kernels.tracing import traced
from windtunnel.speedups.model_state.state import ModelState
from windtunnel.workloads.classifier.models.builtin import tiny
from windtunnel.workloads.classifier.models.sprint import Sprint
from windtunnel.workloads.classifier.training.evaluation import evaluating


class Net(nn.Module):
    """Its pass is the function given."""

    def __init__(self, function):
        super().__init__()
        self.function, self.seen, self.count = function, [], 0
        self.conv, self.other = nn.Conv2d(8, 8, 1, bias=False), nn.Conv2d(8, 8, 1, bias=False)
        self.norm, self.relu, self.drop = nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(0.5)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def runs(module):
    """Each fused norm as (activation, pools, adds)."""
    graph = traced(module)
    rewrite(graph, FusionState(None))
    calls = [(node, graph.get_submodule(node.target)) for node in graph.graph.nodes if node.op == "call_module"]
    return [(one.activation, one.pool, node.args[1] is not None) for node, one in calls if type(one) is NormLayer]


def test_whole_runs_of_layers_become_one_call():
    block = models.resnet18().layer2[0]
    assert runs(block) == [("relu", False, False), ("none", False, False), ("relu", False, True)]
    assert runs(Sprint(10)) == [("gelu", True, False), ("gelu", False, False)] * 3
    assert runs(Sprint(10, residual=True).blocks[1][-1]) == [("gelu", False, False), ("gelu", False, True)]
    chain = nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(8), nn.GELU("tanh"))
    assert runs(chain) == [("gelu_tanh", False, False)]


def assert_same_pass(model, images, fused_layers=None):
    """In float32, where only the order of the sums differs."""
    plain, fusion = copy.deepcopy(model), Fusion(model, None)
    results = []
    for one in (plain, model):
        torch.manual_seed(1)
        random.seed(1)
        for _ in range(2):
            with fusion.applied():
                scores = one(images.clone(memory_format=torch.channels_last))
            scores.square().mean().backward()
        results.append((scores, one.state_dict(), [weight.grad for weight in one.parameters()]))
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4)
    assert not any("forward" in vars(module) for module in model.modules())
    assert fused_layers in (None, len(fusion.state.ran))
    return plain


@pytest.fixture(autouse=True)
def strict_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "shape", "layers"),
    [
        (lambda: tiny(10), (4, 3, 6, 6), 3),
        (lambda: Sprint(10, (8, 16), residual=True), (4, 3, 12, 12), 6),
        (lambda: nn.Sequential(*resnet_blocks()), (4, 8, 6, 6), 6),
    ],
    ids=["tiny", "sprint", "resnet"],
)
def test_a_model_trains_as_it_does_plainly(device, build, shape, layers):
    assert_same_pass(build().to(device), torch.randn(shape, device=device), layers)


def resnet_blocks():
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2), nn.BatchNorm2d(16))
    block = models.resnet.BasicBlock
    return nn.BatchNorm2d(8), nn.ReLU(), block(8, 8), block(8, 16, 2, shortcut)


def frozen_part(net, x):
    with torch.no_grad():
        x = net.other(x)
    return net.norm(net.conv(x))


def counts(net, x):
    net.count += 1
    return net.norm(x) * net.count


def counts_in_a_buffer(net, x):
    net.steps.add_(1)
    return net.norm(x) * net.steps


def logs(net, x):
    net.seen.append(1)
    return net.norm(x) * len(net.seen)


def adds_to_an_alias(net, x):
    kept = y = net.other(x)
    y += net.norm(net.conv(x))
    return kept * 2


def changes_the_input_before_the_sum(net, x):
    y = net.conv(x)
    normalised = net.norm(y.clone())
    return normalised + net.relu(y)


def changes_the_output_in_place(net, x):
    y = net.norm(x)
    y *= net.steps + 2
    return net.conv(y) + net.other(y)


@pytest.mark.parametrize(
    ("function", "layers"),
    [
        (frozen_part, 0),
        (counts, 0),
        (logs, 0),
        (lambda net, x: net.norm(x) * random.random(), 0),
        (lambda net, x: net.norm(x) + torch.randn(1).to(x), 0),
        (lambda net, x: net.norm(x) if x.sum() > -1e9 else x, 0),
        (counts_in_a_buffer, 1),
        (adds_to_an_alias, 1),
        (changes_the_input_before_the_sum, 1),
        (changes_the_output_in_place, 1),
        (lambda net, x: net.norm(net.conv(x)) + net.norm(net.other(x)), 1),
        (lambda net, x: net.norm(net.conv(x)) + x.mean((2, 3), keepdim=True), 0),
        (lambda net, x: (y := net.norm(x)).relu() * y, 1),
        (lambda net, x: net.drop(net.norm(x).relu()), 1),
    ],
)
def test_no_python_in_a_pass_is_lost(device, function, layers):
    net = Net(function).to(device)
    plain = assert_same_pass(net, torch.randn(4, 8, 3, 3, device=device), layers)
    assert (net.count, net.seen) == (plain.count, plain.seen)


def test_a_hook_still_runs(device):
    net = Net(lambda net, x: net.relu(net.norm(x))).to(device)
    net.relu.register_forward_hook(lambda _, __, output: output * 3)
    assert_same_pass(net, torch.randn(4, 8, 3, 3, device=device), 1)


def test_each_mode_has_its_own_graph(device):
    net = Net(lambda net, x: net.norm(x) * (2 if net.training else 0)).to(device)
    fusion, images = Fusion(net, None), torch.randn(4, 8, 3, 3, device=device)
    with fusion.applied(), torch.no_grad():
        assert net(images).any()
        assert not net.eval()(images).any()


def test_a_twin_is_not_used_after_a_change_in_place(device):
    output = NormLayer(nn.BatchNorm2d(8).to(device), "none", False, FusionState(None))(
        torch.randn(4, 8, 3, 3).to(device), None
    )
    assert for_second_consumer(output) is not output
    assert for_second_consumer(output.mul_(2)) is output


def check_tracing(model, images):
    fusion = Fusion(model, None)

    def forward():
        with fusion.applied():
            logits = model(images)
        return logits, logits.square().mean()

    FusionCheck(fusion, partial(evaluating, model), ModelState(model, copy_tensors=True)).check_tracing(forward)


def test_a_pass_that_tracing_misreads_is_refused():
    images = torch.randn(4, 8, 3, 3)
    check_tracing(Net(lambda net, x: net.drop(net.norm(x))), images)
    with pytest.raises(CannotUse, match="other logits"):
        check_tracing(Net(lambda net, x: net.norm(x) * (1 + isinstance(x, torch.Tensor))), images)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "efficientnet_b0", "densenet121", "vgg11_bn", "shufflenet_v2_x0_5"])
def test_library_models_survive_the_rewriting(name, narrow_heads):
    model = models.get_model(name, num_classes=10)
    keys = list(model.state_dict())
    check_tracing(model, torch.randn(2, 3, 32, 32))
    assert list(model.state_dict()) == keys
