import gc
import itertools
from pathlib import Path

import pytest
import torch
from builders import make_config
from torch import nn
from torch.utils.data import TensorDataset

from windtunnel.workloads.classifier.plain_code import plain_code_for
from windtunnel.workloads.plain_code import Recipe, plain_code
from windtunnel.workloads.script.switch_table import SCRIPT_SWITCHES

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker|fork)")
EAGER = {"channels_last": True, "cudnn_benchmark": True, "fused_optimizer": True, "pin_memory": True}


@pytest.fixture(autouse=True)
def own_average_pool(monkeypatch):
    """The code for channels_last on a GPU replaces this function."""
    monkeypatch.setattr(nn.functional, "avg_pool2d", nn.functional.avg_pool2d)


def run(code, epochs=15):
    """Return the trained model, the losses and the dtypes that its layers gave."""
    torch.manual_seed(0)
    targets = torch.arange(68) % 2
    dataset = TensorDataset(torch.randn(68, 3, 4, 4) + 2 * targets.view(-1, 1, 1, 1) - 1, targets)
    losses, dtypes = [], set()

    class Net(nn.Sequential):
        def forward(self, images):
            logits = super().forward(images)
            dtypes.add(logits.dtype)
            return logits

    def loss_function(outputs, targets):
        loss = nn.functional.cross_entropy(outputs, targets)
        losses.append(loss.item())
        return loss

    model = Net(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    exec(code, namespace := {})
    gc.collect()  # a loader's worker would crash if it freed an earlier test's CUDA graph
    namespace["train"](model, dataset, loss_function, epochs)
    return model, losses, dtypes


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("amp", "dtype"), [("tf32", "float32"), ("bf16", "bfloat16"), ("fp16", "float16")])
def test_a_scripts_code_trains_with_its_switches(amp, dtype, on_gpu):
    switches = {**EAGER, "amp": amp, "num_workers": 1, "cuda_graph": True}
    model, losses, dtypes = run(plain_code(switches, on_gpu, Recipe("AdamW", {"lr": 0.01}, 32)))
    assert losses[-1] < 0.5 * losses[0]
    assert dtypes == {getattr(torch, dtype)}
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.backends.cuda.matmul.allow_tf32 == (amp == "tf32")


@pytest.mark.parametrize("on_device", [False, True])
def test_the_classifiers_code_trains_with_its_batch_and_optimiser(on_device):
    changes = {"train.batch_size": 16, "train.accumulation": 2, "train.amp": "fp16", "train.data_on_device": on_device}
    changes |= {"train.fused_optimizer": True, "train.num_workers": 0, "optim.lr": 0.03, "launch.device": "cpu"}
    code = plain_code_for(make_config(changes))
    _, losses, _ = run(code, epochs=6)
    assert len(losses) == 6 * 5
    assert losses[-1] < 0.5 * losses[0]
    assert "optim.SGD(" in code and "lr=0.03," in code


@pytest.mark.gpu
def test_a_graph_with_accumulation_gives_the_same_weights():
    recipe = Recipe("SGD", {"lr": 0.05}, batch_size=17, accumulation=2)
    eager, graphed = (
        run(plain_code({"data_on_device": True, **more}, True, recipe), 2)[0] for more in ({}, {"cuda_graph": True})
    )
    torch.testing.assert_close(graphed[0].weight, eager[0].weight, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_compiling_is_pasted_without_renaming_the_weights(monkeypatch):
    graphs, own = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda call: own(call, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    model, _, _ = run(plain_code({"compile": True}, False), epochs=1)
    assert graphs
    assert "0.weight" in model.state_dict()


def test_every_combination_is_python_that_names_exactly_its_switches():
    values = {row.name: row.values[-1] if row.values else 4 for row in SCRIPT_SWITCHES}
    for mask in itertools.product([False, True], repeat=len(values)):
        switches = dict(itertools.compress(values.items(), mask))
        code = plain_code(switches, on_gpu=True)
        compile(code, "pasted", "exec")
        assert {name for name in values if f"train.{name}" in code} == set(switches)


def test_the_manuals_example_is_current():
    manual = (Path(__file__).parents[2] / "docs" / "script-switches.md").read_text()
    assert plain_code({"amp": "bf16", "fused_optimizer": True, "num_workers": 8}, on_gpu=True) in manual


def test_the_code_for_channels_last_on_a_gpu_pools_in_the_contiguous_layout():
    images = torch.randn(2, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    pools = nn.AvgPool2d(3, 1, 1), lambda given: nn.functional.avg_pool2d(given, kernel_size=3, stride=1, padding=1)
    expected = pools[0](images)
    assert not expected.is_contiguous()
    run(plain_code({"channels_last": True}, on_gpu=True).replace('"cuda"', '"cpu"'), epochs=1)
    for pool in pools:
        assert pool(images).is_contiguous()
        torch.testing.assert_close(pool(images), expected)
