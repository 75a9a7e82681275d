"""A rank ignores the errors of its preloading threads, so only these tests would notice one."""

import subprocess
import sys
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from harness import TUNED, assert_same_training

from windtunnel.workloads.classifier.models import build
from windtunnel.workloads.classifier.training import preloading

ON_GPU = {"launch.device": "cuda", "train.channels_last": True, "train.fused_kernels": True}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_first_operators_run_and_draw_no_random_number(dtype):
    before, cpu = torch.get_rng_state(), torch.device("cpu")
    preloading._convolve(cpu, dtype)
    preloading._train_a_head(cpu, dtype)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def job(harness, monkeypatch):
    """A job for a GPU, with all that would use one left out."""
    for name in ("_start_cuda", "_plan_convolutions", "_load_kernels", "_free_memory"):
        monkeypatch.setattr(preloading, name, lambda *_: None)
    return harness.job(ON_GPU, "tiny")


def preloaded(job):
    with preloading.preloading(job) as found:
        return found


def test_cudnn_chooses_before_other_kernels_are_loaded_and_that_counts_as_warm_up(job, monkeypatch):
    done = []
    monkeypatch.setattr(preloading, "_plan_convolutions", lambda _: (time.sleep(0.05), done.append("choosing")))
    monkeypatch.setattr(preloading, "_load_kernels", lambda *_: done.append("loading"))
    assert preloaded(job).choosing_seconds >= 0.05
    assert done == ["choosing", "loading"]


@pytest.mark.parametrize(("model", "backend"), [("plain", None), ("tiny", "nccl")])
def test_a_users_code_and_collectives_wait_for_the_kernels_to_be_loaded(harness, job, monkeypatch, model, backend):
    done = []
    monkeypatch.setattr(preloading, "_load_kernels", lambda *_: (time.sleep(0.3), done.append("loading")))
    with preloading.preloading(harness.job(ON_GPU, model, backend)):
        assert done


def test_kernels_that_cannot_be_imported_are_left_for_the_trainer_to_fall_back_from(job, monkeypatch):
    imported = []

    def import_module(name):
        imported.append(name)
        if name.endswith("fusion_warm_up"):
            raise AttributeError("module 'triton.language' has no attribute 'gone'")

    monkeypatch.setattr(preloading, "importlib", SimpleNamespace(import_module=import_module))
    monkeypatch.setitem(sys.modules, "windtunnel.speedups.kernels.compilation", SimpleNamespace(FIRST_USE=()))
    assert preloaded(job).model is not None
    assert [name.rpartition(".")[2] for name in imported] == ["_dynamo", "fusion_warm_up", "gluon"]


@pytest.mark.parametrize("model", ["tiny", "resnet18"])
def test_a_model_that_is_built_early_has_its_seeds_weights(harness, model):
    early = preloaded(harness.job({}, model, seed=3)).model
    torch.testing.assert_close(
        early.state_dict(), harness.trainer({}, model, seed=3).model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("layout", ["plain", "prefixed", "beside another model"])
def test_a_checkpoint_is_freed_although_the_garbage_collector_never_sees_it(harness, tmp_path, monkeypatch, layout):
    own, tensors, read = harness.trainer({}, "tiny").model.state_dict(), [], build.read_state_dicts
    saved = {
        "plain": own,
        "prefixed": {"state_dict": {f"model.{name}": tensor for name, tensor in own.items()}},
        "beside another model": {"model": own, "critic": {"weight": torch.ones(3, 3)}},
    }
    torch.save(saved[layout], file := tmp_path / "weights.pt")

    def read_and_watch(path):
        found = read(path)
        tensors.extend(weakref.ref(tensor) for weights in found.values() for tensor in weights.values())
        return found

    monkeypatch.setattr(build, "read_state_dicts", read_and_watch)
    job = harness.job({}, "tiny")
    model = preloaded(job.model_copy(update={"model": job.model.model_copy(update={"weights": str(file)})})).model
    torch.testing.assert_close(model.state_dict(), own)
    assert tensors and all(tensor() is None for tensor in tensors)


def test_a_users_model_and_one_that_fails_are_left_to_the_trainer(harness):
    assert preloaded(harness.job({}, "plain")).model is None
    job = harness.job({}, "tiny")
    assert preloaded(job.model_copy(update={"model": job.model.model_copy(update={"args": {"no": 1}})})).model is None


@pytest.mark.slow
def test_the_imports_that_run_beside_the_building_draw_no_random_number():
    program = f"""
import importlib, pickle, random, numpy, torch._dynamo
state = lambda: pickle.dumps([random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()])
before = state()
for name in {preloading._KERNELS_MODULES}:
    importlib.import_module(name)
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.gpu
def test_a_launch_trains_as_a_trainer_without_preloading_does(harness, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    changes = TUNED | {"train.deterministic": True}
    assert_same_training(harness.torchrun(changes, "resnet18", seed=3), harness.train(changes, "resnet18", seed=3))
