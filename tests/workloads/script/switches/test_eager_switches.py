import copy
import gc
import io
import pickle
import random
import sys
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from script_switches import conv_net, switched, train
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from windtunnel.workloads.script.injected.switches import checking
from windtunnel.workloads.script.injected.switches.backend_flags import Tf32Switch

EAGER = {"amp": "bf16", "channels_last": True, "fused_optimizer": True}


class Net(nn.Module):
    """A linear layer, with the test's function as the forward pass."""

    def __init__(self, forward, layer=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self._forward = layer or nn.Linear(8, 4), forward

    def forward(self, *inputs):
        return self._forward(self, *inputs)


def dtype_inside(model, call):
    seen = []
    hook = model.layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    call()
    hook.remove()
    return seen[-1]


# Finding and checking models


@pytest.mark.parametrize("wanted", [{"amp": "bf16"}, {"amp": "fp16"}, {"channels_last": True}, EAGER], ids=str)
def test_a_switch_acts_and_the_model_learns_as_written(wanted):
    def without_dropout():
        model = conv_net()
        model[3].p = 0.0
        return model

    expected = train(without_dropout(), steps=12)
    with switched(**wanted) as results:
        losses = train(without_dropout(), steps=12)
    assert all(getattr(results, name).acted and not getattr(results, name).dropped for name in wanted)
    assert losses[-1] < 0.7 * losses[0]
    if wanted != {"amp": "fp16"}:  # which may skip a step, as GradScaler does
        assert losses == pytest.approx(expected, abs=0.02)


def test_the_check_leaves_no_trace(capsys):
    def forward(self, x):
        self.calls.append(random.random())
        print("forward")
        return self.layer(x + torch.randn(x.shape))

    def state_after(**wanted):
        model = Net(forward, nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3)))
        model.calls = []
        random.seed(0)
        with switched(**wanted):
            model(torch.ones(2, 3, 4, 4))
        batches_seen = model.layer[0].num_batches_tracked.item()
        gradients = [weight.grad for weight in model.parameters()]
        return model.calls, batches_seen, gradients, torch.rand(1).item(), capsys.readouterr().out

    assert state_after(**EAGER) == state_after()


@pytest.mark.parametrize(
    ("device", "share"), [("cpu", 1), *(pytest.param("cuda", share, marks=pytest.mark.gpu) for share in (1, 0))]
)
def test_the_check_undoes_writes_that_leave_a_tensors_version_alone(device, share, monkeypatch):
    def forward(self, x):
        self.layer.weight.data.mul_(0.5)
        with torch.inference_mode():
            self.total.add_(1)
        return self.layer(x)

    monkeypatch.setattr(checking, "_SHARE_FOR_COPIES", share)
    model = Net(forward).to(device)
    with torch.inference_mode():
        model.total = torch.zeros(1, device=device)
    before = model.layer.weight.clone()
    with switched(amp="bf16") as results:
        model(torch.ones(2, 8, device=device))
    assert results.amp.acted, results.amp.detail
    assert torch.equal(model.layer.weight, 0.5 * before) and model.total.item() == 1


def test_the_check_leaves_no_trace_in_the_arguments():
    def forward(self, x, cache, generator):
        cache.keys.append(x + torch.rand(x.shape, generator=generator))
        return self.layer(torch.cat(cache.keys))

    def state_after(**wanted):
        cache, generator = SimpleNamespace(keys=[], start=torch.zeros(1)), torch.Generator().manual_seed(0)
        with switched(**wanted) as results:
            Net(forward)(torch.ones(2, 8), cache, generator)
        assert not wanted or results.amp.acted
        return [keys.tolist() for keys in cache.keys]

    assert state_after(amp="bf16") == state_after()


def test_a_check_does_not_import_symbolic_shapes(monkeypatch):
    """They bring SymPy with them, and a script without an optimiser has not imported that yet."""
    monkeypatch.setitem(sys.modules, "torch.fx.experimental.symbolic_shapes", None)
    with switched(amp="bf16") as results:
        Net(lambda self, x: self.layer(x))(torch.ones(2, 8))
    assert results.amp.acted, results.amp.detail


