"""train.fused_optimizer in a script."""

import pytest
import torch
from script_switches import Net, conv_net, switched, train
from torch import nn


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
