"""Each family in the real Trainer, on real images."""

import math
import re
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from conftest import missing
from safetensors.torch import load_file, save_file

from windtunnel.config.params import ModelParams
from windtunnel.config.resolved import Expectations, ModelConfig
from windtunnel.system.errors import WindtunnelError
from windtunnel.workloads.classifier.models.build import build_model
from windtunnel.workloads.classifier.models.resolve import expectations, resolve_model
from windtunnel.workloads.classifier.models.weights import fetch_weights

pytestmark = pytest.mark.preloaded

FEW, SLICE = (20, 10), (400, 200)
MANUAL = Path(__file__).parents[4] / "docs" / "models.md"
HUB_RESNET = "timm/resnet18.a1_in1k"
BRIEFLY = {"train.epochs": 1, "train.batch_size": 10, "optim.lr": 0.001, "train.fused_optimizer": True}
ADAM = {"optim.name": "adam", "optim.lr": 0.001, "train.batch_size": 50, "train.fused_optimizer": True}
heavy = pytest.mark.system  # larger members of a family that is there already


@pytest.mark.parametrize(
    ("name", "size", "more"),
    [
        ("resnet50", 8, {}),
        ("vgg11_bn", 32, {"dropout": 0.1, "args": {"init_weights": False}}),
        ("alexnet", 8, {}),
        ("squeezenet1_0", 16, {}),
        ("densenet121", 8, {}),
        ("efficientnet_b0", 16, {"dropout": 0.2}),
        ("googlenet", 8, {}),
        ("sprint", 16, {"args": {"widths": [16, 32, 32]}}),
        ("sprint_lean", 16, {"args": {"widths": [32, 32, 32], "residual": True}}),
        ("timm/vit_tiny_patch16_224", 32, {"args": {"depth": 2}}),
        *(
            pytest.param(name, size, {}, marks=heavy)
            for name, size in {"resnet152": 8, "vgg16_bn": 32, "vgg19": 32, "vgg19_bn": 32, "squeezenet1_1": 32}.items()
        ),
        pytest.param("vit_b_16", 32, {}, marks=heavy),
        pytest.param("inception_v3", 80, {}, marks=heavy),
    ],
)
def test_a_family_trains(train_on, request, name, size, more):
    if not request.node.get_closest_marker("system"):
        request.getfixturevalue("narrow_heads")
    run = train_on(FEW, BRIEFLY | {"train.channels_last": True}, size, name=name, **more)
    run.file.unlink()
    assert (run.outcome.status, run.outcome.optimizer_steps, run.outcome.eval_samples) == ("ok", 2, 10)
    assert math.isfinite(run.epochs[0].train_loss) and math.isfinite(run.epochs[0].eval_loss)
    assert all(count == 2 for key, count in run.weights.items() if key.endswith("num_batches_tracked"))