def test_a_switch_that_changes_the_outputs_is_dropped():
    model = Net(lambda self, x: self.layer(x) * (2 if torch.is_autocast_enabled("cpu") else 1))
    inputs = torch.randn(32, 8)
    with switched(amp="bf16") as results:
        outputs = model(inputs)
    assert torch.equal(outputs, model(inputs))
    assert not results.amp.acted
    assert "output 1 is off by" in results.amp.detail


def test_a_switch_that_changes_only_the_gradients_is_dropped():
    def forward(self, x):
        outputs = self.layer(x)
        return 3 * outputs - 2 * outputs.detach() if torch.is_autocast_enabled("cpu") else outputs

    with switched(amp="bf16") as results:
        Net(forward)(torch.randn(32, 8))
    assert "the gradient of layer is off by" in results.amp.detail


def test_a_failure_on_later_inputs_drops_the_switch():
    model = Net(lambda self, x: self.layer(x).view(len(x), -1) if len(x) > 2 else self.layer(x), nn.Conv2d(3, 4, 3))
    with switched(channels_last=True) as results:
        model(torch.randn(2, 3, 5, 5))
        assert model(torch.randn(3, 3, 5, 5)).shape == (3, 36)
    assert results.channels_last.dropped


def test_the_scripts_own_error_reaches_it():
    model = Net(lambda self, x: self.layer(x))
    with switched(**EAGER):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
                model(torch.randn(2, 7))
            model(torch.randn(2, 8))


def test_a_model_called_through_forward_or_data_parallel_is_switched():
    direct, wrapped = (Net(lambda self, x: self.layer(x)) for _ in range(2))
    parallel = nn.DataParallel(wrapped)
    inputs = torch.randn(4, 8)
    with switched(amp="bf16"):
        direct.forward(inputs)
        assert dtype_inside(direct, lambda: direct.forward(inputs)) == torch.bfloat16
        assert dtype_inside(wrapped, lambda: parallel(inputs)) == torch.bfloat16


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_gradient_checkpointing_gives_the_same_gradients(reentrant, inside):
    def gradient():
        inputs = torch.ones(4, 8, requires_grad=True)
        if inside:
            model = Net(lambda self, x: checkpoint(self.layer, x, use_reentrant=reentrant))
            model(inputs).square().sum().backward()
        else:
            model = Net(lambda self, x: self.layer(x))
            checkpoint(model, inputs, use_reentrant=reentrant).square().sum().backward()
        return model.layer.weight.grad

    with switched(amp="bf16"):
        actual = gradient()
    torch.testing.assert_close(actual, gradient(), rtol=0.05, atol=0.05)


def test_a_model_that_the_script_has_let_go_is_freed():
    with switched(**EAGER):
        first = conv_net()
        train(first, steps=2)
        gone = weakref.ref(first)
        del first
        train(conv_net(), steps=1)
        gc.collect()
        assert gone() is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_tracing_and_the_scripts_own_compile_still_work():
    graphs = []
    model, inputs = conv_net().eval(), torch.randn(2, 3, 8, 8)
    expected = model(inputs)
    with switched(**EAGER):
        traced = torch.fx.symbolic_trace(model), torch.jit.trace(model, inputs)
        step = torch.compile(lambda x: model(x).sum(), backend=lambda graph, _: graphs.append(graph) or graph)
        step(inputs)
        compiled = torch.compile(model, backend="eager", fullgraph=True)(inputs)
    torch.compiler.reset()
    assert len(graphs) == 1
    for outputs in (compiled, *(one(inputs) for one in traced)):
        torch.testing.assert_close(outputs, expected, rtol=0.05, atol=0.02)


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_what_the_script_saves_holds_no_trace(amp):
    def saved():
        model = conv_net()
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer, steps=3)
        return copy.deepcopy(model), optimizer.state_dict(), pickle.dumps((model, optimizer))

    plain, plain_optimizer, _ = saved()
    with switched(**{**EAGER, "amp": amp}):
        model, optimizer, pickled = saved()
    assert b"windtunnel" not in pickled
    assert optimizer["param_groups"] == plain_optimizer["param_groups"]
    for (name, ours), (right_name, right) in zip(model.state_dict().items(), plain.state_dict().items(), strict=True):
        assert (name, ours.dtype, ours.stride()) == (right_name, right.dtype, right.stride())
    assert [list(vars(layer)) for layer in model.modules()] == [list(vars(layer)) for layer in plain.modules()]
    assert not any(layer._forward_pre_hooks or layer._forward_hooks for layer in model.modules())


