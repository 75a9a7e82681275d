"""Each script runs as written and under train.cuda_graph, with a fake on the CPU and for real on a GPU."""

import copy
import cProfile
import functools
import gc
import io
import pickle
import random
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from script_loops import Net, conv_net, gradient_penalty, logits_and_loss, reading_inner_gradients, squared, train
from torch import nn

from windtunnel.workloads.script.injected.switches.cuda_graph.gpu import Gpu
from windtunnel.workloads.script.injected.switches.switch import Call
from windtunnel.workloads.script.injected.switches.tracing.inspection import Inspection

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
IMAGES = (4, 3, 6, 6)
SCALE = 1.0
loss = None  # a script's global, with the name of a model's attribute


def assert_replayed(run, replays, captures):
    assert (run.replays, run.captures, run.graph.dropped) == (replays, captures, False), run.graph.detail


@pytest.mark.parametrize("set_to_none", [True, False])
def test_batch_norm_and_dropout_train_as_in_eager(device, same_as_eager, set_to_none):
    run = same_as_eager(lambda: train(conv_net(), device, shape=IMAGES, set_to_none=set_to_none))
    assert_replayed(run, 6, 1)
    assert run.graph.acted


def test_a_replay_runs_none_of_the_models_python(device, run_with, capsys):
    def noisy(model, features):
        print("forward")
        return model.plain(features)

    run_with(lambda: train(Net(noisy), device), cuda_graph=True)
    assert capsys.readouterr().out.count("forward") == 2


def test_frequent_shapes_get_graphs_and_a_short_last_batch_stays_eager(device, same_as_eager):
    sizes = [6, 3, 6, 3, 6, 3, 6, 3, 1, 6, 3]
    run = same_as_eager(lambda: train(Net(), device, lambda net, x, step: squared(net, x[: sizes[step]], step), 11))
    assert_replayed(run, 6, 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_between_epochs(device, same_as_eager, mode):
    def script():
        model, outputs = conv_net(), []
        for _ in range(2):
            train(model.train(), device, steps=4, shape=IMAGES)
            with mode():
                outputs += [model.eval()(torch.randn(IMAGES, device=device)) for _ in range(22)]
        return outputs, model.state_dict()

    assert_replayed(same_as_eager(script), 6 + 24, 2)


@pytest.mark.parametrize("freezes", [False, True])
def test_a_gan_calls_its_discriminator_three_times_a_step(device, same_as_eager, freezes):
    def script():
        generator = Net().to(device)
        critic = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.LeakyReLU(), nn.Linear(8, 1)).to(device)
        for_generator, for_critic = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (generator, critic))
        for step in range(7):
            critic.requires_grad_(True).zero_grad()
            critic(torch.randn(6, 4, device=device)).sigmoid().mean().backward()
            fake = generator(torch.randn(6, 4, device=device))
            critic(fake.detach()).tanh().mean().backward()
            for_critic.step()
            generator.zero_grad()
            critic.requires_grad_(not freezes)
            critic(fake).square().mean().backward()
            for_generator.step()
            if step == 4:  # a sample that no backward pass follows
                fake = generator(torch.ones(6, 4, device=device))
        return fake, generator.state_dict(), critic.state_dict()

    run = same_as_eager(script)
    assert run.replays >= 22 and not run.graph.dropped, run.graph.detail


def test_outputs_and_gradients_are_never_overwritten(device, same_as_eager):
    def script():
        model, kept = Net().to(device), []
        for step in range(8):
            if step % 3 == 0:
                model.zero_grad()
            batch = torch.randn(6, 4, device=device, requires_grad=True)
            output = model(batch)
            output.square().sum().backward()
            kept += [output, batch.grad, model.first.weight.grad]
        return kept

    assert_replayed(same_as_eager(script), 6, 1)


def test_several_calls_before_one_backward_pass(device, same_as_eager):
    def chained(model, batch, step):
        for _ in range(6):
            batch = model(batch).add_(1)
        return batch.square().mean()

    run = same_as_eager(lambda: train(Net(), device, chained))
    # The first call's input needs no gradient. Of the five others, four get graphs of their own and one stays eager.
    assert run.captures == 1 + 4 and 5 * 5 <= run.replays <= 5 * 8, run.graph.detail


def test_retain_graph(device, same_as_eager):
    def twice(model, batch, step):
        output = model(batch)
        output.sum().backward(retain_graph=True)
        return output.square().mean() + model(2 * batch).mean()

    assert same_as_eager(lambda: train(Net(), device, twice)).captures == 2


def test_a_second_backward_pass_without_retain_graph_fails_as_in_eager(device, run_with):
    def script():
        model = Net()
        train(model, device)
        total = model(torch.ones(6, 4, device=device)).sum()
        total.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            total.backward()

    assert run_with(script, cuda_graph=True).replays == 7


def recurrent(model, features, hidden):
    output, hidden = model.rnn(features, hidden)
    return model.last(output), hidden


