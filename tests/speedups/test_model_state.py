"""State that a model keeps in Python: it is noticed, undone after the warm-up, and kept in checkpoints."""

import io

import pytest
import timm
import torch
import torchvision
from harness import STATEFUL, TUNED, assert_same_training
from stateful_models import CHANGING, SHARED, UNREADABLE

from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.model_state.saving import CannotSave, load_changes, save_changes, save_outside_state_dict
from windtunnel.speedups.model_state.state import ModelState
from windtunnel.workloads.classifier.training.evaluation import evaluating

IMAGES = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
KERNELS = {"train.fused_kernels": True, "train.channels_last": True}


def build(name):
    """With globals of its own, as in a new process."""
    variables = {"__name__": __name__, "__file__": str(STATEFUL)}
    exec(compile(STATEFUL.read_text(), STATEFUL, "exec"), variables)
    torch.manual_seed(0)
    return variables[name](10)


def passes(model, count=3):
    return torch.stack([model(IMAGES).detach() for _ in range(count)])


@pytest.mark.parametrize("name", [*CHANGING[:-1], *SHARED, *UNREADABLE, "making_objects"])
def test_each_pass_is_seen_to_change_the_state(name):
    model = build(name)
    passes(model)
    state = ModelState(model)
    model(IMAGES)
    assert state.first_change() is not None


def test_the_change_is_named():
    model = build("in_dict")
    state = ModelState(model)
    model(IMAGES)
    assert state.first_change() == "model.state.inner.steps"


def test_a_tensor_on_another_device_than_the_model_counts_by_its_values():
    model = build("in_cpu_tensor").to("meta")
    state = ModelState(model)
    assert state.first_change() is None
    model.steps += 1
    assert state.first_change() == "model.steps"


@pytest.mark.gpu
def test_pinned_memory_is_not_taken_for_shared_memory():
    model = build("in_cpu_tensor")
    model.pinned, model.shared = torch.zeros(3).pin_memory(), torch.zeros(3).share_memory_()
    assert ModelState(model).shared_tensors == {("model", "shared")}


def test_a_global_of_another_file_is_found(tmp_path, monkeypatch):
    (tmp_path / "step_counter.py").write_text("steps = 0\n")
    monkeypatch.syspath_prepend(tmp_path)

    def factor(*_):
        import step_counter

        step_counter.steps += 1
        return 1

    model = build("in_attribute")
    model.factor = factor
    model(IMAGES)
    state = ModelState(model)
    model(IMAGES)
    assert state.first_change() == "step_counter.steps"


@pytest.mark.parametrize(
    "name",
    ["caching_a_constant", "counting_on_the_device", "resnet18", "efficientnet_b0", "timm/levit_128s", "timm/test_vit"],
)
def test_a_model_whose_python_state_settles_is_not_suspected(name):
    if name.startswith("timm/"):
        model = timm.create_model(name.removeprefix("timm/"), img_size=32)
    else:
        model = torchvision.models.get_model(name) if name in torchvision.models.list_models() else build(name)
    images = IMAGES if hasattr(model, "factor") else torch.randn(2, 3, 32, 32)
    model(images)
    state = ModelState(model)
    model(images).sum().backward()
    with evaluating(model):
        model(images)
    assert state.first_change() is None


@pytest.mark.parametrize("name", [*CHANGING, "initialised_by_first_batch", "counting_on_the_device"])
def test_restoring_undoes_passes(name):
    model = build(name)
    state = ModelState(model, copy_tensors=True)
    passes(model, 5)
    state.restore()
    assert torch.equal(passes(model), passes(build(name)))


@pytest.mark.parametrize("name", [name for name in CHANGING + SHARED if name != "rebound_buffer"])
def test_saved_changes_carry_a_new_model_on(name):
    model, resumed, file = build(name), build(name), io.BytesIO()
    start = ModelState(model)
    passes(model, 5)
    torch.save(save_changes(start), file)
    load_changes(ModelState(resumed), torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(passes(resumed), passes(model))


def test_what_did_not_change_is_not_saved():
    model, file = build("in_dict"), io.BytesIO()
    model.token = "hf_secret"
    start = ModelState(model)
    model.steps = 1
    torch.save(save_changes(start), file)
    assert b"steps" in file.getvalue()
    assert b"hf_secret" not in file.getvalue()


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("in_iterator", "model.steps is an iterator"),
        ("in_queue", "model.steps is an object of type Queue"),
        ("making_objects", "Counter"),
        ("in_c_string", "model.steps is an object of type c_char_p"),
    ],
)
@pytest.mark.parametrize("save", [save_changes, save_outside_state_dict], ids=["checkpoint", "logged model"])
def test_state_that_cannot_be_saved_is_refused(name, why, save):
    model = build(name)
    start = ModelState(model)
    model(IMAGES)
    with pytest.raises(CannotSave, match=why):
        save(start)


def test_a_shared_value_that_no_pass_changes_is_no_obstacle():
    model = build("in_shared_value")
    model.factor = lambda *_: 1
    start = ModelState(model)
    passes(model)
    assert start.first_change() is None
    assert save_changes(start)["parts"] == {}


@pytest.mark.parametrize(
    "name", ["in_dict", "in_global", "numpy_generator", "initialised_by_first_batch", *SHARED[:2], *UNREADABLE]
)
def test_the_warm_up_leaves_no_trace(harness, name):
    cold, warm = (harness.trainer(model=f"{STATEFUL}:{name}") for _ in range(2))
    warm.warm_up()
    assert torch.equal(passes(warm.model), passes(cold.model))


@pytest.mark.parametrize(
    "name", ["in_dict", "in_global", "in_closure", "counting_epochs", "initialised_by_first_batch"]
)
def test_the_fused_kernels_refuse_what_tracing_would_freeze(harness, name):
    changes = KERNELS | {"launch.device": "cuda" if torch.cuda.is_available() else "cpu", "train.batch_size": 4}
    with pytest.raises(CannotUse, match=r"torch\.fx"):
        harness.trainer(changes, f"{STATEFUL}:{name}").warm_up()


def test_the_fused_kernels_refuse_a_pass_that_reads_the_clock(harness):
    changes = KERNELS | {"launch.device": "cuda" if torch.cuda.is_available() else "cpu", "train.batch_size": 4}
    with pytest.raises(CannotUse, match="each pass reads the clock"):
        harness.trainer(changes, f"{STATEFUL}:reading_the_clock").warm_up()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "why"),
    [
        *((name, "each pass changes") for name in (*CHANGING, "in_iterator", "making_objects")),
        *((name, "another process or thread") for name in SHARED),
        ("counting_epochs", "evaluation or another batch size changes model.epochs"),
        ("initialised_by_first_batch", "a replay does not give"),
        ("outside_python", "a replay does not give"),
        ("reading_the_clock", "each pass reads the clock"),
    ],
)
def test_a_graph_refuses_state_that_it_would_freeze(harness, name, why):
    with pytest.raises(CannotUse, match=why):
        harness.trainer(TUNED, f"{STATEFUL}:{name}").warm_up()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["caching_a_constant", "counting_on_the_device"])
@pytest.mark.parametrize("changes", [{}, KERNELS | {"train.amp": "bf16"}], ids=str)
def test_a_graph_trains_as_eager_steps_do_where_the_state_settles(harness, monkeypatch, name, changes):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    changes = TUNED | changes | {"train.deterministic": True}
    graph, eager = (harness.train(changes | {"train.cuda_graph": on}, f"{STATEFUL}:{name}") for on in (True, False))
    assert graph.observed.cuda_graph
    assert_same_training(graph, eager, 1e-5)
