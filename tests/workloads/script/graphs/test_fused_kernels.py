"""Without a GPU, the kernels run in Triton's interpreter."""

import io

import pytest
import torch
from PIL import Image
from script_loops import Net, conv_net, gradient_penalty, squared, train
from torch import nn

from windtunnel.speedups.kernels import norm
from windtunnel.workloads.script.injected.switches import fused_kernels

pytestmark = pytest.mark.slow
IMAGES = (4, 3, 6, 6)


@pytest.fixture
def cpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the kernels are compiled here")
    monkeypatch.setattr(fused_kernels, "DEVICE_TYPE", "cpu")
    return torch.device("cpu")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.scale = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), 1.0

    def forward(self, images):
        return torch.relu(self.norm(self.conv(images))) * self.scale


def halving_at(first_step):
    def loss_of(model, batch, step):
        model.scale = 1.0 if step < first_step else 0.5
        return squared(model, batch, step)

    return loss_of


def test_it_trains_as_eager_and_follows_a_changed_attribute(cpu, same_as_eager):
    saved = io.BytesIO()

    def script():
        model = Scaled()
        values = train(model, cpu, halving_at(2), steps=4, shape=IMAGES)
        torch.save(model, saved)
        return values, model(torch.randn(IMAGES)).view(-1)

    result = same_as_eager(script, 1e-3, fused_kernels=True).results["fused_kernels"]
    assert (result.detail, result.dropped) == ("Scaled: kernels ran in place of 1 of its layers", False)
    assert b"windtunnel" not in saved.getvalue()


def test_a_trace_does_not_freeze_a_value_inside_an_extension(cpu, same_as_eager):
    class ScaledByPixel(Scaled):
        def forward(self, images):
            return super().forward(images) * self.image.getpixel((0, 0))

    def loss_of(model, batch, step):
        model.image.putpixel((0, 0), 1 if step < 2 else 2)
        return squared(model, batch, step)

    def script():
        model = ScaledByPixel()
        model.image = Image.new("L", (1, 1), 1)
        return train(model, cpu, loss_of, steps=4, shape=IMAGES)

    result = same_as_eager(script, 1e-3, fused_kernels=True).results["fused_kernels"]
    assert not result.acted and "compiled extension" in result.detail, result.detail


class LayerNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, tokens):
        return nn.functional.layer_norm(tokens, self.weight.shape, self.weight)


class LanguageModel(nn.Module):
    """Its own pass can't be traced, but its block's can."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mlp = LayerNorm(), nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

        def forward(self, tokens):
            return tokens + self.mlp(self.norm(tokens))

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([self.Block()])

    def forward(self, tokens):
        assert tokens.shape[1] <= 64
        return self.blocks[0](tokens)


def test_a_transformer_with_its_own_layer_norm_gets_the_kernels(cpu, same_as_eager):
    def loss_of(model, batch, step):
        with torch.autocast("cpu", torch.float16):
            return squared(model, batch, step)

    run = same_as_eager(lambda: train(LanguageModel(), cpu, loss_of, 2, (2, 3, 8)), 1e-2, fused_kernels=True)
    assert run.results["fused_kernels"].detail == "LanguageModel: kernels ran in place of 4 of its layers"


def test_a_gradient_penalty_gets_eager_gradients(cpu, same_as_eager):
    def script():
        return train(Scaled(), cpu, lambda model, batch, step: gradient_penalty(model, batch), 2, IMAGES)

    result = same_as_eager(script, 1e-3, fused_kernels=True).results["fused_kernels"]
    assert result.acted and "create_graph=True" in result.detail


def test_a_wrong_kernel_is_dropped(cpu, same_as_eager, monkeypatch):
    monkeypatch.setattr(norm, "fused", lambda *args: (1.2 * norm.reference(*args),) * 2)
    result = same_as_eager(lambda: train(conv_net(), cpu, shape=IMAGES), fused_kernels=True).results["fused_kernels"]
    assert not result.acted and "output 1 is off by" in result.detail


def test_a_model_that_tracing_misreads_is_dropped(cpu, same_as_eager):
    class Branching(Scaled):
        def forward(self, images):
            return super().forward(images) * (1.01 if isinstance(images, torch.Tensor) else 1.0)

    result = same_as_eager(lambda: train(Branching(), cpu, shape=IMAGES), fused_kernels=True).results["fused_kernels"]
    assert not result.acted and "once torch.fx has traced the model" in result.detail


def test_a_model_that_keeps_its_feature_maps_is_dropped(cpu, same_as_eager):
    class Keeping(nn.Sequential):
        def forward(self, images):
            self.features = super().forward(images)
            return self.features.mean(1)

    run = same_as_eager(lambda: train(Keeping(Scaled()), cpu, shape=IMAGES), fused_kernels=True)
    assert "channels_last in Keeping.features" in run.results["fused_kernels"].detail


def test_a_model_without_batch_norm_is_left_alone(cpu, same_as_eager):
    result = same_as_eager(lambda: train(Net(), cpu), fused_kernels=True).results["fused_kernels"]
    assert not (result.acted or result.dropped)


def test_a_graph_around_the_kernels_follows_a_changed_attribute(device, same_as_eager, monkeypatch):
    if device.type == "cpu":  # the fake can't record Triton's interpreter
        monkeypatch.setattr(fused_kernels, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(norm, "fused", lambda *args: (norm.reference(*args),) * 2)

    def script():
        return train(Scaled(), device, halving_at(4), shape=IMAGES)

    run = same_as_eager(script, 1e-3, fused_kernels=True, cuda_graph=True)
    assert run.results["fused_kernels"].acted and (run.replays, run.captures) == (4, 2), run.results