def test_the_manuals_lines_load_saved_weights_and_give_the_reported_scores(train_on, monkeypatch, tmp_path):
    run = train_on(FEW, BRIEFLY | {"optim.lr": 0.01}, name="resnet18", dropout=0.3)
    run.file.rename(tmp_path / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    images, labels = (torch.tensor(array) for array in run.dataset.split("test"))
    names = {"images": images.permute(0, 3, 1, 2)}
    exec(re.search(r"```python\n(import json.*?)```", MANUAL.read_text(), re.DOTALL)[1], names)
    assert (names["logits"].argmax(1) == labels).double().mean().item() == pytest.approx(run.outcome.accuracy)
    loss = torch.nn.functional.cross_entropy(names["logits"], labels).item()
    assert loss == pytest.approx(run.epochs[-1].eval_loss, rel=1e-4)


def test_a_trials_file_brings_its_stem_and_normalisation_and_freezing_keeps_its_body(train_on, project):
    first = train_on(FEW, BRIEFLY, 16, name="shufflenet_v2_x0_5")
    again = ModelParams(name="shufflenet_v2_x0_5", weights=str(first.file))
    info = first.dataset.info
    assert expectations(again, False, project) == Expectations(size=16, mean=info.mean, std=info.std)
    assert resolve_model(again, False, 224, project).stem == "small"
    second = train_on(FEW, BRIEFLY, 16, name=again.name, weights=again.weights, freeze=True)
    changed = {key for key in first.weights if not torch.equal(first.weights[key], second.weights[key])}
    assert changed == {"fc.weight", "fc.bias"}


@pytest.mark.hub
def test_fine_tuning_ends_well_above_training_from_scratch(train_on, project):
    try:
        fetch_weights(ModelConfig(name=HUB_RESNET, pretrained=True), project)
    except WindtunnelError:
        missing(f"{HUB_RESNET} from the Hugging Face hub")
    # These weights move slowly under a new head, so the head is trained first, which takes no backward pass.
    recipe = ADAM | {"optim.name": "adamw", "train.epochs": 1, "train.batch_size": 25, "train.channels_last": True}
    head_first = {"optim.lr": 0.01, "train.batch_size": 10}
    probed = train_on(SLICE, recipe | head_first, 64, name=HUB_RESNET, pretrained=True, freeze=True)
    gently = {"optim.lr": 0.0003, "data.fraction": 0.25}
    tuned = train_on(SLICE, recipe | gently, 64, name=HUB_RESNET, weights=str(probed.file))
    scratch = train_on(SLICE, recipe | {"optim.lr": 0.003}, 64, name=HUB_RESNET, stem="original")
    print(f"head {probed.outcome.accuracy}, all layers {tuned.outcome.accuracy}, scratch {scratch.outcome.accuracy}")
    assert min(probed.outcome.accuracy, tuned.outcome.accuracy) > scratch.outcome.accuracy + 0.15
    assert not torch.equal(tuned.weights["conv1.weight"], probed.weights["conv1.weight"])

    plain = timm.create_model("resnet18", num_classes=10).eval()
    plain.load_state_dict(load_file(tuned.file))
    images, labels = (torch.tensor(array) for array in tuned.dataset.split("test"))
    images = torch.nn.functional.interpolate(images.permute(0, 3, 1, 2) / 255, 64, mode="bilinear")
    normalise = torchvision.transforms.Normalize(plain.pretrained_cfg["mean"], plain.pretrained_cfg["std"])
    with torch.no_grad():
        right = plain(normalise(images)).argmax(1) == labels
    assert right.double().mean().item() == pytest.approx(tuned.outcome.accuracy)


def as_timm_names_them(theirs):
    """A ViT's weights from the transformers library."""
    renamed = {
        "vit.embeddings.cls_token": "cls_token",
        "vit.embeddings.position_embeddings": "pos_embed",
        "vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
        "vit.encoder.layer": "blocks",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "attention.output.dense": "attn.proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
        "attention.attention.query": "attn.qkv",
        "vit.layernorm": "norm",
        "classifier": "head",
    }
    ours = {}
    for key, tensor in theirs.items():
        if ".query." in key:
            tensor = torch.cat([theirs[key.replace("query", part)] for part in ("query", "key", "value")])
        for old, new in renamed.items():
            key = key.replace(old, new)
        if "attention.attention" not in key:
            ours[key] = tensor
    return ours


@pytest.mark.system
@pytest.mark.timeout(3600)
def test_a_pretrained_vit_learns_with_its_head_alone(train_on, tmp_path):
    from huggingface_hub import hf_hub_download

    name, file = "timm/vit_base_patch16_224.orig_in21k_ft_in1k", tmp_path / "vit.safetensors"
    save_file(as_timm_names_them(load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors"))), file)
    ours = build_model(ModelConfig(name=name, pretrained=True, weights=str(file)), 10, 96).eval()
    theirs = timm.create_model(name[5:], pretrained=True, pretrained_cfg_overlay={"file": str(file)}, img_size=96)
    image = torch.randn(1, 3, 96, 96)
    with torch.no_grad():
        torch.testing.assert_close(ours.forward_features(image), theirs.eval().forward_features(image))

    recipe = ADAM | {"train.epochs": 1, "train.batch_size": 10, "optim.lr": 0.003}
    run = train_on((150, 100), recipe, 224, name=name, pretrained=True, weights=str(file), freeze=True)
    file.unlink()
    print(f"accuracy {run.outcome.accuracy}")
    assert run.outcome.accuracy > 0.6
