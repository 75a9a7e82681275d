import os
from pathlib import Path

import pytest
import torch
from observed_runs import observe, write
from pytest import approx

from windtunnel.workloads.script.injected import hooks, probe
from windtunnel.workloads.script.injected.observer import Observer
from windtunnel.workloads.script.injected.protocol import Instructions, RunFolder
from windtunnel.workloads.script.injected.uncounted import uncounted
from windtunnel.workloads.script.injection import probe_has_ended, read_observations

STEPS = {
    "epochs_with_evaluation": 60,
    "no_optimizer_or_loader": 2000,
    "accumulation": 12,
    "two_networks": 15,
    "gradient_penalty": 7,
    "only_grad": 9,
    "reentrant_checkpoints": 6,
    "loader_workers": 8,
    "scaled_loss": 3,
    "diverges": 3,
    "own_compile": 10,
    "saves_its_model": 1,
    "ends_with_os_exit": 30,
}
ENDLESS_DDP = """
    import itertools, torch
    from torch.utils.data import DataLoader

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    try:
        for _ in itertools.count():
            for batch in DataLoader(torch.ones(400, 2), num_workers=1):
                model(batch).sum().backward()
    finally:
        print("the script went on")
"""


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    names = [*STEPS, "is_killed"]
    run = observe(tmp_path_factory.mktemp("loops"), "python", Path(__file__).with_name("loops.py"), *names, seed=0)
    assert [observation.rank for observation in run.observations] == list(range(len(names)))
    return dict(zip(names, run.observations, strict=True))


@pytest.mark.slow
class TestLoops:
    @pytest.mark.parametrize("name", STEPS)
    def test_a_step_is_a_backward_pass_of_the_script(self, loops, name):
        assert (loops[name].steps, loops[name].complete, loops[name].problems) == (STEPS[name], True, ())

    def test_warm_up_and_evaluation_are_kept_out_of_the_rate(self, loops):
        seen = loops["epochs_with_evaluation"]
        assert seen.timing.steps_per_second == approx(50)
        assert seen.timing.loader_wait_seconds == approx(0.004)
        assert seen.timing.pause_seconds == approx(2 * 3)  # the third evaluation follows the last step
        assert seen.timing.setup_seconds == approx(seen.first_step_at - 0.02 + 100)
        assert (seen.optimizer_steps, seen.loader_workers, seen.device, seen.on_gpu) == (60, 0, "cpu", False)

    def test_what_a_loop_lacks_is_unknown(self, loops):
        seen = loops["no_optimizer_or_loader"]
        assert seen.steps_per_second == approx(1000)
        assert (seen.optimizer_steps, seen.loader_workers, seen.peak_gpu_bytes) == (None, None, None)
        assert loops["saves_its_model"].timing is None

    def test_accumulation_has_fewer_optimiser_steps(self, loops):
        assert loops["accumulation"].optimizer_steps == 3

    def test_the_loaders_workers_are_known(self, loops):
        assert loops["loader_workers"].loader_workers == 2

    def test_a_long_loss_curve_is_thinned_evenly(self, loops):
        assert loops["no_optimizer_or_loader"].losses == tuple((step, step) for step in range(1, 2001, 32))

    def test_the_losses_of_two_networks_are_not_mixed(self, loops):
        assert [loss for _, loss in loops["two_networks"].losses] == [2] * 10

    def test_a_loss_is_read_before_it_is_scaled(self, loops):
        assert loops["scaled_loss"].losses == ((1, 5), (2, 5), (3, 5))

    def test_a_loss_that_is_not_finite_is_none(self, loops):
        assert loops["diverges"].losses == ((1, 1), (2, None), (3, None))

    def test_a_killed_process_leaves_an_incomplete_observation(self, loops):
        seen = loops["is_killed"]
        assert not seen.complete
        assert 15 <= seen.steps <= 30
        assert seen.steps_per_second == approx(4)


