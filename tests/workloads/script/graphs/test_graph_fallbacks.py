"""Calls that a CUDA graph can't serve stay eager, with the reason."""

import random
from types import SimpleNamespace

import markupsafe
import pytest
import torch
from script_loops import Net, conv_net, gradient_penalty, logits_and_loss, reading_inner_gradients, squared, train
from torch import nn

from windtunnel.workloads.script.injected.switches.cuda_graph.gpu import Gpu

IMAGES = (4, 3, 6, 6)


def counts(model, features):
    model.count += 1
    return model.plain(features) / model.count


def carries(model, features):
    model.hidden = model.plain(features) + (0 if model.hidden is None else model.hidden.detach())
    return model.hidden


def logs(model, features):
    model.log.append(model.plain(features))
    return model.log[-1]


REFUSED = {
    "changes model.count": counts,
    "leaves Net.hidden": carries,
    "reads a tensor's .grad": lambda net, x: net.plain(x) + (0 if net.last.bias.grad is None else net.last.bias.grad),
    "changes model.log": logs,
    "waits for the GPU": lambda net, x: net.plain(x) * (2 if x.sum() > 0 else 1),
    "random numbers on the host": lambda net, x: net.plain(x) * random.random(),
    "changes its inputs in place": lambda net, x: net.plain(x.mul_(2)),
    "sparse gradients": lambda net, x: net.plain(x) + net.table((x[:, 0] > 0).long()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_graph_cant_repeat_stays_eager_and_other_models_still_get_graphs(device, same_as_eager, reason):
    def script():
        random.seed(0)
        model = Net(REFUSED[reason], count=0, hidden=None, log=[], table=nn.Embedding(2, 4, sparse=True)).to(device)
        values = []
        for _ in range(5):
            batch = torch.randn(6, 4, device=device)
            values += [batch, model(batch)]
            values[-1].sum().backward()
        return values, model.first.weight.grad, model.count, len(model.log), train(conv_net(), device, shape=IMAGES)

    run = same_as_eager(script)
    assert run.replays == 6 and run.graph.dropped and reason in run.graph.detail, run.graph.detail


def test_an_argument_that_cant_be_described_stays_eager(device, same_as_eager):
    def loss_of(model, batch, step):
        return model(batch, SimpleNamespace(step=step)).mean()

    run = same_as_eager(lambda: train(Net(lambda net, x, info: net.plain(x) * info.step), device, loss_of))
    assert not run.graph.acted and "called with a SimpleNamespace" in run.graph.detail


def test_a_replay_that_differs_from_eager_is_never_used(device, same_as_eager, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    run = same_as_eager(lambda: train(Net(), device))
    assert not run.graph.acted and "does not give what eager PyTorch gives" in run.graph.detail


def write_as_an_extension(total, value):
    with torch._C.DisableTorchFunction():
        total.data.copy_(value)


def write_a_flag_by_address(total, value):
    """As a kernel would that sets a flag, which the first batches leave at zero."""
    assert total.data_ptr()
    write_as_an_extension(total, value > 8)


def write_a_flag_in_a_c_function(total, value):
    markupsafe.escape("")  # calls a function of a real extension, without the time that compiling one would take
    write_as_an_extension(total, value > 8)


torch.library.define("graph_tests::write", "(Tensor(a!) total, Tensor value) -> ()")
torch.library.impl("graph_tests::write", "default", write_as_an_extension)


def write_a_flag_in_an_operator(total, value):
    torch.ops.graph_tests.write(total, value > 8)


WRITES = {
    "C function": write_a_flag_in_a_c_function,
    "operator": write_a_flag_in_an_operator,
    "extension": write_as_an_extension,
    "address": write_a_flag_by_address,
    "item": lambda total, value: total.__setitem__(0, value),
    "view": lambda total, value: total[:1].add_(value),
    "view made with the batch": lambda total, value: total.view_as(value).data.add_(value),
    "data": lambda total, value: total.data.add_(value),
    "new data": lambda total, value: setattr(total, "data", value.reshape(1)),
    "other dtype": lambda total, value: total.view(torch.int32).copy_(value.view(torch.int32)),
}


@pytest.mark.parametrize("evaluates", [False, True], ids=["training", "inference"])
@pytest.mark.parametrize("write", WRITES)
def test_a_constant_that_the_batch_has_changed_in_place_is_not_frozen(device, same_as_eager, write, evaluates):
    def body(model, features):
        total = torch.zeros(1, device=features.device)
        WRITES[write](total, features.sum())
        return model.plain(features) * (2 if total > 0 else 1)

    def evaluate():
        model = Net(body).to(device).eval()
        with torch.inference_mode():
            return [model(torch.randn(6, 4, device=device)) for _ in range(30)]

    assert (
        "waits for the GPU" in same_as_eager(evaluate if evaluates else lambda: train(Net(body), device)).graph.detail
    )


@pytest.mark.parametrize("way", ["hook", "grad"])
def test_a_script_that_reads_the_gradient_of_its_logits_stays_eager(device, same_as_eager, way):
    run = same_as_eager(lambda: train(Net(logits_and_loss), device, reading_inner_gradients(way)))
    assert "gradient of an intermediate tensor" in run.graph.detail


@pytest.mark.parametrize("first_step", [0, 5])
def test_a_gradient_penalty_gets_eager_gradients(device, same_as_eager, first_step):
    def loss_of(model, batch, step):
        if step < first_step:
            return squared(model, batch.requires_grad_(), step)
        return gradient_penalty(model, batch)

    def script():
        layers = nn.utils.spectral_norm(nn.Linear(4, 8)), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3)
        return train(nn.Sequential(*layers, nn.Linear(8, 1)), device, loss_of)

    run = same_as_eager(script, tolerance=1e-3)
    assert run.replays == max(first_step - 1, 1) and "create_graph=True" in run.graph.detail


def test_second_order_gradients_through_chained_calls(device, same_as_eager):
    def loss_of(model, batch, step):
        value = model(model(batch)).square().mean()
        if step < 5:
            return value
        return sum(one.square().sum() for one in torch.autograd.grad(value, model.parameters(), create_graph=True))

    assert same_as_eager(lambda: train(Net(), device, loss_of)).captures == 2


def test_a_graph_that_would_take_too_much_memory_is_not_captured(device, same_as_eager, monkeypatch):
    readings = iter(range(0, 2**40, 2**27))
    monkeypatch.setattr(Gpu, "allocated_bytes", lambda gpu: next(readings))
    monkeypatch.setattr(Gpu, "free_and_total_bytes", lambda gpu: (2**30, 2**30))
    sizes = [6] * 4 + [3] * 4
    run = same_as_eager(lambda: train(Net(), device, lambda net, x, step: squared(net, x[: sizes[step]], step)))
    assert run.captures == 1 and "would hold 0.2 GiB" in run.graph.detail


def test_on_a_cpu_the_switch_is_idle(same_as_eager):
    result = same_as_eager(lambda: train(Net(), "cpu")).graph
    assert (result.acted, result.dropped, result.detail) == (False, False, "the script called no model on a GPU")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("reason", "body"),
    [
        ("random numbers on the host", lambda net, x: net.plain(x) + torch.randn(4).to(x.device)),
        ("between the host and the GPU", lambda net, x: net.plain(x.cpu().to(x.device))),
    ],
)
def test_host_work_on_a_real_gpu_stays_eager(same_as_eager, reason, body):
    run = same_as_eager(lambda: train(Net(body), torch.device("cuda", 0)))
    assert not run.graph.acted and reason in run.graph.detail, run.graph.detail


def synchronizes(model, features):
    output = model.plain(features)
    torch.cuda.synchronize()
    return output


def test_after_a_failed_capture_random_numbers_and_other_graphs_still_work(device, same_as_eager):
    run = same_as_eager(lambda: (train(Net(synchronizes), device), train(conv_net(), device, shape=IMAGES)))
    assert run.replays == 6 and "dropped for Net: its capture failed" in run.graph.detail, run.graph.detail
