"""Scripts that read the gradient of one output from which another is computed, or run a backward pass for each."""

import fake_script_graphs
import pytest
import torch
from script_loops import Net, train
from torch import nn

from windtunnel.speedups.kernels import norm
from windtunnel.workloads.script.injected.switches import compile as compile_switch
from windtunnel.workloads.script.injected.switches import fused_kernels
from windtunnel.workloads.script.injected.switches.nested import tensors_in

IMAGES, FIRST_READ = (4, 3, 6, 6), 4


@pytest.fixture
def tracing(request, monkeypatch):
    """Return the switches that the test's parameter names, ready to act on the CPU."""
    names = request.param.split("+")
    monkeypatch.setattr(compile_switch, "BACKEND", "aot_eager")
    monkeypatch.setattr(fused_kernels, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(norm, "fused", lambda *args: (norm.reference(*args),) * 2)
    if "cuda_graph" in names:
        fake_script_graphs.install(monkeypatch.setattr)
    yield {name: "bf16" if name == "amp" else True for name in names}
    if "compile" in names:
        torch.compiler.reset()


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.last = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Conv2d(8, 2, 1)

    def forward(self, images):
        features = torch.relu(self.norm(self.conv(images)))
        logits = self.last(features)
        return features, logits, (logits - 1).square().sum() / 10


def retained(model, features, logits, loss):
    logits.retain_grad()
    logits.register_hook(lambda gradient: gradient * 0.5)  # which comes first, although it was added later
    features.retain_grad()
    (loss + logits.sum()).backward(retain_graph=True)
    loss.backward(retain_graph=True)
    return logits.grad.clone(), features.grad.clone()


def hooked(model, features, logits, loss):
    seen = []
    logits.register_hook(lambda gradient: seen.append(gradient) or -gradient)
    logits.register_hook(lambda gradient: 100 * gradient).remove()
    return seen


def asked(model, features, logits, loss):
    logits.register_hook(lambda gradient: gradient * 0.5)
    alone = torch.autograd.grad(loss, logits, retain_graph=True)
    both = torch.autograd.grad(loss + features.sum(), [features, logits], retain_graph=True)
    return alone, both, torch.autograd.grad(loss, [model.conv.weight, logits], retain_graph=True)[1]


def as_inputs(model, features, logits, loss):
    loss.backward(inputs=[logits], retain_graph=True)
    assert model.last.weight.grad is None
    return logits.grad.clone()


def second_order(model, features, logits, loss):
    (slope,) = torch.autograd.grad(loss, logits, create_graph=True)
    return slope.detach(), torch.autograd.grad(slope.square().sum(), model.last.bias, retain_graph=True)


def reading_late(read, device="cpu"):
    readings = []

    def loss_of(model, batch, step):
        features, logits, loss = model(batch)
        if step == FIRST_READ:
            readings.append(read(model, features, logits, loss))
        return loss

    trained = train(Segmenter(), device, loss_of, FIRST_READ + 2, IMAGES)
    return readings, trained


def assert_near(actual, expected, tolerance):
    actual, expected = tensors_in(actual), tensors_in(expected)
    for ours, right in zip(actual, expected, strict=True):
        assert ours.dtype == right.dtype and (ours - right).float().norm() <= tolerance * right.float().norm()


READS = [retained, hooked, asked, as_inputs, second_order]
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("compile", "fused_kernels")]


