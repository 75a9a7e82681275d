"""The studies that come with Windtunnel."""

import subprocess
import sys

import pytest
from builders import make_machine
from programs import ROOT

from windtunnel.config.load import CONFIG_KEYS, dotted
from windtunnel.config.params import Params
from windtunnel.pipeline.workloads import make_plan
from windtunnel.study.planning.study_file import study_files
from windtunnel.study.planning.variants import load_study
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]
NAMES = list(study_files(Project(ROOT, ROOT)))
MACHINES = {0: make_machine(), 1: make_machine((9, 0)), 4: make_machine(*[(9, 0)] * 4)}
CLASSIFIER_KEYS = {key for key in CONFIG_KEYS if not key.startswith("script.")}
TABLE_KEYS = {"data.image_folder", *(f"data.{name}_column" for name in ("image", "label", "split", "group"))}
USERS_OWN = {"data.path", "data.resize", "data.test_share", "data.split_seed", *TABLE_KEYS}
SWITCHES = ("data_on_device", "channels_last", "fused_optimizer", "compile", "cuda_graph")
RESNET = "nokhwal-resnet50-cifar10"


@pytest.fixture
def project(planning_project):
    return planning_project


@pytest.mark.parametrize("scale", ["brief", "full"])
@pytest.mark.parametrize("name", [name for name in NAMES if name != "script"])
def test_every_study_is_planned_on_every_machine(project, name, scale):
    study = load_study(name, dotted(Params(scale=scale)), 4, project)
    without_folder = study.entries[0].overrides.get("data.name") == "folder"
    params = Params(study=name, scale=scale, measure={"timing_only": without_folder})
    for gpus, machine in MACHINES.items():
        plan = make_plan(params, machine, project, study if study.source else None)
        assert plan.variant(plan.reference)
        assert all(variant.config.launch.devices <= max(gpus, 1) for variant in plan.variants)
        if not study.source:
            continue
        too_large = {entry.name for entry in study.entries if needs(entry) > max(gpus, 1)}
        assert {variant.name for variant in plan.not_run} == too_large
        assert len(plan.variants) == len(study.entries) - len(too_large)
        assert (plan.scale, plan.timing_only) == (scale, without_folder)
        for variant in plan.variants if gpus else ():
            assert variant.name == "tuned" or not any(getattr(variant.config.train, key) for key in SWITCHES)
            assert not [notice for notice in variant.notices if "no effect" in notice]
    for entry in study.entries if study.source else ():
        assert CLASSIFIER_KEYS - entry.overrides.keys() == USERS_OWN


def test_a_published_study_is_never_run_on_a_script(plan_for):
    with pytest.raises(BadInput, match="built-in classifier"):
        plan_for(f"study={RESNET}", "script.command=python train.py")


def needs(entry):
    launch = {key.removeprefix("launch."): value for key, value in entry.overrides.items()}
    return launch["data_parallel"] or launch["processes"] * launch["nodes"]


def test_resnet50_is_the_sources_recipe_whatever_params_says(plan_for):
    plan = plan_for(f"study={RESNET}", "scale=full", machine=MACHINES[4])
    meddled = ("train.amp=bf16", "optim.name=adamw", "train.cuda_graph=false", "data.name=digits", "model.name=tiny")
    again = plan_for(f"study={RESNET}", "scale=full", *meddled, machine=MACHINES[4])
    assert [variant.config for variant in plan.variants] == [variant.config for variant in again.variants]
    *grid, tuned = (variant.config for variant in plan.variants)
    cells = [(config.train.amp, config.train.accumulation, config.train.pin_memory) for config in grid]
    assert cells == [(amp, n, pin) for amp in ("off", "fp16") for n in (1, 2) for pin in (False, True)]
    assert tuned.train.cuda_graph and tuned.train.data_on_device
    for config in (*grid, tuned):
        optim = config.optim
        assert (optim.name, optim.lr, optim.weight_decay, optim.clip, optim.clip_by) == (
            "adam",
            1e-3,
            1e-3,
            0.01,
            "value",
        )
        assert (config.model.stem, config.train.epochs, config.process_batch, config.launch.ranks) == (
            "small",
            30,
            128,
            1,
        )
    assert plan.claims[0].cells == ((plan.variants[7].name, plan.reference),)


def test_the_imagenet_style_study_asks_for_its_folder(plan_for):
    with pytest.raises(BadInput, match=r"-S data\.path=FOLDER.*measure\.timing_only=true"):
        plan_for("study=nicka-imagenet-amp", machine=MACHINES[1])


def test_the_list_of_studies_needs_no_torch_and_survives_a_broken_one(tmp_path):
    (tmp_path / "studies").mkdir()
    (tmp_path / "studies" / "mine.yaml").write_text("varients: {}")
    code = "import sys; from windtunnel.cli.studies import studies; studies(); assert 'torch' not in sys.modules"
    said = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert [line for line in said.splitlines() if line[:1].islower()] == sorted([*NAMES, "mine"])
    words = " ".join(said.split())
    assert "Did you mean variants?" in words
    assert 'with ResNet152" Trials, at most: 18 at brief scale, 108 at full scale.' in words