# Mixed precision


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


# channels_last


def test_view_drops_channels_last_and_keeps_the_other_switches():
    model = Net(lambda self, x: self.layer(x).view(len(x), -1), nn.Conv2d(3, 4, 3))
    with switched(**EAGER) as results:
        model(torch.randn(2, 3, 5, 5)).sum().backward()
    assert results.amp.acted
    assert (results.channels_last.acted, results.channels_last.dropped) == (False, True)
    assert "view size is not compatible" in results.channels_last.detail


def test_a_decoder_runs_in_channels_last_and_its_output_can_be_viewed():
    model = Net(lambda self, z: self.layer(z.view(-1, 4, 3, 3)), nn.ConvTranspose2d(4, 3, 3))
    with switched(channels_last=True) as results:
        assert model(torch.randn(2, 36)).view(2, -1).shape == (2, 75)
    assert results.channels_last.detail == "Net: 1 of 1 convolutions ran in channels_last"


def test_gradients_of_the_weights_can_be_viewed():
    model = conv_net()
    with switched(channels_last=True) as results:
        gradients = torch.autograd.grad(model(torch.randn(2, 3, 8, 8)).sum(), model.parameters())
    assert results.channels_last.acted
    assert len(torch.cat([one.view(-1) for one in gradients])) == sum(one.numel() for one in model.parameters())


def test_features_that_a_hook_stores_are_as_written():
    model, features = conv_net(), {}
    model[0].register_forward_hook(lambda _, __, output: features.update(first=output))
    with switched(**EAGER) as results:
        model(torch.randn(2, 3, 8, 8))
    assert features["first"].view(2, -1).dtype == torch.float32
    assert "features" in results.channels_last.detail and "features" in results.amp.detail


def test_a_model_that_changes_its_input_in_place_still_does():
    model = Net(lambda self, x: self.layer(x.mul_(2)), nn.Conv2d(3, 4, 3))
    inputs = torch.ones(2, 3, 5, 5)
    with switched(channels_last=True):
        model(inputs)
    assert inputs.unique().tolist() == [2]


# The fused optimiser


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW"])
def test_a_fused_optimiser_takes_the_same_steps(kind):
    def run():
        model = conv_net()
        options = {"momentum": 0.9} if kind == "SGD" else {}
        optimizer = getattr(torch.optim, kind)(model.parameters(), 0.001, weight_decay=0.1, **options)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train(model, optimizer, steps=1)
        return train(model, optimizer), any("_fused_" in event.name for event in profile.events())

    with switched(fused_optimizer=True) as results:
        losses, ran_fused = run()
    assert results.fused_optimizer.acted and ran_fused
    assert losses == pytest.approx(run()[0], abs=1e-3)


def _sparse():
    table = nn.Embedding(5, 3, sparse=True)
    table(torch.tensor([1])).sum().backward()
    return torch.optim.SGD(table.parameters(), 0.1)


def _other_strides():
    weight = nn.Parameter(torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last))
    weight.grad = torch.randn(4, 3, 2, 2)
    return torch.optim.Adam([weight])


def _rmsprop():
    weight = nn.Parameter(torch.randn(3))
    weight.grad = torch.randn(3)
    return torch.optim.RMSprop([weight])