@pytest.mark.parametrize(
    ("tracing", "read"),
    [
        *(("cuda_graph", read) for read in READS),
        *(pytest.param("fused_kernels", read, marks=pytest.mark.slow) for read in (retained, asked)),
        *(pytest.param("compile", read, marks=pytest.mark.slow) for read in (retained, asked)),
    ],
    indirect=["tracing"],
)
def test_a_late_reading_of_the_logits_gradient_is_the_eager_one(tracing, read, same_as_eager):
    (result,) = same_as_eager(lambda: reading_late(read), 1e-3, **tracing).results.values()
    assert result.acted and "gradient of an intermediate tensor" in result.detail


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("tracing", ["amp", "channels_last", "amp+channels_last+cuda_graph"], indirect=True)
def test_so_it_is_for_the_copies_that_a_switch_hands_back(tracing, read, run_with):
    run = run_with(lambda: reading_late(read), **tracing)
    assert all(result.acted for result in run.results.values())
    assert_near(run.values, run_with(lambda: reading_late(read)).values, 0.1 if "amp" in tracing else 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("read", READS)
def test_a_late_reading_under_a_real_graph(read, run_with):
    run = run_with(lambda: reading_late(read, "cuda"), cuda_graph=True)
    assert run.replays == FIRST_READ - 1
    assert_near(run.values, run_with(lambda: reading_late(read, "cuda")).values, 0.02)


def test_a_model_keeps_its_graph_while_the_script_reads_only_other_gradients(device, same_as_eager):
    def script():
        seen = []

        def loss_of(model, batch, step):
            _, logits, loss = model(batch)
            loss.register_hook(lambda gradient: 2 * gradient)
            probabilities = logits.sigmoid()
            probabilities.register_hook(seen.append)
            return loss + probabilities.mean()

        return train(Segmenter(), device, loss_of, shape=IMAGES), seen

    run = same_as_eager(script, 1e-3)
    assert run.replays == 6 and not run.graph.dropped, run.graph.detail


def retaining(model, features):
    logits = model.plain(features)
    logits.retain_grad()
    return logits, logits.square().mean()


@pytest.mark.parametrize("tracing", ["amp", "cuda_graph", "amp+cuda_graph", SLOW[0]], indirect=True)
def test_a_gradient_that_the_model_itself_retains(tracing, run_with):
    def script():
        model, gradients = Net(retaining), []
        for _ in range(4):
            logits, loss = model(torch.randn(6, 4))
            loss.backward()
            gradients.append(logits.grad)
        return gradients

    assert_near(run_with(script, **tracing).values, run_with(script).values, 0.02 if "amp" in tracing else 1e-5)


class ActorAndCritic(nn.Module):
    """The critic sees the actor's result, so repeating the call after the actor's step would give other gradients."""

    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 1))
        self.critic = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Tanh(), nn.Conv2d(4, 1, 1))

    def forward(self, images):
        action = self.actor(images)
        return action, self.critic(action.detach())


def two_passes(first_step, device="cpu"):
    model, seen = ActorAndCritic().to(device), []
    model.critic[0].weight.register_hook(lambda gradient: 0.5 * gradient)
    actor, critic = (torch.optim.SGD(part.parameters(), 0.3, weight_decay=0.1) for part in model.children())
    for step in range(6):
        model.zero_grad()
        images = torch.randn(IMAGES, device=device, requires_grad=True)
        images.register_hook(lambda gradient: 2 * gradient)
        action, value = model(images)
        (action.square().mean() + (value.mean() if step < first_step else 0)).backward()
        actor.step()
        if step >= first_step:
            value.square().mean().backward()
        critic.step()
        seen.append(images.grad)
    return model.state_dict(), seen


@pytest.mark.parametrize("tracing", ["cuda_graph", *SLOW], indirect=True)
def test_a_backward_pass_for_each_independent_output_with_a_step_between(tracing, same_as_eager):
    run = same_as_eager(lambda: two_passes(3), 1e-3, **tracing)
    (result,) = run.results.values()
    assert result.acted and result.dropped == ("compile" in tracing), result.detail
    assert "cuda_graph" not in tracing or run.replays == 4


@pytest.mark.parametrize("tracing", ["cuda_graph", SLOW[0]], indirect=True)
def test_independent_outputs_whose_inputs_come_from_elsewhere(tracing, same_as_eager):
    def script():
        model, scale = Net(lambda net, x, y: (net.first(x), net.last(y))), torch.ones(1, requires_grad=True)
        for _ in range(4):
            for output in model(torch.randn(6, 4) * scale, torch.randn(6, 8) * scale):
                output.square().mean().backward()
        return scale.grad, model.last.weight.grad

    (result,) = same_as_eager(script, **tracing).results.values()
    assert "its outputs are independent" in result.detail


@pytest.mark.gpu
def test_two_backward_passes_under_a_real_graph(run_with):
    run = run_with(lambda: two_passes(0, "cuda"), cuda_graph=True)
    assert run.replays == 4
    assert_near(run.values, run_with(lambda: two_passes(0, "cuda")).values, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("tracing", ["compile"], indirect=True)
def test_independent_outputs_of_the_same_weights_after_a_graph_break(tracing, same_as_eager):
    def twins(model, features):
        first = model.plain(features)
        torch._dynamo.graph_break()
        return first, model.plain(-features)

    def loss_of(model, batch, step):
        first, second = model(batch)
        if step < 3:
            return (first * second).mean()
        first.square().mean().backward()
        return second.square().mean()

    result = same_as_eager(lambda: train(Net(twins), "cpu", loss_of), **tracing).results["compile"]
    assert result.acted and "leaves out an independent output" in result.detail
