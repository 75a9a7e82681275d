"""A switch is compared with eager PyTorch on the script's own call, and that check leaves no trace."""

import io
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from script_switches import EAGER, Net, conv_net, switched, train
from torch import nn

from windtunnel.workloads.script.injected.switches import checking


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
