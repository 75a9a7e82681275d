"""train.fused_kernels in a whole trial. test_gpu.py has it with graphs."""

import pytest
from harness import assert_same_training

from windtunnel.launch.ranks import Ranks
from windtunnel.workloads.classifier.training.fusion_warm_up import warm_up_fusion


@pytest.mark.slow
def test_a_trial_with_the_kernels_is_the_plain_one(harness, device):
    small = {"data.fraction": 0.02, "data.holdout": 0.01, "train.batch_size": 10, "train.epochs": 1, "data.cutout": 2}
    changes = small | {"launch.device": device.type, "train.channels_last": True, "train.amp": "fp32"}
    model = "tiny" if device.type == "cuda" else "narrow"
    fused, plain = (harness.train(changes | {"train.fused_kernels": on}, model) for on in (True, False))
    assert (fused.observed.fused_layers, plain.observed.fused_layers) == (3, 0)
    assert_same_training(fused, plain, 1e-4)


def test_evaluation_runs_through_the_same_kernels_as_training(harness, device):
    changes = {"launch.device": device.type, "train.channels_last": True, "train.amp": "fp16", "train.batch_size": 4}
    trainer = harness.trainer(changes | {"train.fused_kernels": True, "data.holdout": 0.003}, "tiny")
    trainer.evaluate.warm_up()
    (ran := trainer.objective.fusion.state.ran).clear()
    trainer.evaluate(mixed=True)
    assert sorted(type(layer).__name__ for layer in ran) == ["BatchNorm2d"] * 3 + ["Conv2d"]


CACHING_MODEL = """
from functools import cache
import torch

@cache
def nines(count):
    return torch.conv2d(torch.ones(count, 1, 3, 3), torch.ones(1, 1, 3, 3)).flatten(1)

class Net(torch.nn.Linear):
    constant = staticmethod(nines)

    def forward(self, images):
        return super().forward(images.mean((2, 3))) / nines(len(images))

def build(classes):
    return Net(3, classes)
"""


def test_the_dry_run_leaves_no_made_up_value_in_a_cache_that_the_model_hides(harness, tmp_path, monkeypatch):
    (tmp_path / "caching.py").write_text(CACHING_MODEL)
    changes = {"train.fused_kernels": True, "train.amp": "fp32", "train.batch_size": 100}
    trainer = harness.trainer(changes, f"{tmp_path}/caching.py:build")
    monkeypatch.setattr(Ranks, "on_gpu", True)  # only a GPU has a dry run
    warm_up_fusion(trainer, trainer.shapes)
    sizes = {size for shape in trainer.shapes for size in shape.sizes}
    assert len(sizes) == 2
    assert all(trainer.model.constant(size).eq(9).all() for size in sizes)


WITHOUT_LINEAR = """
from torch import nn

def build(classes):
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, classes, 6), nn.ReLU(), nn.Flatten())
"""


@pytest.mark.slow
def test_the_precision_is_seen_in_a_model_whose_every_layer_has_a_kernel(harness, device, tmp_path):
    (file := tmp_path / "model.py").write_text(WITHOUT_LINEAR)
    small = {"data.fraction": 0.008, "data.holdout": 0.003, "train.batch_size": 6, "launch.device": device.type}
    changes = small | {"train.channels_last": True, "train.amp": "fp16", "train.fused_kernels": True}
    trainer = harness.trainer(changes, f"{file}:build")
    trainer.warm_up()
    assert (len(trainer.objective.fusion.state.ran), trainer.dtypes) == (2, ("float16",))
