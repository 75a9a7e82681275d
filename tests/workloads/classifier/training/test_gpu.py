import numpy as np
import pytest
import torch
from harness import MODELS, TUNED, assert_same_training

from windtunnel.config.load import load_params
from windtunnel.config.resolved import ModelConfig
from windtunnel.launch.ranks import Ranks
from windtunnel.measure.probe import probe
from windtunnel.pipeline.workloads import make_plan
from windtunnel.speedups.errors import CannotUse
from windtunnel.study.planning.planner import SINGLE
from windtunnel.study.running.project_lock import lock_project
from windtunnel.study.running.trial_runner import TrialRunner
from windtunnel.workloads.classifier.training.checkpointer import Checkpointer
from windtunnel.workloads.classifier.training.clock import Clock
from windtunnel.workloads.classifier.training.loop import run_steps, train_epoch
from windtunnel.workloads.classifier.training.trainer import Trainer
from windtunnel.workloads.classifier.workload import ClassifierWorkload

pytestmark = pytest.mark.gpu
EXACT = TUNED | {"train.deterministic": True, "train.epochs": 3}
EAGER = {"train.cuda_graph": False}
KERNELS = {"train.fused_kernels": True, "train.amp": "fp16"}
PYTORCHS = KERNELS | {"train.fused_kernels": False}
LEARNING = TUNED | {"train.epochs": 12, "train.batch_size": 64}


@pytest.fixture(autouse=True)
def repeatable_matrix_products(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("tiny", {}),
        ("tiny", {"train.amp": "fp32", "train.channels_last": False, "optim.schedule": "cosine"}),
        ("tiny", {"train.amp": "bf16", "train.accumulation": 5, "train.batch_size": 50}),
        ("resnet18", {"train.amp": "fp16", "train.accumulation": 2}),
        ("overflowing", {"train.amp": "fp16", "optim.clip": 1.0, "train.accumulation": 2, "train.batch_size": 32}),
        ("overflowing", {"train.amp": "fp16", "optim.name": "adamw", "optim.lr": 1e-3}),
        ("overflowing", {"train.amp": "fp16", "optim.clip": 1.0, "train.fused_optimizer": False}),
        ("tiny", {"train.fused_optimizer": False, "optim.name": "adam", "optim.lr": 1e-3}),
        ("tiny", {"train.data_on_device": False, "train.accumulation": 2}),
        ("tiny", {"train.data_on_device": False, "train.pin_memory": True, "train.num_workers": 2}),
        ("tiny", {"train.compile": True, "train.amp": "fp16", "train.accumulation": 2}),
        ("tiny", {"data.image_size": 16}),
        ("partly_used", {"train.fused_optimizer": False}),
        ("dropping", {}),
        ("deep_overflowing", {"train.amp": "fp16", "optim.name": "muon", "optim.lr": 1e-4}),
        ("resnet18", {"optim.name": "muon", "train.amp": "bf16"}),
        ("tiny", {"optim.name": "muon", "optim.average": 0.9, "model.whiten": True, "data.early_sizes": [6]}),
        ("tiny", {"data.auto_augment": "trivialaugment", "train.accumulation": 2}),
        ("resnet18", KERNELS | {"data.auto_augment": "randaugment"}),
        ("caching", {}),
        ("reporting", {}),
        ("resnet18", KERNELS),
        ("deep_overflowing", KERNELS | {"optim.name": "muon", "optim.lr": 1e-4}),
        ("tiny", KERNELS | {"data.test_views": 6, "data.view_share": 0.5, "optim.average": 0.9}),
        ("tiny", KERNELS | {"train.accumulation": 2, "train.fused_optimizer": False, "data.cutout": 2}),
    ],
    ids=str,
)
def test_graph_and_eager_steps_agree(harness, model, changes):
    """Each has a schedule, and a short last batch: no batch here divides the 1,437 digits."""
    graph, eager = harness.train(EXACT | changes, model), harness.train(EXACT | changes | EAGER, model)
    assert_same_training(graph, eager, 1e-5)
    assert (graph.observed.graph_replays, eager.observed.graph_replays) == (graph.outcome.optimizer_steps, 0)
    assert graph.observed.skipped_steps > 0 or model != "overflowing"