@pytest.mark.slow
def test_a_probe_observes_each_rank_under_a_shell_and_torchrun_and_ends_them_all(tmp_path):
    write(tmp_path, train=ENDLESS_DDP)
    torchrun = "python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m train"
    wrapper = f"{torchrun} && python -c 'print(\"the script went on\")'"
    run = observe(tmp_path, "sh", "-c", wrapper, stop_after_steps=20, variables={"GLOO_SOCKET_IFNAME": "lo"})
    assert [(one.rank, one.stopped, one.complete) for one in run.observations] == [(0, True, True), (1, True, True)]
    assert all(one.steps in (19, 20) and one.loader_workers == 1 for one in run.observations)
    assert "went on" not in run.output
    assert "Traceback" not in run.output
    assert probe_has_ended(run.folder)


@pytest.mark.slow
def test_a_probe_counts_only_steady_seconds_and_the_script_cannot_catch_its_end(tmp_path):
    script = """
        import itertools, time, torch

        now, weight = time.perf_counter(), torch.ones(1, requires_grad=True)
        time.perf_counter = lambda: now
        for step in itertools.count(1):
            now += 60 if step in (2, 15) else 0.125
            try:
                weight.sum().backward()
            except BaseException:
                print("caught")
    """
    write(tmp_path, train=script)
    run = observe(tmp_path, "python", "-m", "train", stop_after_seconds=4)
    (seen,) = run.observations
    assert (seen.stopped, run.output) == (True, "")
    assert seen.steps_per_second == approx(8)
    assert 32 <= seen.timing.steady_steps <= 34


class FakeGraph:
    """Stands in for torch.cuda.CUDAGraph, which can't be made without a GPU."""

    fails = False

    def capture_begin(self, pool=None):
        pass

    def capture_end(self):
        if self.fails:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        pass


@pytest.fixture
def observer(tmp_path, monkeypatch):
    """An observer of this process. Setting each function to itself makes `monkeypatch` take the hooks off again."""
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (FakeGraph,), {}))
    for owner, name in (
        (torch.autograd, "_engine_run_backward"),
        (torch.nn.Module, "train"),
        (torch.cuda, "reset_peak_memory_stats"),
        (torch.amp.GradScaler, "scale"),
        (os, "_exit"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(hooks, "_watch_optimizers", lambda observer: None)
    monkeypatch.setattr(hooks, "_watch_loaders", lambda observer: None)
    monkeypatch.setattr("multiprocessing.util.Finalize", lambda *args, **kwargs: None)
    observer = Observer(Instructions(), RunFolder(tmp_path), launched_at=0.0)
    hooks.install(observer)
    return observer


def backward():
    torch.ones(1, requires_grad=True).sum().backward()


def finished(observer, folder):
    observer.at_exit()
    (seen,) = read_observations(folder)
    return seen


def test_a_switchs_own_passes_are_no_steps(observer, tmp_path):
    backward()
    with uncounted():
        backward()
    backward()
    assert finished(observer, tmp_path).steps == 2


def test_steps_are_still_counted_after_a_capture_has_failed(observer, tmp_path):
    graph = torch.cuda.CUDAGraph()
    graph.fails = True
    graph.capture_begin(pool=None)
    backward()
    with pytest.raises(RuntimeError, match="during capture"):
        graph.capture_end()
    backward()
    backward()
    assert finished(observer, tmp_path).steps == 2


def test_a_script_that_runs_its_own_profiler_is_told_to_turn_it_off(observer, tmp_path, monkeypatch):
    monkeypatch.setattr(observer, "_instructions", Instructions(stop_after_steps=2, profile=True))
    monkeypatch.setattr(observer, "_is_probe", True)
    monkeypatch.setattr(probe, "end", lambda folder, write_observation: write_observation())
    with torch.profiler.profile():
        backward()
        backward()
    (seen,) = read_observations(tmp_path)
    assert (seen.stopped, seen.traced_steps) == (True, 0)
    assert "its own profiler" in seen.problems[0]


def test_an_error_in_the_observer_does_not_reach_the_script_and_leaves_no_rate(observer, tmp_path, monkeypatch):
    for _ in range(10):
        backward()
    monkeypatch.setattr(observer, "_mark", lambda now: 1 / 0)
    backward()
    seen = finished(observer, tmp_path)
    assert (seen.timing, seen.complete) == (None, False)
    assert seen.problems[0] == "Observing stopped early: ZeroDivisionError('division by zero')"