@pytest.mark.parametrize(("make", "reason"), [(_sparse, "sparse"), (_other_strides, "strides"), (_rmsprop, "only")])
def test_an_optimiser_that_cant_be_fused_steps_as_written(make, reason):
    def stepped():
        torch.manual_seed(0)
        optimizer = make()
        optimizer.step()
        return optimizer.param_groups[0]["params"][0]

    with switched(fused_optimizer=True) as results:
        weight = stepped()
    assert torch.equal(weight, stepped())
    assert not results.fused_optimizer.acted
    assert reason in results.fused_optimizer.detail


def test_a_closure_and_the_scripts_own_grad_scaler_work_with_fusing():
    def weights():
        model = Net(lambda self, x: self.layer(x))
        optimizer, scaler = torch.optim.Adam(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        optimizer.step(lambda: model(torch.ones(2, 8)).sum().backward())
        for size in (1.0, torch.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale(size * model(torch.ones(2, 8)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.layer.weight

    with switched(fused_optimizer=True) as results:
        fused = weights()
    assert results.fused_optimizer.acted
    torch.testing.assert_close(fused, weights())


# TF32, whose flags can be set without a GPU


@pytest.fixture
def matmul(monkeypatch):
    monkeypatch.setattr(Tf32Switch, "_has_tf32", lambda self, device: True)

    def reset():
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cuda.matmul.fp32_precision = torch.backends.fp32_precision = "none"

    reset()
    yield torch.backends.cuda.matmul
    reset()


def test_tf32_is_turned_on_and_both_interfaces_can_read_it(matmul):
    with switched(amp="tf32") as results:
        train(conv_net(), steps=1)
        assert (matmul.allow_tf32, matmul.fp32_precision) == (True, "tf32")
        assert torch.get_float32_matmul_precision() == "high"
    assert results.amp.acted


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["all", "matmul"])
def test_a_script_that_uses_the_newer_flags_keeps_them(matmul, owner, precision):
    with switched(amp="tf32") as results:
        owner.fp32_precision = precision
        train(conv_net(), steps=1)
        assert matmul.fp32_precision == precision
    assert not results.amp.acted
    assert precision in results.amp.detail


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["all", "matmul"])
def test_newer_flags_set_during_training_are_not_mixed_with_ours(matmul, owner):
    with switched(amp="tf32") as results:
        train(conv_net(), steps=1)
        owner.fp32_precision = "ieee"
        assert (matmul.allow_tf32, matmul.fp32_precision) == (False, "ieee")  # a mix raises an error here
    assert results.amp.dropped


def test_gpu_switches_say_why_they_do_nothing_on_a_cpu():
    with switched(amp="tf32", cudnn_benchmark=True) as results:
        train(conv_net(), steps=1)
    for result in (results.amp, results.cudnn_benchmark):
        assert not result.acted and "GPU" in result.detail


@pytest.mark.gpu
@pytest.mark.parametrize("amp", ["tf32", "bf16", "fp16"])
def test_every_eager_switch_acts_on_a_gpu(amp):
    wanted = {**EAGER, "amp": amp, "cudnn_benchmark": True}
    model = conv_net().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with switched(**wanted) as results:
        losses = train(nn.DataParallel(model, [0]), optimizer, steps=15)
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
    for name in wanted:
        assert getattr(results, name).acted and not getattr(results, name).dropped, getattr(results, name).detail
    assert losses[-1] < 0.5 * losses[0]
    file.seek(0)
    assert all(state["step"].is_cpu for state in torch.load(file)["state"].values())


@pytest.mark.gpu
def test_bce_loss_inside_the_model_drops_bf16_on_a_gpu():
    model = Net(lambda self, x: F.binary_cross_entropy(self.layer(x).sigmoid(), x[:, :4])).cuda()
    with switched(amp="bf16") as results:
        model(torch.rand(4, 8, device="cuda")).backward()
    assert "unsafe to autocast" in results.amp.detail