@pytest.mark.parametrize(("model", "changes"), [("tiny", {}), ("tiny", KERNELS), ("reporting", {})], ids=str)
def test_evaluation_is_a_graph_too_unless_it_waits_for_the_gpu(harness, model, changes):
    trainer = harness.trainer(TUNED | changes, model)
    trainer.warm_up()
    assert set(trainer.evaluate.replays) == (set() if model == "reporting" else {True, False})
    assert all(module.training for module in trainer.model.modules())


@pytest.mark.parametrize(("model", "layers"), [("tiny", 4), ("resnet18", 21)])
def test_fused_kernels_learn_as_pytorchs_do(harness, model, layers):
    """By the median: on digits, a ResNet's loss now and then leaps and does not recover in time, in float32 too."""
    accuracies = []
    for seed in range(5):
        fused, plain = (harness.train(LEARNING | on, model, seed=seed) for on in (KERNELS, PYTORCHS))
        assert (fused.observed.fused_layers, plain.observed.fused_layers) == (layers, 0)
        assert fused.weights.keys() == plain.weights.keys()
        assert fused.epochs[0].train_loss == pytest.approx(plain.epochs[0].train_loss, rel=0.05)
        accuracies.append((fused.outcome.accuracy, plain.outcome.accuracy))
    ours, theirs = np.median(accuracies, axis=0)
    assert ours > max(0.9, theirs - 0.03)


def test_along_a_training_the_kernels_gradients_are_as_near_float32s_as_pytorchs_are(harness):
    def gradients(trainer, epoch):
        trainer.model.load_state_dict(exact.model.state_dict())
        trainer.feed.start(trainer.order.epoch(epoch))
        trainer.step.forward_backward(trainer.shapes[0], trainer.feed)
        return [weight.grad.double() / trainer.update.loss_scale() for weight in trainer.update.weights]

    # The last trainer's precision sets the process's flags.
    *halves, exact = (harness.trainer(LEARNING | on, "resnet18") for on in (KERNELS, PYTORCHS, {"train.amp": "fp32"}))
    exact.warm_up()
    errors = []  # by epoch, trainer and weight
    for epoch in range(1, 7):
        train_epoch(exact, epoch, Checkpointer(exact, Clock(exact.ranks, 0.0), lambda _: None))
        right = gradients(exact, epoch + 1)
        pairs = (zip(gradients(trainer, epoch + 1), right, strict=True) for trainer in halves)
        errors.append([[((one - other).norm() / other.norm()).item() for one, other in each] for each in pairs])
    ours, theirs = np.mean(errors, axis=0)
    assert len(halves[0].objective.fusion.state.ran) == 21
    assert ours.mean() < 1.5 * theirs.mean()
    assert ours.max() < 2 * theirs.max()


@pytest.mark.parametrize(("amp", "auto_augment"), [("fp16", "none"), ("bf16", "none"), ("bf16", "randaugment")])
def test_the_tuned_loop_never_waits_inside_an_epoch(harness, amp, auto_augment):
    changes = {"train.amp": amp, "optim.clip": 1.0, "train.accumulation": 2, "data.auto_augment": auto_augment}
    trainer = harness.trainer(TUNED | changes, "tiny")
    trainer.warm_up()
    trainer.feed.start(trainer.order.epoch(1))
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_steps(trainer, 1, Checkpointer(trainer, Clock(trainer.ranks, 0.0), lambda _: None))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.graph.replays == 6


@pytest.mark.parametrize(("amp", "flags"), [("off", (True, False)), ("fp32", (False, False)), ("tf32", (True, True))])
def test_both_tf32_flags_are_set_and_recorded(harness, amp, flags):
    observed = harness.train(TUNED | {"train.amp": amp}).observed
    has_tf32 = torch.cuda.get_device_capability() >= (8, 0)
    assert (observed.tf32_convolutions, observed.tf32_matmul) == (flags if has_tf32 else (False, False))


