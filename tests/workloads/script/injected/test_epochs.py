"""Loops with real DataLoaders and an evaluation after each epoch, on a clock that advances only when they say so."""

import time
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader, dataloader

from windtunnel.workloads.script.injected import hooks
from windtunnel.workloads.script.injected.observer import Observer
from windtunnel.workloads.script.injected.protocol import Instructions, Observation, RunFolder, Timing
from windtunnel.workloads.script.injected.uncounted import uncounted
from windtunnel.workloads.script.injection import read_observations
from windtunnel.workloads.script.tune.probes import predict

EPOCHS, EVALUATION_SECONDS = 12, 7.0


@pytest.fixture
def script(tmp_path, monkeypatch):
    now = 0.0

    def spend(seconds):
        nonlocal now
        now += seconds

    class SlowToStart:
        def __init__(self, batches, seconds):
            self.batches, self.seconds = batches, seconds

        def __len__(self):
            return self.batches

        def __getitem__(self, index):
            spend(0 if index else self.seconds)
            return 0

    def step(seconds):
        spend(seconds)
        observer.backward_ended((torch.ones(()),), accumulates=True)

    def timing():
        observer.at_exit()
        (seen,) = read_observations(tmp_path)
        assert not seen.problems
        return seen.timing

    monkeypatch.setattr(time, "perf_counter", lambda: now)
    monkeypatch.setattr("multiprocessing.util.Finalize", lambda *args, **kwargs: None)
    for owner, name in ((DataLoader, "__iter__"), (dataloader._BaseDataLoaderIter, "__next__")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that the hooks come off again
    observer = Observer(Instructions(), RunFolder(tmp_path), launched_at=time.time())
    hooks._watch_loaders(observer)
    return SimpleNamespace(
        loader=lambda batches, seconds: DataLoader(SlowToStart(batches, seconds)),
        step=step,
        spend=spend,
        eval=lambda: observer.mode_set(None, False),
        timing=timing,
    )


@pytest.mark.parametrize("step_seconds", [0.002, 0.1])
@pytest.mark.parametrize("batches_read", [1, 2, None])
@pytest.mark.parametrize("grad_mode", [torch.no_grad, nullcontext])
def test_the_wait_for_an_epochs_first_batch_is_training(script, grad_mode, batches_read, step_seconds):
    train, validation = script.loader(8, 0.4), script.loader(3, EVALUATION_SECONDS)
    for _ in range(EPOCHS):
        for _ in train:
            script.step(step_seconds)
        script.eval()
        with grad_mode():
            list(islice(validation, batches_read))
    timing = script.timing()
    assert (1 / timing.steps_per_second, timing.loader_wait_seconds) == approx((step_seconds + 0.4 / 8, 0.4 / 8))
    assert timing.pause_seconds == approx((EPOCHS - 1) * EVALUATION_SECONDS)
    assert timing.setup_seconds == approx(0, abs=0.1)


def test_the_waits_for_two_loaders_add_up(script):
    for _ in range(EPOCHS):
        for _ in zip(script.loader(8, 0.4), script.loader(8, 0.8), strict=True):
            script.step(0.1)
        script.eval()
    assert script.timing().loader_wait_seconds == approx(1.2 / 8)


@pytest.mark.parametrize("evaluates_first", [True, False])
@pytest.mark.parametrize(("grad_mode", "batches_read"), [(torch.no_grad, 1), (nullcontext, None)])
def test_an_evaluation_within_an_epoch_adds_no_wait(script, grad_mode, batches_read, evaluates_first):
    train, validation = iter(script.loader(100, 0)), script.loader(3, EVALUATION_SECONDS)
    for number in range(1, 101):
        if not evaluates_first:
            next(train)
        if number % 10 == 0:
            script.eval()
            with grad_mode():
                list(islice(validation, batches_read))
        if evaluates_first:
            next(train)
        script.step(0.1)
    timing = script.timing()
    assert (timing.steps_per_second, timing.loader_wait_seconds) == approx((10, 0))
    assert timing.pause_seconds == approx(10 * EVALUATION_SECONDS)


@pytest.mark.parametrize("step_seconds", [0.002, 0.1])
@pytest.mark.parametrize(
    ("grad_mode", "batches_read"),
    [(torch.no_grad, 1), (torch.no_grad, None), (torch.inference_mode, 2), (nullcontext, None)],
)
@pytest.mark.parametrize("evaluates_before_training", [True, False])
def test_an_evaluation_is_a_pause_without_eval(
    script, evaluates_before_training, grad_mode, batches_read, step_seconds
):
    train, validation = script.loader(8, 0.4), script.loader(3, EVALUATION_SECONDS)
    for epoch in range(EPOCHS):
        if epoch or evaluates_before_training:
            with grad_mode():
                list(islice(validation, batches_read))
        for _ in train:
            script.step(step_seconds)
    timing = script.timing()
    assert (1 / timing.steps_per_second, timing.loader_wait_seconds) == approx((step_seconds + 0.4 / 8, 0.4 / 8))
    assert timing.pause_seconds == approx((EPOCHS - 1) * EVALUATION_SECONDS)


def test_an_evaluation_without_eval_may_have_the_only_loader(script):
    for number in range(1, 101):
        script.step(0.1)
        if number % 10 == 5:
            list(script.loader(3, EVALUATION_SECONDS))
    timing = script.timing()
    assert (timing.steps_per_second, timing.loader_wait_seconds) == approx((10, 0))
    assert timing.pause_seconds == approx(10 * EVALUATION_SECONDS)


def read_without_gradients(loader):
    with torch.no_grad():
        batches = iter(loader)
    while torch.no_grad()(next)(batches, None) is not None:
        yield


@pytest.mark.parametrize("read", [iter, list, read_without_gradients])
@pytest.mark.parametrize(("batches", "steps_per_batch"), [(8, 1), (4, 3), (1, 8)])
def test_the_trainings_own_loader_is_never_taken_for_an_evaluation(script, read, batches, steps_per_batch):
    for _ in range(100):
        for _ in read(script.loader(batches, 0.4)):
            for _ in range(steps_per_batch):
                script.step(0.1)
    timing = script.timing()
    assert timing.loader_wait_seconds == approx(0.4 / (batches * steps_per_batch), rel=0.02)
    assert timing.pause_seconds == 0


@pytest.mark.parametrize(("read", "grad_mode"), [(list, torch.no_grad), (read_without_gradients, nullcontext)])
@pytest.mark.parametrize("calls_eval", [False, True])
def test_an_evaluation_is_found_by_the_sign_that_the_training_lacks(script, calls_eval, read, grad_mode):
    for _ in range(EPOCHS):
        for _ in read(script.loader(8, 0.4)):
            script.step(0.1)
        if calls_eval:
            script.eval()
        with grad_mode():
            list(script.loader(3, EVALUATION_SECONDS))
    timing = script.timing()
    assert (1 / timing.steps_per_second, timing.loader_wait_seconds) == approx((0.1 + 0.4 / 8, 0.4 / 8))
    assert timing.pause_seconds == approx((EPOCHS - 1) * EVALUATION_SECONDS)


@pytest.mark.parametrize(
    ("calls_eval", "grad_mode", "batches_read"),
    [(False, torch.no_grad, None), (True, nullcontext, None), (True, torch.no_grad, 1)],
)
def test_an_evaluation_before_a_training_without_a_loader_is_not_its_data(script, calls_eval, grad_mode, batches_read):
    for number in range(100):
        if number % 10 == 0:
            if calls_eval:
                script.eval()
            with grad_mode():
                list(islice(script.loader(3, EVALUATION_SECONDS), batches_read))
        script.step(0.1)
    timing = script.timing()
    assert (timing.steps_per_second, timing.loader_wait_seconds) == approx((10, 0))
    assert timing.pause_seconds == approx(9 * EVALUATION_SECONDS)


@pytest.mark.parametrize(("seen_in_probe", "steps_seconds"), [(None, 130), (0.02, 100)])
def test_tune_takes_an_epochs_start_from_the_whole_run_if_the_probe_saw_none(seen_in_probe, steps_seconds):
    seen = Observation("2", timing=Timing(10, 4, 0, 20, 0, seen_in_probe), stopped=True)
    short = SimpleNamespace(seen=seen, measurement=SimpleNamespace(seconds=SimpleNamespace(setup=4)))
    script = SimpleNamespace(training=SimpleNamespace(steps=1000, epoch_start_seconds=0.03))
    whole = SimpleNamespace(seconds=SimpleNamespace(eval=5, finish=1), script=script)
    assert predict(short, whole) == approx((4 + steps_seconds + 6, steps_seconds))


@pytest.mark.parametrize("step_seconds", [0.002, 0.1])
def test_of_an_evaluation_in_which_a_switch_is_checked_only_the_check_is_set_up(script, step_seconds):
    train, validation = script.loader(8, 0.0), script.loader(3, EVALUATION_SECONDS)
    for epoch in range(EPOCHS):
        for _ in train:
            script.step(step_seconds)
        script.eval()
        if epoch == 0:
            with uncounted(), uncounted():
                script.spend(5.0)
        list(validation)
    timing = script.timing()
    assert timing.steps_per_second == approx(1 / step_seconds)
    assert timing.pause_seconds == approx((EPOCHS - 1) * EVALUATION_SECONDS)
    assert timing.setup_seconds == approx(5.0, abs=0.1)
