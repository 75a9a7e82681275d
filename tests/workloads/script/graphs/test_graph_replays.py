"""Scripts that a CUDA graph serves. Each runs as written and switched, with a fake on the CPU and for real on a GPU."""

import cProfile
import io
import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from script_loops import Net, assert_replayed, conv_net, logits_and_loss, squared, train
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
IMAGES = (4, 3, 6, 6)
loss = None  # a script's global, with the name of a model's attribute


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


def masked_transformer():
    def body(model, features):
        length = features.shape[1]
        mask = torch.full((length, length), -torch.inf).triu(1).to(features.device)
        scale = torch.tensor([1.0, 2.0] * 4, device=features.device)
        hidden = model.first(features) * scale
        return model.last(model.transformer(hidden, hidden, tgt_mask=mask))

    return Net(body, transformer=nn.Transformer(8, 2, 1, 1, 16, dropout=0.1, batch_first=True))


def test_a_transformer_that_builds_its_mask_on_the_host(device, same_as_eager):
    run = same_as_eager(lambda: train(masked_transformer(), device, shape=(2, 8, 4), steps=6), tolerance=1e-3)
    assert_replayed(run, 4, 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_evaluation_of_a_transformer_that_builds_its_mask_on_the_host(device, same_as_eager, mode):
    def script():
        model = masked_transformer().to(device).eval()
        with mode():
            return [model(torch.randn(2, 8, 4, device=device)) for _ in range(24)]

    assert_replayed(same_as_eager(script, tolerance=1e-3), 4, 1)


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


def test_the_scripts_own_profiler_keeps_running(device, run_with):
    def marker():
        """It calls nothing, as Python 3.12.3's cProfile loses count of the callers of a pybind11 method."""

    def loss_of(model, batch, step):
        marker()
        return squared(model, batch, step)

    with cProfile.Profile() as profile:
        assert_replayed(run_with(lambda: train(Net(), device, loss_of), cuda_graph=True), 6, 1)
    assert [one.callcount for one in profile.getstats() if one.code is marker.__code__] == [8]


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