def test_evaluations_graphs_use_the_memory_of_the_steps_graphs(harness):
    """VGG is the hard case: it has large gradients, and its first layers need most in the float32 evaluation."""
    job = harness.job(TUNED | KERNELS | {"data.image_size": 224, "train.batch_size": 64})
    job = job.model_copy(update={"model": ModelConfig(name="vgg16", stem="original")})
    trainer = Trainer(job, Ranks(torch.device("cuda", 0)))
    capture, pools = trainer.evaluate.capture, []

    def pool_bytes():
        segments = torch.cuda.memory_snapshot()
        return sum(one["total_size"] for one in segments if one["segment_pool_id"] == trainer.graph.graphs._pool)

    trainer.evaluate.capture = lambda graphs: (pools.append(pool_bytes()), capture(graphs))
    trainer.warm_up()
    assert len(trainer.evaluate.replays) == 2
    assert pool_bytes() < 1.05 * pools[0]


def test_peak_memory_counts_what_a_graph_holds(harness):
    changes = TUNED | {"data.image_size": 64, "train.batch_size": 512, "train.epochs": 1, "data.holdout": 0.002}
    # Two blocks each keep a convolution's and a ReLU's output.
    assert harness.train(changes, "tiny").outcome.peak_gpu_bytes > 4 * 512 * 32 * 64 * 64 * 4


@pytest.mark.parametrize("changes", [{}, {"train.amp": "fp16", "train.accumulation": 2}, KERNELS], ids=str)
def test_the_tuned_path_under_two_gloo_ranks_matches_ddp(harness, changes):
    changes = EXACT | changes | {"launch.processes": 2, "train.batch_size": 64}
    graph, ddp = harness.torchrun(changes, "tiny", "gloo"), harness.torchrun(changes | EAGER, "tiny", "gloo")
    assert_same_training(graph, ddp, 1e-5)
    assert (graph.observed.backend, graph.observed.graph_replays) == ("gloo", graph.outcome.optimizer_steps)
    assert graph.outcome.eval_samples == 360


@pytest.mark.parametrize("changes", [{}, EAGER], ids=str)
def test_a_one_rank_nccl_group_changes_nothing(harness, changes):
    changes = EXACT | changes | {"train.amp": "fp16"}
    grouped = harness.torchrun(changes, "tiny", "nccl")
    assert_same_training(grouped, harness.train(changes, "tiny"), 1e-5)
    assert grouped.observed.backend == "nccl"


@pytest.mark.parametrize(
    ("model", "why"),
    [("syncing", "waits"), ("rolling_dice", "random"), ("counting", "model.calls"), ("rebinding", "model.mean")],
)
def test_a_model_that_works_on_the_host_is_not_captured(harness, model, why):
    with pytest.raises(CannotUse, match=why):
        harness.trainer(TUNED, model).warm_up()


@pytest.fixture
def runner_and_variant(project):
    """The GPU's lock is released after the test, or the next test would wait for it."""

    def make(*overrides):
        params = load_params(project, ["data.name=digits", "launch.processes=1", *overrides])
        plan = make_plan(params, probe(), project, SINGLE)
        return TrialRunner(plan, ClassifierWorkload(), project, reservation), plan.variants[0]

    with lock_project(project) as reservation:
        yield make


def test_auto_falls_back_from_a_graph_and_the_sensors_see_the_gpu(runner_and_variant):
    runner, variant = runner_and_variant(f"model.name={MODELS}:syncing", "train.epochs=100")
    trial = runner.trial(variant, 0)
    assert (trial.status, trial.config.train.cuda_graph, trial.observed.cuda_graph) == ("ok", True, False)
    assert [step_down.key for step_down in trial.observed.step_downs] == ["train.cuda_graph"]
    assert 0 < trial.peak_gpu_bytes < trial.gpu.memory_bytes
    assert 0 < trial.gpu.memory_percent <= 100
    assert 0 <= trial.gpu.utilization_percent <= 100
    assert 0 < trial.epochs[0].energy_joules <= trial.epochs[-1].energy_joules <= trial.energy_joules
    assert 0.2 < trial.energy_joules / trial.seconds.total / trial.gpu.power_watts < 5


def test_a_profile_sees_the_kernels_inside_a_graph(runner_and_variant):
    runner, variant = runner_and_variant("model.name=tiny")
    profile = runner.profile(variant)
    assert profile.status == "ok", profile.error
    assert profile.step.kernel_calls > 30 * profile.step.steps
    assert (
        0 < sum(kernel.seconds for kernel in profile.step.top_kernels) < profile.step.cuda_seconds / profile.step.steps
    )
    assert sum(profile.step.split.model_dump().values()) == pytest.approx(profile.step.step_seconds)
