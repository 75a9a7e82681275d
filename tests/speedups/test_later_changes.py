"""Models that the warm-up's one comparison would accept, as what sets them apart has no effect on the first batch."""

import copy
from functools import partial

import pytest
import torch
from speedups.test_fusion import Net, assert_same_pass, strict_float32  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.fused_kernels.checks import FusionCheck
from windtunnel.speedups.fused_kernels.switch import Fusion
from windtunnel.speedups.kernels import norm
from windtunnel.speedups.model_state.state import ModelState
from windtunnel.workloads.classifier.training.evaluation import evaluating

pytestmark = pytest.mark.parametrize("device", ["interpreter"], indirect=True)
SHAPE = 4, 8, 3, 3


def masks_a_weight(net, x):
    net.conv.weight.data *= net.mask
    return x


def masks_by_another_name(net, x):
    values = net.conv.weight.data
    values *= net.mask
    return x


def clips_all_weights(net, x):
    for weight in net.parameters():
        weight.data.clamp_(-1, 1)
    return x


def clips_past_autograd(net, x):
    x = net.other(x)
    x.data = x.data.clamp(-4, 4)
    return x


def reads_a_number(net, x):
    return x + next(net.parameters()).max().item()


@pytest.mark.parametrize(
    "before", [masks_a_weight, masks_by_another_name, clips_all_weights, clips_past_autograd, reads_a_number]
)
def test_what_a_pass_does_to_its_tensors_is_done_in_every_pass(device, before):
    plain, images = Net(lambda net, x: net.norm(net.conv(before(net, x)))), torch.randn(SHAPE)
    plain.norm.eval()  # or it would cancel a shift
    plain.register_buffer("mask", torch.ones(8, 8, 1, 1))
    fusion = Fusion(model := copy.deepcopy(plain), None)
    with fusion.applied():
        torch.testing.assert_close(model(images), plain(images))
        for net in (plain, model):
            net.mask[:4] = 0
            net.conv.weight.data.mul_(10)
            net.other.weight.data.mul_(10)
        torch.testing.assert_close(model(images), plain(images))


def checking(fusion, images):
    """Return the warm-up's check, and the pass to give it."""

    def forward():
        with fusion.applied():
            logits = fusion.model(images)
        return logits, (logits - images).square().mean()

    return FusionCheck(fusion, partial(evaluating, fusion.model), ModelState(fusion.model, copy_tensors=True)), forward


@pytest.mark.parametrize(
    ("before", "cast_early"),
    [
        (masks_a_weight, ["other"]),
        (masks_by_another_name, ["other"]),
        (clips_all_weights, []),
        (reads_a_number, ["conv", "other"]),
    ],
)
def test_a_weight_that_a_pass_writes_is_not_cast_before_that_pass(device, monkeypatch, before, cast_early):
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    net = Net(lambda net, x: net.norm(net.conv(net.other(before(net, x)))))
    net.register_buffer("mask", torch.ones(8, 8, 1, 1))
    check, forward = checking(fusion := Fusion(net, torch.bfloat16), torch.randn(SHAPE))
    check.check_tracing(forward)
    admitted = [name for name in ("conv", "other") if fusion.state.weight_grad_stream.admits(getattr(net, name))]
    assert admitted == cast_early


def test_a_wrong_backward_kernel_is_found_behind_a_head_of_zeros(device, monkeypatch):
    net = Net(lambda net, x: net.conv(net.norm(x)))
    nn.init.zeros_(net.conv.weight)
    check, forward = checking(Fusion(net, None), torch.randn(SHAPE))
    check.check_tracing(forward)
    check.check_kernels(forward)
    assert not net.conv.weight.any()
    backward = norm._Norm.backward
    doubled = staticmethod(lambda *given: tuple(one if one is None else 2 * one for one in backward(*given)))
    monkeypatch.setattr(norm._Norm, "backward", doubled)
    with pytest.raises(CannotUse, match=r"gradient of model\.norm"):
        check.check_kernels(forward)


def test_a_norm_that_stops_tracking_keeps_its_running_statistics(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
    model[1].track_running_stats = False
    assert_same_pass(model, torch.randn(SHAPE))


@pytest.mark.slow
def test_a_hook_on_a_tensor_gets_its_whole_gradient(device):
    def halves_the_gradient(net, x):
        (x := net.first(x)).register_hook(lambda gradient: gradient / 2)
        return net.second(x) if x.sum() > -1e9 else x

    net = Net(halves_the_gradient)
    net.first, net.second = BasicBlock(8, 8), BasicBlock(8, 8)
    assert_same_pass(net, torch.randn(SHAPE), 4)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_block_is_repeated_with_the_same_dropout(device, reentrant):
    """The mask is drawn in the order of memory, which a kernel changes. Here the gradient is the output itself."""
    net = Net(lambda net, x: checkpoint(net.block, x, use_reentrant=reentrant))
    net.block = nn.Sequential(nn.BatchNorm2d(8), nn.Dropout(0.5))
    with Fusion(net, None).applied():
        output = net(torch.randn(SHAPE, requires_grad=True))
    output.sum().backward()
    torch.testing.assert_close(net.block[0].weight.grad, output.sum((0, 2, 3)))


def test_a_misread_pass_is_refused_behind_a_head_of_zeros(device):
    net = Net(lambda net, x: net.conv(net.norm(x) * (1 + torch.is_tensor(x))))
    nn.init.zeros_(net.conv.weight)
    check, forward = checking(Fusion(net, None), torch.randn(SHAPE))
    with pytest.raises(CannotUse, match=r"gradient of model\.conv"):
        check.check_tracing(forward)


def test_adding_to_a_size_leaves_its_other_names_alone(device):
    def scales_by_the_padding(net, x):
        padded = side = x.size(3)
        padded += side % 2
        return net.norm(x) * side / padded

    for side in (2, 3):
        assert_same_pass(Net(scales_by_the_padding), torch.randn(2, 8, 2, side), 1)