def train_rnn(device, steps=8, dropout=0.0, between=lambda model, step: None):
    hidden = [(torch.zeros(2, 3, 8, device=device), torch.zeros(2, 3, 8, device=device))]

    def loss_of(model, batch, step):
        between(model, step)
        output, hidden[0] = model(batch, tuple(part.detach() for part in hidden[0]))
        return output.square().mean()

    return train(Net(recurrent, rnn=nn.LSTM(4, 8, 2, dropout=dropout)), device, loss_of, steps, (5, 3, 4)), hidden


def test_an_lstm_with_a_hidden_state_that_gets_no_gradient(device, same_as_eager):
    # cuDNN gives the outputs and the state from one autograd node, so the first capture foresees this.
    assert_replayed(same_as_eager(lambda: train_rnn(device)), 6, 1 if device.type == "cuda" else 2)


def test_a_model_that_returns_logits_and_a_loss_needs_one_capture(device, same_as_eager):
    run = same_as_eager(lambda: train(Net(logits_and_loss), device, lambda net, x, step: net(x)[1]))
    assert_replayed(run, 6, 1)


def test_an_lstms_dropout_stays_random_after_a_new_seed_and_an_eager_call(device, run_with):
    outputs = []

    def between(model, step):
        ones, hidden = torch.ones(5, 3, 4, device=device), (torch.zeros(2, 3, 8, device=device),)
        if step == 6:
            torch.manual_seed(1)
            model(ones[:2], hidden * 2)
            if device.type == "cuda":
                torch.cuda.empty_cache()
        outputs.append([model(ones, (hidden[0], hidden[0].clone()))[0].detach() for _ in range(2)])

    run = run_with(lambda: train_rnn(device, dropout=0.5, between=between), cuda_graph=True)
    assert run.replays == 22 and not run.graph.dropped, run.graph.detail
    assert all(first.isfinite().all() and not torch.equal(first, second) for first, second in outputs)


def test_dropout_that_no_seed_reaches_is_checked_on_a_capture_without_it(device, run_with, monkeypatch):
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (torch.rand(9, device=device), replay(graph)))
    assert_replayed(run_with(lambda: train(conv_net(), device, shape=IMAGES), cuda_graph=True), 6, 1)


def test_an_output_that_the_loss_leaves_out_gives_no_gradient(device, same_as_eager):
    def heads(model, features):
        hidden = model.first(features)
        return {"main": model.last(hidden), "extra": model.head(hidden), "root": (hidden * 0).sqrt(), "none": None}

    def loss_of(model, batch, step):
        return model(batch)["extra" if step % 3 == 1 else "main"].square().mean()

    def script():
        model = Net(heads, head=nn.Linear(8, 1), unused=nn.Linear(1, 1))
        return train(model, device, loss_of, steps=10)

    assert_replayed(same_as_eager(script), 8, 3)


@dataclass
class Output:
    logits: torch.Tensor
    best: torch.Tensor
    loss: torch.Tensor


