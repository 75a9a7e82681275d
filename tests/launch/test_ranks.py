"""Real torchrun and gloo."""

import gzip
import json

import pytest
from harness import assert_same_training

from windtunnel.config.outcome import StepProfile
from windtunnel.launch import monitor
from windtunnel.measure.trace import since_steps_began

pytestmark = pytest.mark.slow

TWO = {"launch.processes": 2}


@pytest.mark.preloaded
def test_two_accumulating_ranks_train_as_one_does(harness):
    run = harness.torchrun(TWO | {"train.batch_size": 16, "train.accumulation": 2}, "partly_used", "gloo")
    assert_same_training(run, harness.train({"train.batch_size": 64}, "partly_used"))
    assert (run.observed.backend, run.observed.processes, run.observed.effective_batch) == ("gloo", 2, 64)


@pytest.mark.preloaded
def test_three_ranks_with_empty_shards(harness):
    """The last step has one image, and so has the evaluation."""
    data = {"data.holdout": 1 / 1437, "data.fraction": 97 / 1436}
    run = harness.torchrun(
        data | {"launch.processes": 3, "train.batch_size": 48, "train.batch_scope": "total"}, backend="gloo"
    )
    assert_same_training(run, harness.train(data | {"train.batch_size": 48}))
    assert (run.outcome.eval_samples, run.epochs[-1].samples_seen, run.outcome.optimizer_steps) == (1, 194, 6)


@pytest.mark.preloaded
def test_accumulation_communicates_once_a_step(harness):
    run, folder = harness.launch(
        TWO | {"train.accumulation": 4, "train.batch_size": 16}, backend="gloo", task="profile"
    )
    profile = StepProfile.model_validate_json(run.outcome)
    events = json.loads(gzip.decompress((folder / "trace.json.gz").read_bytes()))["traceEvents"]
    names = [event["name"] for event in since_steps_began(events)]
    assert names.count("gloo:all_reduce") == profile.steps
    assert names.count("aten::tanh") == 4 * profile.steps
    assert profile.split.communication > 0
    assert (profile.cuda_seconds, profile.kernel_calls, profile.peak_gpu_bytes) == (None, None, None)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("raising_on_second_rank", "Rank 1: ValueError: invalid literal"),
        ("killed_on_second_rank", "Rank 1 was killed by SIGKILL"),
        ("killed_while_torchrun_is_paused", "Rank 1 was killed by SIGKILL"),
        ("exiting_while_torchrun_is_paused", "Rank 1 exited with status 3"),
    ],
)
@pytest.mark.preloaded
def test_one_ranks_fault_ends_all_and_is_the_cause_shown(harness, model, cause):
    run, _ = harness.launch(TWO | {"train.batch_size": 32}, model, "gloo")
    assert run.failure.status == "failed"
    assert run.failure.error.startswith(cause)


def test_a_hung_rank_is_ended_and_the_log_shows_where(harness, monkeypatch):
    watch = monitor._Monitor.until_it_ends

    def patient_until_training(self, patience):
        """Start-up takes as long as the machine likes, so the short limit counts from the first step."""
        while not self._is_training and not self._ended.wait(0.1):
            self._poll()
        return watch(self, patience)

    monkeypatch.setattr(monitor._Monitor, "until_it_ends", patient_until_training)
    run, _ = harness.launch(TWO | {"train.batch_size": 32}, "hanging_on_second_rank", "gloo", hang_seconds=3)
    assert run.failure.status == "failed"
    assert "no progress for 3 s" in run.failure.error
    assert "users_models.py" in run.log
