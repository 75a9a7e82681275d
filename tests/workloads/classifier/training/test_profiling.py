import gzip
import math

import pytest
import torch
from builders import make_config

from windtunnel.workloads.classifier.training import profiling, step_timing


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(profiling, "MOST_TIMED_STEPS", 3)


def profiled(harness, folder, changes):
    trainer = harness.trainer(changes, "tiny")
    trainer.warm_up()
    return profiling.profile_steps(trainer, folder / "trace.json.gz"), trainer


@pytest.mark.slow
def test_the_top_operators_memory_grows_with_the_batch_and_stays_out_of_the_timed_trace(harness, tmp_path):
    (small, _), (large, trainer) = (profiled(harness, tmp_path, {"train.batch_size": size}) for size in (128, 512))
    first = next(layer for layer in trainer.model.modules() if isinstance(layer, torch.nn.Conv2d))
    assert large.operator_cpu_bytes >= 512 * first.out_channels * 8 * 8 * 4
    assert 2 < large.operator_cpu_bytes / small.operator_cpu_bytes < 4.1
    assert large.operator_gpu_bytes is None
    assert b"[memory]" not in gzip.decompress((tmp_path / "trace.json.gz").read_bytes())


@pytest.mark.slow
def test_the_wait_for_workers_that_deliver_all_at_once_is_timed(harness, tmp_path, monkeypatch):
    done = 0

    def seconds_per_step(trainer, steps, count):
        """Eight workers each take a second for a batch, and a step takes no time."""
        nonlocal done
        before, done = done, done + count
        return (math.ceil(done / 8) - math.ceil(before / 8)) / count or 1e-6

    trainer = harness.trainer({}, "tiny")
    trainer.warm_up()
    trainer.config = make_config({"train.num_workers": 8})
    monkeypatch.setattr(profiling, "seconds_per_step", seconds_per_step)
    monkeypatch.setattr(step_timing, "seconds_per_step", seconds_per_step)
    assert profiling.profile_steps(trainer, tmp_path / "trace.json.gz").step_seconds == 1 / 8
    done = 0
    assert step_timing.time_steps(trainer, 1.0, 1.0, tmp_path / "trace.json.gz").step_seconds == 1 / 8


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [False, True])
def test_a_gpus_operators_allocate_unless_a_graph_is_replayed(harness, tmp_path, graph):
    changes = {"launch.device": "cuda", "train.fused_optimizer": True, "train.cuda_graph": graph}
    step, _ = profiled(harness, tmp_path, changes)
    assert step.operator_gpu_bytes is None if graph else step.operator_gpu_bytes > 128 * 8 * 8 * 4
