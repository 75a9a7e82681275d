import gzip

import pytest
import torch

from windtunnel.workloads.classifier.training import profiling, steady_step_time, step_timing


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(steady_step_time, "MOST_TIMED_STEPS", 3)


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
@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_profile_and_autos_timing_read_a_real_loader_past_its_epochs_end(harness, tmp_path, accumulation):
    changes = {"train.data_on_device": False, "train.num_workers": 2, "train.accumulation": accumulation}
    step, trainer = profiled(harness, tmp_path, changes)
    assert trainer.feed.most_ahead == 4
    assert 0 < step.split.data_wait < step.step_seconds
    assert step_timing.time_steps(trainer, 1.0, 1.0, tmp_path / "trace.json.gz").step_seconds > 0


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [False, True])
def test_a_gpus_operators_allocate_unless_a_graph_is_replayed(harness, tmp_path, graph):
    changes = {"launch.device": "cuda", "train.fused_optimizer": True, "train.cuda_graph": graph}
    step, _ = profiled(harness, tmp_path, changes)
    assert step.operator_gpu_bytes is None if graph else step.operator_gpu_bytes > 128 * 8 * 8 * 4
