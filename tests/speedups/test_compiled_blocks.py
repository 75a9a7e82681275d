"""torch.compile beside the fused kernels. Without a GPU it runs without Inductor, whose C++ takes too long to build."""

from functools import partial

import pytest
import torch
from harness import TUNED, assert_same_training
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import SwinTransformer
from users_models import partly_covered

from windtunnel.speedups import compiled_blocks
from windtunnel.speedups.compile import compilation_so_far
from windtunnel.speedups.compiled_blocks import CompiledBlocks
from windtunnel.speedups.fused_kernels.switch import Fusion


@pytest.mark.slow
def test_only_the_blocks_that_the_kernels_leave_slow_are_compiled_and_only_once(harness, device, monkeypatch):
    small = {"data.fraction": 0.012, "data.holdout": 0.006, "train.batch_size": 10, "train.epochs": 1}
    changes = small | {"train.channels_last": True, "train.amp": "fp32"}
    if device.type == "cuda":
        changes |= TUNED
    else:
        monkeypatch.setattr(compiled_blocks, "compile_for_fixed_shapes", partial(torch.compile, backend="aot_eager"))
    chosen, choose = [], CompiledBlocks.choose
    monkeypatch.setattr(CompiledBlocks, "choose", lambda self, run: (choose(self, run), chosen.extend(self.blocks)))
    before = compilation_so_far()
    both = harness.train(changes | {"train.fused_kernels": True, "train.compile": True}, "partly_covered")
    after = compilation_so_far()
    assert [type(block).__name__ for block in chosen] == ["_WaveBlock"] * 2
    assert (after.graphs - before.graphs, after.graph_breaks - before.graph_breaks) == (1, 0)
    assert (both.observed.compiled, both.observed.recompiles, both.observed.fused_layers >= 2) == (True, 0, True)
    assert not any("forward" in vars(part) for block in chosen for part in block.modules())
    assert_same_training(both, harness.train(changes, "partly_covered"), 1e-4)


def blocks_of(model, images):
    """With the traced model's PyTorch layers in place of the kernels, so that all of its work is left."""
    fusion, compiled = Fusion(model, None), CompiledBlocks(model)

    def forward():
        with fusion.running("references"), fusion.applied(), compiled.applied():
            model(images)

    forward()
    compiled.choose(forward)
    return compiled.blocks


def test_a_model_without_blocks_is_compiled_whole_or_not_at_all():
    images = torch.randn(2, 8, 4, 4)
    slow = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Mish(), nn.Conv2d(8, 8, 1), nn.Mish())
    fast = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Flatten(), nn.Linear(128, 4))
    assert [blocks_of(model, images) for model in (slow, fast)] == [[slow], []]


def test_blocks_that_the_kernels_graph_spans_are_still_compiled_one_by_one():
    model = SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4], num_classes=4)
    kinds = [type(block).__name__ for block in blocks_of(model, torch.randn(2, 3, 32, 32))]
    assert kinds == ["SwinTransformerBlock"] * 4


@pytest.mark.parametrize("reentrant", [True, False])
def test_blocks_that_the_backward_pass_runs_again_are_compiled_only_with_their_model(reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = partly_covered(4)[3:5]

        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    model, images = Checkpointed(), torch.randn(2, 8, 4, 4, requires_grad=True)
    assert blocks_of(model.blocks, images) == list(model.blocks)
    assert blocks_of(model, images) == [model]
