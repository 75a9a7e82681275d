"""Which modules count as a script's models, and that nothing of a switch stays on them."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from script_switches import EAGER, Net, conv_net, switched, train
from torch import nn
from torch.utils.checkpoint import checkpoint


def dtype_inside(model, call):
    seen = []
    hook = model.layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    call()
    hook.remove()
    return seen[-1]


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
