import pytest
import torch
from builders import make_config
from harness import assert_same_training, normalised
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score
from torch.nn import functional

from windtunnel.config.resolved import ModelConfig
from windtunnel.workloads.classifier.models.build import build_model
from windtunnel.workloads.classifier.training.schedule import learning_rates, lr_table

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "clip_by", "clip", "smoothing"),
    [("sgd", "norm", 0.5, 0), ("adam", "value", 0.01, 0), ("adamw", "norm", 0.5, 0.1)],
)
def test_it_trains_as_a_handwritten_loop_does(harness, name, clip_by, clip, smoothing):
    """That loop has no warm-up, so this also shows that the warm-up leaves no trace."""
    lr = 0.05 if name == "sgd" else 1e-3
    changes = {"data.augment": [], "optim.name": name, "optim.lr": lr, "optim.clip": clip}
    changes |= {"optim.clip_by": clip_by, "optim.label_smoothing": smoothing}
    fresh = harness.trainer(changes, "tiny")
    model, (images, labels) = fresh.model, normalised(harness, "train")
    if name == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), lr, 0.9, weight_decay=5e-4, nesterov=True)
    else:
        optimizer = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name](
            model.parameters(), lr, weight_decay=5e-4
        )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=24, cycle_momentum=False)
    losses = []
    for number in (1, 2):
        losses.append(0)
        for chosen in torch.from_numpy(fresh.order.epoch(number).rows[:, 0]).split(128):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(images[chosen]), labels[chosen], label_smoothing=smoothing)
            loss.backward()
            getattr(torch.nn.utils, f"clip_grad_{clip_by}_")(model.parameters(), clip)
            optimizer.step()
            schedule.step()
            losses[-1] += loss.item() * len(chosen) / len(labels)
    run = harness.train(changes, "tiny")
    torch.testing.assert_close(run.weights, dict(model.state_dict()), atol=1e-3, rtol=1e-3)
    assert [epoch.train_loss for epoch in run.epochs] == pytest.approx(losses, rel=1e-4)
    assert (run.outcome.optimizer_steps, run.epochs[-1].samples_seen) == (24, 2 * 1437)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "observed"),
    [
        ({"train.batch_size": 32, "train.accumulation": 4}, {"passes": 90, "effective_batch": 128}),
        ({"train.fused_optimizer": True}, {"fused_optimizer": True}),
        ({"train.channels_last": True}, {"channels_last": True}),
        ({"train.data_on_device": False, "train.num_workers": 2}, {"host_batches": 24, "num_workers": 2}),
        ({"train.data_on_device": False, "train.pin_memory": True}, {"pinned_batches": 0}),
        ({"train.compile": True}, {"compiled": True, "graph_breaks": 0, "recompiles": 0}),
    ],
    ids=str,
)
def test_a_speed_switch_acts_and_changes_no_weight(harness, changes, observed):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    run = harness.train(changes)
    assert_same_training(run, harness.train())
    assert run.observed.model_dump(include=set(observed)) == observed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("amp", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_mixed_precision_acts_and_stays_close(harness, device, amp, dtype):
    run, full = harness.train({"launch.device": device, "train.amp": amp}), harness.train({"train.amp": "fp32"})
    assert (run.observed.dtypes, full.observed.dtypes, full.observed.amp) == ((dtype,), ("float32",), None)
    assert run.outcome.weights_sha256 != full.outcome.weights_sha256
    assert run.epochs[-1].train_loss == pytest.approx(full.epochs[-1].train_loss, rel=0.02)
    assert (run.epochs[-1].loss_scale is not None) == (amp == "fp16")
    weights = torch.cat([weight.flatten() for weight in run.weights.values()])
    error = (weights - weights.to(getattr(torch, dtype)).float()).abs().mean().item()
    assert run.observed.amp.quantisation_error == pytest.approx(error, rel=1e-4)
    assert 0 < abs(run.observed.amp.loss_ratio - 1) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_skipped_steps_are_counted_and_hold_the_schedule(harness, device):
    changes = {
        "launch.device": device,
        "train.amp": "fp16",
        "optim.clip": 1.0,
        "train.epochs": 3,
        "train.deterministic": True,
    }
    fused, unfused = (harness.train(changes | {"train.fused_optimizer": on}, "overflowing") for on in (True, False))
    assert_same_training(fused, unfused, 1e-3)
    skipped = fused.observed.skipped_steps
    assert 0 < skipped < 12
    assert fused.epochs[-1].loss_scale == 2.0 ** (16 - skipped)
    assert fused.epochs[-1].lr == pytest.approx(learning_rates("one_cycle", 0.05, 36)[35 - skipped])


@pytest.mark.slow
def test_fp16_clips_the_unscaled_gradient(harness):
    """Clipping before unscaling would shrink each step by the loss scale."""
    clipped = {"optim.clip": 0.1}
    assert_same_training(harness.train(clipped | {"train.amp": "fp16"}), harness.train(clipped), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("amp", ["off", "bf16"])
def test_saved_weights_give_the_reported_scores_in_plain_pytorch(harness, amp):
    briefly = {"train.epochs": 3, "data.fraction": 0.25, "train.batch_size": 32}  # most CPUs only emulate bf16
    run = harness.train(briefly | {"train.amp": amp, "train.channels_last": True, "optim.label_smoothing": 0.1}, "tiny")
    model, (images, labels) = build_model(ModelConfig(name="tiny"), 10, 8), normalised(harness, "test")
    model.load_state_dict(run.weights)
    scores = model.eval()(images)
    assert run.outcome.accuracy == (scores.argmax(1) == labels).sum().item() / 360
    assert run.outcome.macro_f1 == pytest.approx(f1_score(labels, scores.argmax(1), average="macro"))
    assert run.outcome.macro_f1 != pytest.approx(run.outcome.accuracy)
    assert run.epochs[-1].eval_loss == pytest.approx(functional.cross_entropy(scores, labels).item(), rel=1e-5)


@pytest.mark.slow
def test_a_lone_last_sample_trains_through_batch_norm(harness):
    changes = {"data.fraction": 33 / 1437, "train.batch_size": 16, "train.epochs": 1, "optim.lr": 1e-4}
    run = harness.train(changes, "resnet18")
    assert (run.outcome.status, run.outcome.optimizer_steps, run.epochs[0].samples_seen) == ("ok", 3, 33)


def test_lazy_layers_train_and_frozen_ones_stay_frozen(harness):
    run = harness.train(model="lazy_with_frozen_norm")
    assert run.outcome.accuracy > 0.5
    assert run.weights["0.num_batches_tracked"] == 0


def test_the_warm_up_is_undone_in_a_buffer_that_each_pass_replaces(harness):
    trainer = harness.trainer(model="rebinding")
    trainer.warm_up()
    assert trainer.model.mean == 0


def test_one_overflow_that_the_scaler_skips_is_no_divergence(harness):
    run = harness.train({"train.amp": "fp16"}, "overflowing_once")
    assert (run.outcome.status, run.observed.skipped_steps) == ("ok", 1)
    assert [epoch.train_loss is None for epoch in run.epochs] == [True, False]


def test_images_are_resized(harness):
    trainer, sizes = harness.trainer({"data.image_size": 12}, "tiny"), set()
    trainer.model.register_forward_pre_hook(lambda _, inputs: sizes.add(inputs[0].shape[2:]))
    trainer.warm_up()
    assert sizes == {(12, 12)}


def test_a_seed_decides_the_run_and_the_feed_does_not(harness):
    first, other_seed = (harness.train(model="dropping", seed=seed).outcome.weights_sha256 for seed in (0, 1))
    assert first != other_seed
    assert first == harness.train({"train.data_on_device": False}, "dropping").outcome.weights_sha256


@pytest.mark.slow
def test_a_loss_that_is_not_finite_ends_the_trial_without_an_accuracy(harness):
    run = harness.train({"optim.lr": 1e30, "train.epochs": 5}, "tiny")
    assert (run.outcome.status, run.outcome.accuracy, run.weights) == ("diverged", None, None)
    assert [epoch.train_loss for epoch in run.epochs] == [None]


@given(st.integers(4, 200), st.sampled_from(["one_cycle", "cosine", "linear"]))
def test_schedules_are_pytorchs(steps, name):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.3)
    if name == "cosine":
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    elif name == "linear":
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    else:
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=steps, cycle_momentum=False)
    for rate in learning_rates(name, 0.3, steps):
        assert rate == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_warm_up_and_decay_by_epoch():
    changes = {"optim.schedule": "exponential", "optim.decay": 0.5, "optim.warmup_epochs": 0.75, "optim.lr": 3}
    assert lr_table(make_config(changes).optim, 3, 4).tolist() == [1, 2, 3, 3, *[1.5] * 4, *[0.75] * 4]


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_very_short_cycle_starts_at_its_peak(steps):
    assert learning_rates("one_cycle", 0.3, steps)[0] == pytest.approx(0.3)


def test_a_layer_that_caches_its_weights_for_evaluation_is_scored_with_todays(harness):
    run, (images, labels) = harness.train({}, "caching"), normalised(harness, "test")
    right = (images.flatten(1) @ run.weights["1.weight"].T).argmax(1) == labels
    assert run.outcome.accuracy == pytest.approx(right.double().mean().item())
    assert run.outcome.accuracy > 3 * run.outcome.chance
