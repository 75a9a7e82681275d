"""Neither a graph nor a trace is made of a user's code whose state could change unseen."""

import pytest
import torch
from harness import STATEFUL, TUNED

from windtunnel.speedups.errors import CannotUse

OPAQUE = STATEFUL.with_name("opaque_state_models.py")
KERNELS = {"train.fused_kernels": True, "train.channels_last": True, "train.batch_size": 4}
KERNELS["launch.device"] = "cuda" if torch.cuda.is_available() else "cpu"
GRAPH = pytest.param(TUNED | {"train.fused_kernels": False}, "train.cuda_graph", marks=pytest.mark.gpu, id="graph")
SWITCHES = [pytest.param(KERNELS, "train.fused_kernels", id="kernels"), GRAPH]
REASONS = {
    "c_function": "a compiled extension (markupsafe._speedups)",
    "c_library": "a compiled extension (a C library)",
    "operator_in_backward_pass": "a compiled extension (opaque_state)",
    "operator_in_evaluation": "a compiled extension (opaque_state)",
    "shared_value": "model.scale, which another process",
    "shared_array": "model.scales, which another process",
    "shared_tensor": "model.scale, which another process",
    "tensor_on_a_shared_array": "model.scale, which another process",
}


@pytest.mark.parametrize("name", REASONS)
@pytest.mark.parametrize(("changes", "key"), SWITCHES)
def test_the_switch_is_refused_with_the_cause(harness, changes, key, name):
    with pytest.raises(CannotUse) as refusal:
        harness.trainer(changes, f"{OPAQUE}:{name}").warm_up()
    assert refusal.value.key == key and REASONS[name] in refusal.value.reason


@pytest.mark.gpu
def test_an_extension_in_the_loss_is_refused_only_by_the_graph(harness):
    with pytest.raises(CannotUse, match="compiled extension") as refusal:
        harness.trainer(TUNED | KERNELS | {"optim.loss": f"{OPAQUE}:loss"}, "tiny").warm_up()
    assert refusal.value.key == "train.cuda_graph"


def test_the_kernels_allow_an_extension_in_the_loss_and_what_no_pass_uses(harness):
    trainer = harness.trainer(KERNELS | {"optim.loss": f"{OPAQUE}:loss"}, f"{OPAQUE}:harmless")
    trainer.warm_up()
    assert trainer.objective.fusion.state.ran


@pytest.mark.gpu
def test_a_graph_allows_what_no_pass_uses(harness):
    assert harness.train(TUNED, f"{OPAQUE}:harmless").observed.cuda_graph
