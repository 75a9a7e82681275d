"""torch.compile beside the fused kernels. Without a GPU it runs without Inductor, whose C++ takes too long to build."""

from functools import partial

import pytest
import torch
from harness import TUNED, assert_same_training
from torch import nn

from windtunnel.speedups import compiled_blocks
from windtunnel.speedups.compile import compilation_so_far
from windtunnel.speedups.compiled_blocks import CompiledBlocks


@pytest.mark.slow
def test_only_the_blocks_that_the_kernels_leave_slow_are_compiled_and_only_once(harness, device, monkeypatch):
    small = {"data.fraction": 0.012, "data.holdout": 0.006, "train.batch_size": 10, "train.epochs": 1}
    changes = small | {"train.channels_last": True, "train.amp": "fp32"}
    if device.type == "cuda":
        changes |= TUNED
    else:
        monkeypatch.setattr(compiled_blocks, "compile_for_fixed_shapes", partial(torch.compile, backend="aot_eager"))
    chosen, choose = [], compiled_blocks._choose
    monkeypatch.setattr(compiled_blocks, "_choose", lambda *given: chosen.extend(choose(*given)) or chosen)
    before = compilation_so_far()
    both = harness.train(changes | {"train.fused_kernels": True, "train.compile": True}, "partly_covered")
    after = compilation_so_far()
    assert [type(block).__name__ for block in chosen] == ["_WaveBlock"] * 2
    assert (after.graphs - before.graphs, after.graph_breaks - before.graph_breaks) == (1, 0)
    assert (both.observed.compiled, both.observed.recompiles, both.observed.fused_layers >= 2) == (True, 0, True)
    assert not any("forward" in vars(part) for block in chosen for part in block.modules())
    assert_same_training(both, harness.train(changes, "partly_covered"), 1e-4)


def test_a_model_without_blocks_is_compiled_whole_or_not_at_all():
    images = torch.randn(2, 8, 4, 4)
    slow = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Mish(), nn.Conv2d(8, 8, 1), nn.Mish())
    fast = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Flatten(), nn.Linear(128, 4))
    assert [CompiledBlocks(model, partial(model, images)).blocks for model in (slow, fast)] == [[slow], []]
