"""What later launches take from the record of a variant's first warm-up, and when they may not."""

import pytest
import torch
from builders import make_config, make_machine
from harness import assert_same_training

from windtunnel.config.load import load_params
from windtunnel.measure.probe import probe
from windtunnel.pipeline import stages
from windtunnel.pipeline.workloads import make_plan
from windtunnel.speedups.cudnn_plans import BACKWARD, FORWARD, ConvolutionCall
from windtunnel.speedups.fused_kernels.checks import FusionCheck
from windtunnel.workloads.classifier import kernel_cache
from windtunnel.workloads.classifier.training import fusion_warm_up
from windtunnel.workloads.classifier.training.warm_up_record import WarmUpRecord

SMALL = {"data.fraction": 0.008, "data.holdout": 0.003, "train.batch_size": 6, "train.epochs": 1}
FUSED = SMALL | {"train.channels_last": True, "train.amp": "fp32", "train.fused_kernels": True}


@pytest.fixture
def checks(monkeypatch):
    """Stands in for the slow comparison of the kernels, and lists its calls."""
    calls = []
    monkeypatch.setattr(FusionCheck, "check_kernels", lambda *_, **__: calls.append("kernels"))
    return calls


def record_of(trainer, earlier=None):
    return fusion_warm_up.warm_up_fusion(trainer, list(dict.fromkeys(trainer.shapes)), earlier)


def test_a_convolution_is_the_same_after_it_was_stored(device):
    features = torch.ones(2, 4, 5, 5, device=device, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    weight, geometry = features.new_ones(4, 2, 3, 3), ([1, 1], [1, 1], [1, 1], False, [0, 0], 2)
    calls = [
        ConvolutionCall.of(FORWARD, [features, weight, None, *geometry]),
        ConvolutionCall.of(BACKWARD, [features, features, weight, [4], *geometry, [True, False, True]]),
    ]
    text = WarmUpRecord(tuned=[call.plain() for call in calls], untuned=(), checked=()).model_dump_json()
    assert [ConvolutionCall.from_plain(call) for call in WarmUpRecord.model_validate_json(text).tuned] == calls


@pytest.mark.slow
def test_a_launch_with_the_record_trains_the_same_without_the_checks(harness, device, tmp_path, monkeypatch):
    changes = FUSED | {"launch.device": device.type, "train.cuda_graph": device.type == "cuda"}
    first = harness.trainer(changes, "tiny")
    first.warm_up()
    assert len(first.warm_up_record.checked) == 2
    assert bool(first.warm_up_record.untuned) == (device.type == "cuda")
    (path := tmp_path / "record.json").write_text(first.warm_up_record.model_dump_json())
    checked = harness.train(changes, "tiny", seed=1)
    monkeypatch.delattr(fusion_warm_up, "FusionCheck")
    assert_same_training(harness.train(changes, "tiny", seed=1, warm_up_record=path), checked, 1e-5)


@pytest.mark.parametrize(
    ("checked", "expected"),
    [({(6, None)}, [("planned", True, False), ("pass", False, False)]), ((), [("pass", False, True)])],
)
def test_the_first_pass_never_fixes_an_untuned_pick_for_training(harness, monkeypatch, checked, expected):
    """PyTorch keeps deterministic picks apart, so a pass must either make those or come after the search."""
    trainer, cudnn, seen = harness.trainer(FUSED | {"train.cudnn_benchmark": True}, "tiny"), torch.backends.cudnn, []

    def noting(name):
        return lambda *_: seen.append((name, cudnn.benchmark, cudnn.deterministic))

    monkeypatch.setattr(WarmUpRecord, "plan_convolutions", noting("planned"))
    trainer.model.register_forward_pre_hook(noting("pass"))
    trainer._examine_model(True, WarmUpRecord(tuned=(), untuned=(), checked=checked))
    assert list(dict.fromkeys(seen)) == expected


def test_a_batch_size_that_the_record_lacks_is_checked(harness, checks):
    record = WarmUpRecord(tuned=(), untuned=(), checked={(6, None)})
    assert len(record_of(harness.trainer(FUSED, "tiny"), record).checked) == 2
    assert checks


@pytest.mark.parametrize(("changes", "model"), [({}, "narrow"), ({"train.compile": True}, "tiny")])
def test_a_users_model_and_a_compiled_one_are_checked_in_every_launch(harness, checks, changes, model):
    assert not record_of(harness.trainer(FUSED | changes, model)).checked


def test_a_library_model_that_caches_in_its_first_pass_is_checked_in_every_launch(harness, checks):
    trainer = harness.trainer(FUSED, "tiny")
    trainer.model.register_forward_pre_hook(lambda model, _: vars(model).setdefault("cached", None))
    trainer.initial_state = type(trainer.initial_state)(trainer.model, copy_tensors=True)
    assert not record_of(trainer).checked


@pytest.mark.parametrize("content", [b"", b'{"tuned": 1}', b"\xff"])
def test_a_damaged_record_is_no_record(tmp_path, content):
    (tmp_path / "record.json").write_bytes(content)
    assert WarmUpRecord.read(tmp_path / "record.json") is None


def test_only_launches_that_share_a_warm_up_share_its_record(project):
    def path(changes=None, code="a", data="a", capability=(9, 0)):
        return kernel_cache.warm_up_record(project, make_config(changes or {}), code, data, make_machine(capability))

    assert path({"train.epochs": 7, "optim.lr": 0.3}) == path()
    others = [path({"train.amp": "fp16"}), path(code="b"), path(data="b"), path(capability=(8, 0))]
    assert len({path(), *others}) == 5


@pytest.mark.gpu
def test_the_trials_of_a_study_find_the_record_of_its_first_launch(project):
    settings = ["study=single", "repeats=2", "data.name=digits", "model.name=resnet18", "measure.profile=false"]
    settings.append("optim.lr=0.01")  # at the default of 0.1, this model's loss spikes on digits and may not recover
    trials = stages.train(make_plan(load_params(project, settings), probe(), project), project)
    assert [(trial.status, trial.accuracy > 0.9) for trial in trials] == [("ok", True)] * 2
    records = [WarmUpRecord.read(path) for path in kernel_cache.own_files(project) if path.suffix == ".json"]
    assert any(record.tuned and record.checked for record in records)