def test_keywords_dataclasses_and_integer_outputs(device, same_as_eager):
    def body(model, batch, *, other, scale):
        logits = model.plain(batch["x"]) * scale + (1 if other is batch["x"] else other)
        return Output(logits, logits.argmax(1), logits.square().mean())

    def loss_of(model, batch, step):
        output = model({"x": batch}, other=batch if step < 8 else batch + 1, scale=1 + step // 4 % 2)
        return output.loss + output.best.sum()

    assert same_as_eager(lambda: train(Net(body), device, loss_of, steps=12)).replays == 6


@pytest.mark.parametrize(
    "wrap",
    [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm],
    ids=["weight_norm", "spectral_norm", "parametrized"],
)
def test_normalised_weights(device, same_as_eager, wrap):
    def script():
        model = Net(first=wrap(nn.Linear(4, 8)))
        return train(model, device), model.first.weight

    run = same_as_eager(script)
    assert run.replays == 6 and not run.graph.dropped, run.graph.detail


def test_outputs_in_a_distribution_and_in_a_cache_object(device, same_as_eager):
    def body(model, features):
        hidden = model.first(features)
        normal = torch.distributions.Normal(model.last(hidden), torch.ones_like(features), validate_args=False)
        return normal, SimpleNamespace(layers=[SimpleNamespace(keys=hidden)])

    def script():
        caches = []

        def loss_of(model, batch, step):
            normal, cache = model(batch)
            caches.append(cache)
            return -normal.log_prob(batch).mean()

        return train(Net(body), device, loss_of), [cache.layers[0].keys for cache in caches]

    assert_replayed(same_as_eager(script), 6, 1)


def test_an_extra_loss_that_the_model_keeps_in_an_attribute(device, same_as_eager):
    def body(model, features):
        model.loss = model.first(features).abs().mean()
        return model.plain(features)

    def loss_of(model, batch, step):
        global loss
        loss = model(batch).square().mean() + model.loss
        return loss

    assert_replayed(same_as_eager(lambda: train(Net(body), device, loss_of)), 6, 1)


def test_the_scripts_own_autocast_never_serves_stale_weights(device, same_as_eager):
    def loss_of(model, batch, step):
        with torch.autocast(device.type, torch.bfloat16):
            tied = nn.functional.linear(batch, model.first.weight)  # which puts the weight into autocast's cache
            return model(batch).float().square().mean() + 0 * tied.float().mean()

    assert_replayed(same_as_eager(lambda: train(Net(), device, loss_of), tolerance=1e-3), 6, 1)


def test_with_our_autocast_and_channels_last_inside(device, same_as_eager):
    eager = {"amp": "bf16", "channels_last": True}
    run = same_as_eager(lambda: train(conv_net(), device, shape=IMAGES), 1e-2, eager, cuda_graph=True, **eager)
    assert_replayed(run, 6, 1)
    assert all(result.acted for result in run.results.values())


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


def test_a_transformer_that_builds_its_mask_on_the_host(device, same_as_eager):
    def body(model, features):
        length = features.shape[1]
        mask = torch.full((length, length), -torch.inf).triu(1).to(features.device)
        scale = torch.tensor([1.0, 2.0] * 4, device=features.device)
        hidden = model.first(features) * scale
        return model.last(model.transformer(hidden, hidden, tgt_mask=mask))

    def script():
        transformer = nn.Transformer(8, 2, 1, 1, 16, dropout=0.1, batch_first=True)
        return train(Net(body, transformer=transformer), device, shape=(2, 8, 4), steps=6)

    assert_replayed(same_as_eager(script, tolerance=1e-3), 4, 1)


def test_a_constant_that_the_batch_has_changed_in_place_is_not_frozen(device, same_as_eager):
    def body(model, features):
        total = torch.zeros(1, device=features.device)
        total[0] = features.sum()
        return model.plain(features) * (2 if total > 0 else 1)

    assert "waits for the GPU" in same_as_eager(lambda: train(Net(body), device)).graph.detail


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


def test_a_hook_on_a_weight_runs_once_a_step(device, same_as_eager):
    def script():
        model, seen = Net().to(device), []
        model.first.weight.register_hook(lambda gradient: gradient * 0.5)
        model.last.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        return train(model, device), seen

    assert_replayed(same_as_eager(script), 6, 1)


def test_data_parallel_on_one_device(device, same_as_eager):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("DataParallel would move the model to the GPU")
    assert_replayed(same_as_eager(lambda: train(nn.DataParallel(Net(), [0]), device)), 6, 1)


def test_distributed_data_parallel_reduces_each_replays_gradients(device, same_as_eager, monkeypatch):
    def halve(buckets, bucket):
        buckets.append(bucket.index())
        future = torch.futures.Future()
        future.set_result(bucket.buffer() / 2)
        return future

    def script():
        model, buckets = nn.parallel.DistributedDataParallel(conv_net().to(device)), []
        model.register_comm_hook(buckets, halve)
        return train(model, device, shape=IMAGES), len(buckets)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert_replayed(same_as_eager(script), 6, 1)
    finally:
        torch.distributed.destroy_process_group()


def test_a_pickled_model_holds_nothing_of_ours(device, run_with):
    def script():
        model, file = conv_net(), io.BytesIO()
        train(model, device, shape=IMAGES)
        torch.save(model, file)
        return file.getvalue(), pickle.dumps(model.state_dict()), set(vars(model))

    run = run_with(script, cuda_graph=True)
    assert run.replays == 6 and b"windtunnel" not in run.values[0] + run.values[1]
    assert run.values[2] == set(vars(conv_net()))


def test_a_graph_that_would_take_too_much_memory_is_not_captured(device, same_as_eager, monkeypatch):
    readings = iter(range(0, 2**40, 2**27))
    monkeypatch.setattr(Gpu, "allocated_bytes", lambda gpu: next(readings))
    monkeypatch.setattr(Gpu, "free_and_total_bytes", lambda gpu: (2**30, 2**30))
    sizes = [6] * 4 + [3] * 4
    run = same_as_eager(lambda: train(Net(), device, lambda net, x, step: squared(net, x[: sizes[step]], step)))
    assert run.captures == 1 and "would hold 0.2 GiB" in run.graph.detail


def test_the_scripts_own_profiler_keeps_running(device, run_with):
    with cProfile.Profile() as profile:
        assert_replayed(run_with(lambda: train(Net(), device), cuda_graph=True), 6, 1)
    assert [one.callcount for one in profile.getstats() if one.code is squared.__code__] == [8]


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


@pytest.mark.gpu
def test_gpu_memory_does_not_grow_with_the_steps(run_with):
    def script():
        model, sizes = conv_net(), []
        for _ in range(3):
            train(model, torch.device("cuda", 0), steps=20, shape=IMAGES)
            sizes.append(torch.cuda.memory_allocated())
        return sizes

    run = run_with(script, cuda_graph=True)
    assert run.replays == 58 and run.values[2] <= run.values[1]


def synchronizes(model, features):
    output = model.plain(features)
    torch.cuda.synchronize()
    return output


def test_after_a_failed_capture_random_numbers_and_other_graphs_still_work(device, same_as_eager):
    run = same_as_eager(lambda: (train(Net(synchronizes), device), train(conv_net(), device, shape=IMAGES)))
    assert run.replays == 6 and "dropped for Net: its capture failed" in run.graph.detail, run.graph.detail
