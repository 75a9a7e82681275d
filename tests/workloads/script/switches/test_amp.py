"""train.amp=bf16 and fp16 in a script."""

from dataclasses import dataclass

import pytest
import torch
from script_switches import Net, switched
from torch import nn
from torch.nn import functional as F


def test_autocast_is_closed_between_calls_and_serves_no_stale_weights():
    model, inputs = Net(lambda self, x: self.layer(x)), torch.ones(2, 8)
    with switched(amp="bf16") as results:
        before = model(inputs)
        assert not torch.is_autocast_enabled("cpu")
        model.layer.bias.data += 1
        torch.testing.assert_close(model(inputs), before + 1, atol=0.02, rtol=0)
    assert results.amp.acted


@dataclass
class Output:
    logits: torch.Tensor
    more: dict


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_the_script_gets_float32_back(amp):
    def forward(self, x):
        self.extra_loss = self.layer(x).abs()
        return Output(self.layer(x), {"pair": (self.layer(x), [self.layer(x)])})

    model = Net(forward)
    with switched(amp=amp) as results:
        output = model(torch.randn(4, 8))
    assert results.amp.acted
    for tensor in (output.logits, output.more["pair"][0], output.more["pair"][1][0], model.extra_loss):
        assert tensor.detach().numpy().dtype == "float32"


def test_bce_loss_gets_probabilities_that_are_not_rounded_to_one():
    model = Net(lambda self, x: torch.sigmoid(self.layer(x) + 8))
    inputs, zeros = torch.randn(16, 8), torch.zeros(16, 4)
    expected = nn.BCELoss()(model(inputs), zeros)
    with switched(amp="bf16") as results:
        loss = nn.BCELoss()(model(inputs), zeros)
    assert results.amp.acted
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)


def test_numpy_inside_the_model_drops_bf16():
    model = Net(lambda self, x: self.layer(x) * float(self.layer(x).detach().numpy().std()))
    with switched(amp="bf16") as results:
        model(torch.randn(4, 8))
    assert results.amp.dropped
    assert "BFloat16" in results.amp.detail


def test_the_scripts_own_autocast_is_left_alone():
    with switched(amp="fp16") as results, torch.autocast("cpu", torch.bfloat16):
        assert Net(lambda self, x: self.layer(x))(torch.randn(4, 8)).dtype == torch.bfloat16
    assert (results.amp.acted, results.amp.dropped) == (False, False)
    assert "already" in results.amp.detail


@pytest.mark.parametrize("wanted", [{"amp": "bf16"}, {"amp": "fp16"}, {"channels_last": True}], ids=str)
def test_a_gradient_penalty_gets_the_same_gradients(wanted):
    def gradient():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 1, 3))
        inputs = torch.randn(4, 3, 6, 6, requires_grad=True)
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        slope.view(4, -1).square().sum().backward()
        return model[0].weight.grad

    with switched(**wanted):
        actual = gradient()
    expected = gradient()
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_fp16_keeps_tiny_gradients_and_shows_them_unscaled():
    def gradient():
        model = Net(lambda self, x: self.layer(x))
        for _ in range(2):
            (1e-9 * model(torch.ones(4, 8)).sum()).backward()
        return model.layer.weight.grad

    with switched(amp="fp16"):
        actual = gradient()
    torch.testing.assert_close(actual, gradient(), rtol=0.01, atol=0)


@pytest.mark.parametrize("fused", [{}, {"fused_optimizer": True}], ids=["plain", "fused"])
def test_fp16_skips_the_steps_that_overflow(fused):
    def weights_after(updates):
        model = Net(lambda self, x: self.layer(x))
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1)
        steps = 0
        while updates:
            before = model.layer.weight.clone()
            optimizer.zero_grad()
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
            steps, updates = steps + 1, updates - (not torch.equal(before, model.layer.weight))
        return model.layer.weight, steps

    with switched(amp="fp16", **fused):
        weights, steps = weights_after(3)
    assert steps == 6  # the gradient is 4, so the scales 65536, 32768 and 16384 overflow
    torch.testing.assert_close(weights, weights_after(3)[0], rtol=0, atol=1e-4)


@pytest.mark.gpu
def test_bce_loss_inside_the_model_drops_bf16_on_a_gpu():
    model = Net(lambda self, x: F.binary_cross_entropy(self.layer(x).sigmoid(), x[:, :4])).cuda()
    with switched(amp="bf16") as results:
        model(torch.rand(4, 8, device="cuda")).backward()
    assert "unsafe to autocast" in results.amp.detail
