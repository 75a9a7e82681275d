"""A CUDA graph must notice each change of the Python state that its pass reads, and no other."""

import copy
import functools
import gc
import weakref
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from script_loops import (
    Net,
    assert_replayed,
    squared,
    train,
)
from torch import nn

from windtunnel.workloads.script.injected.switches.switch import Call
from windtunnel.workloads.script.injected.switches.tracing.inspection import Inspection

SCALE = 1.0


def scaled(model, features):
    hidden = model.drop(model.first(features)) * model.scale * model.options.scale * model.scales[0] * SCALE
    return model.last(hidden * model.on_host * model.mask * model.first.weight.factor)


CHANGES = {
    "attribute": lambda model: setattr(model, "scale", 0.5),
    "options": lambda model: setattr(model.options, "scale", 0.5),
    "a parameter's attribute": lambda model: setattr(model.first.weight, "factor", 0.5),
    "list": lambda model: model.scales.insert(0, 0.5),
    "global": lambda model: globals().update(SCALE=0.5),
    "dropout rate": lambda model: setattr(model.drop, "p", 0.1),
    "a layer's mode": lambda model: model.drop.eval(),
    "frozen": lambda model: model.first.requires_grad_(False),
    "new parameter": lambda model: setattr(model.last, "bias", nn.Parameter(model.last.bias + 1)),
    "moved parameter": lambda model: setattr(model.last.weight, "data", model.last.weight.data * 0.5),
    "new layer": lambda model: setattr(model, "last", copy.deepcopy(model.last)),
    "new buffer": lambda model: setattr(model, "mask", model.mask * 0.5),
    "hook": lambda model: model.first.register_forward_hook(lambda layer, args, output: output * 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_leads_to_a_new_capture(device, same_as_eager, change):
    def loss_of(model, batch, step):
        if step == 4:
            CHANGES[change](model)
        return squared(model, batch, step)

    def script():
        globals().update(SCALE=1.0)
        model = Net(scaled, drop=nn.Dropout(0.5), scale=1.0, options=SimpleNamespace(scale=1.0), scales=[1.0])
        model.on_host, model.first.weight.factor = torch.tensor(1.0), 1.0
        model.register_buffer("mask", torch.ones(8))
        return train(model, device, loss_of)

    assert_replayed(same_as_eager(script), 4, 2)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, features):
        return features.clone()

    @staticmethod
    def backward(context, gradient):
        return reverse(gradient)


def reverse(gradient):
    return -SCALE * gradient


def with_tensor_hook(model, features):
    hidden = model.first(features)
    hidden.register_hook(model.hook)
    return model.last(hidden)


def with_layer_hook(hook):
    model = Net()
    model.last.register_full_backward_hook(lambda layer, gradients, _: (hook(gradients[0]),))
    return model


IN_BACKWARD = {
    "function": lambda: Net(lambda net, x: net.last(Reverse.apply(net.first(x)))),
    "tensor hook": lambda: Net(with_tensor_hook, hook=reverse),
    "layer hook": lambda: with_layer_hook(reverse),
}


@pytest.mark.parametrize("way", IN_BACKWARD)
def test_a_value_that_only_the_backward_pass_reads_is_watched(device, same_as_eager, way):
    def loss_of(model, batch, step):
        globals().update(SCALE=1.0 if step < 4 else 0.2)
        return squared(model, batch, step)

    assert_replayed(same_as_eager(lambda: train(IN_BACKWARD[way](), device, loss_of)), 4, 2)


def test_a_backward_hook_that_stores_gradients_sees_each(device, same_as_eager):
    def script():
        seen = []
        return train(with_layer_hook(lambda gradient: seen.append(gradient) or gradient), device), seen

    assert "each pass changes" in same_as_eager(script).graph.detail


def averages(model, features):
    model.state = features if model.state is None else (model.state + features) / 2
    return model.plain(model.state)


def caches(model, features):
    if model.state is None:
        model.state = features.mean(0)
    return model.plain(features - model.state)


@pytest.mark.parametrize("body", [averages, caches])
def test_a_state_that_the_script_resets_is_not_frozen(device, same_as_eager, body):
    def loss_of(model, batch, step):
        model.state = None
        return squared(model, batch, step)

    assert "leaves Net.state" in same_as_eager(lambda: train(Net(body), device, loss_of)).graph.detail


def test_an_extra_loss_that_the_script_resets_and_a_list_that_it_adds_to(device, same_as_eager):
    def body(model, features):
        model.loss = model.first(features).abs().mean()
        return model.plain(features), {"terms": []}

    def loss_of(model, batch, step):
        model.loss = None
        output, more = model(batch)
        more["terms"].append(step)
        return output.square().mean() / len(more["terms"]) + model.loss

    assert_replayed(same_as_eager(lambda: train(Net(body), device, loss_of)), 6, 1)


def test_a_tensor_that_only_a_cache_holds_outlives_the_cache():
    mask = functools.lru_cache(lambda: torch.ones(4))
    model, reference = Net(lambda net, x: net.plain(x) * mask()), weakref.ref(mask())
    inspection = Inspection(Call(model, (torch.ones(6, 4),), {}), model)
    mask.cache_clear()
    assert reference() is not None
    del inspection
    gc.collect()
    assert reference() is None


def test_what_the_pass_does_not_read_may_change(device, same_as_eager):
    def loss_of(model, batch, step):
        model.trainer.step = model.steps = step
        model.scale = float("0.5")
        model.mask.mul_(0.9)
        return squared(model, batch, step)

    def script():
        trainer = SimpleNamespace(step=0, batches=iter([]))
        model = Net(lambda net, x: net.plain(x) * net.scale * net.mask, trainer=trainer)
        model.register_buffer("mask", torch.ones(4))
        return train(model, device, loss_of)

    assert_replayed(same_as_eager(script), 6, 1)


class Registry(OrderedDict):
    def __getitem__(self, name):
        return super().__getitem__(name)()


def test_a_registry_that_builds_what_it_returns_is_left_as_it_was(device, same_as_eager):
    def script():
        model = Net(lambda net, x: net.registry["tanh"](net.plain(x)), registry=Registry(tanh=nn.Tanh))
        return train(model, device), dict.get(model.registry, "tanh") is nn.Tanh

    assert_replayed(same_as_eager(script), 6, 1)


def test_a_value_that_changes_in_every_step_ends_the_captures(device, same_as_eager):
    def loss_of(model, batch, step):
        model.scale = 1 / (1 + step)
        return squared(model, batch, step)

    run = same_as_eager(lambda: train(Net(lambda net, x: net.plain(x) * net.scale), device, loss_of, steps=60))
    assert run.captures == 8 and "keeps changing model.scale" in run.graph.detail
