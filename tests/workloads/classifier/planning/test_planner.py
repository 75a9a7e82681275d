import shutil
from itertools import pairwise

import pytest
from builders import make_machine
from dvc.utils.hydra import apply_overrides
from harness import MODELS
from workloads.classifier.data.image_folders import class_folders

from windtunnel.study.planning.planner import applying_to_file
from windtunnel.study.store.store import record_key
from windtunnel.system.errors import BadInput
from windtunnel.workloads.classifier.downloads import needed_by

pytestmark = [pytest.mark.slow, pytest.mark.preloaded]
H100, FOUR = make_machine((9, 0)), make_machine(*[(9, 0)] * 4)
PLAIN = ("data.name=digits", f"model.name={MODELS}:plain")


def single(plan_for, *overrides, machine=H100):
    return plan_for("study=single", *overrides, machine=machine).variants[0]


def test_the_default_study_on_a_gpu(plan_for):
    plan = plan_for(machine=H100)
    tutorial, classic, tuned = (variant.config.train.model_dump() for variant in plan.variants)
    assert (plan.reference, plan.own, plan.notices) == ("tutorial", "tuned", ())
    assert {key for key, value in tutorial.items() if value is True} == {"cudnn_benchmark"}
    assert (tutorial["amp"], tutorial["num_workers"]) == ("off", 4)
    assert classic == tutorial | {"amp": "bf16", "pin_memory": True}
    on = ("data_on_device", "channels_last", "fused_optimizer", "cuda_graph", "fused_kernels")
    assert tuned == tutorial | {"amp": "bf16", "num_workers": 0} | dict.fromkeys(on, True)
    assert [bool(variant.measured) for variant in plan.variants] == [False, False, True]
    own = plan.variant("tuned")
    assert (own.config.data.name, own.config.model.name, own.config.optim.lr, own.steps) == (
        "cifar10",
        "resnet18",
        0.1,
        3910,
    )
    assert own.flops_per_image == pytest.approx(3 * 2 * 0.555e9, rel=0.01)  # 555 million multiply-adds forward


def test_without_a_gpu_auto_means_digits_and_says_so(plan_for):
    plan = plan_for()
    config = plan.variant("tuned").config
    assert (config.data.name, config.data.augment, config.model.name) == ("digits", ("shift",), "tiny")
    assert "digits" in plan.notices[0] and "tiny CNN" in plan.notices[0]
    assert plan_for("data.name=cifar10").variants[0].config.data.name == "cifar10"


def test_the_notice_on_auto_leaves_out_what_the_study_has_set(plan_for):
    notice, *_ = plan_for(study="base: {data.name: digits}\nvariants: {only: {}}").notices
    assert "tiny CNN" in notice and "digits" not in notice


def test_several_gpus(plan_for):
    plan = plan_for("train.epochs=20", machine=FOUR)  # enough steps for auto to take all four
    shapes = {v.name: (v.config.launch.processes, v.config.effective_batch, v.config.optim.lr) for v in plan.variants}
    one = (1, 128, 0.1)
    assert shapes == {"tutorial": one, "classic": one, "tuned": (4, 512, 0.4), "tuned-one-gpu": one}
    split = single(plan_for, "train.batch_scope=total", "train.accumulation=2", "optim.lr=0.03", machine=FOUR).config
    assert (split.process_batch, split.effective_batch, split.optim.lr) == (32, 256, 0.03)


@pytest.mark.parametrize(("capability", "amp"), [((6, 0), "off"), ((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_auto_never_picks_an_emulated_precision(plan_for, capability, amp):
    assert single(plan_for, *PLAIN, machine=make_machine(capability)).config.train.amp == amp


@pytest.mark.parametrize(
    ("machine", "override", "measured"),
    [
        (H100, "train.epochs=300", {"cudnn_benchmark", "fused_kernels", "compile"}),
        (H100, "train.fused_kernels=true", {"cudnn_benchmark", "compile"}),
        (H100, "train.cuda_graph=false", {"cudnn_benchmark", "compile"}),
        (H100, "train.cudnn_benchmark=false", {"fused_kernels", "compile"}),
        (make_machine((9, 0), can_compile=False), "train.epochs=300", {"cudnn_benchmark"}),
        (H100, "train.compile=false", set()),
        (H100, "train.deterministic=true", set()),
        (H100, "study=sprint94", set()),
        (make_machine(), "train.epochs=300", set()),
    ],
)
def test_planning_leaves_to_measurement_only_what_is_auto_and_can_work(plan_for, machine, override, measured):
    variant = single(plan_for, override, machine=machine)
    assert {key.removeprefix("train.") for key in variant.measured} == measured
    assert not variant.config.train.compile


@pytest.mark.parametrize(
    ("machine", "overrides", "fused", "amp"),
    [
        (make_machine((8, 6)), [], True, "bf16"),
        (make_machine((7, 5)), [], False, "fp16"),
        (make_machine((9, 0), can_compile=False), [], False, "fp16"),
        (H100, ["train.cuda_graph=false"], False, "bf16"),
        (H100, ["train.compile=true"], False, "bf16"),
        (H100, ["train.channels_last=false"], False, "bf16"),
        (H100, ["train.activations=recompute"], False, "bf16"),
        (H100, ["train.amp=tf32"], False, "tf32"),
        (H100, PLAIN, True, "bf16"),
        (H100, ["data.name=digits", f"model.name={MODELS}:own_norm"], True, "bf16"),
    ],
)
def test_auto_fuses_where_the_kernels_gain_and_no_switch_moves_the_precision(plan_for, machine, overrides, fused, amp):
    train = single(plan_for, *overrides, machine=machine).config.train
    assert (train.fused_kernels, train.amp) == (fused, amp)


def test_auto_decodes_large_streamed_images_on_cards_that_have_decoders(plan_for, project):
    class_folders(project.folder / "pets", "cat", "dog", count=5, size=(136, 130))

    def decodes(*overrides, machine=H100):
        streamed = ("data.path=pets", "data.stream=true", "model.name=tiny")
        return single(plan_for, *streamed, *overrides, machine=machine).config.train.gpu_decode

    assert decodes()
    assert not any(map(decodes, ("data.stream=false", "data.image_size=64", "train.cuda_graph=false")))
    assert not decodes(machine=make_machine((8, 6)))
    assert decodes("train.gpu_decode=true", machine=make_machine((8, 6)))


@pytest.mark.parametrize("recipe", ["sprint94", "sprint96"])
def test_a_recipe_plans_as_one_variant_on_the_fast_path(plan_for, recipe):
    (variant,) = plan_for(f"study={recipe}", machine=FOUR).variants
    assert (variant.name, variant.config.launch.processes, variant.config.train.fused_kernels) == (recipe, 1, True)


@pytest.mark.parametrize(("epochs", "notices"), [(2, 1), (5, 1), (6, 0)])
def test_a_study_can_shorten_a_recipe_and_give_it_another_model(plan_for, epochs, notices):
    study = f"extends: sprint94\nbase: {{train.epochs: {epochs}, model.name: tiny}}"
    (variant,) = plan_for(study=study, machine=H100).variants
    assert (variant.config.train.epochs, variant.config.model.name) == (epochs, "tiny")
    assert ["No epoch trains at the 32 px" in notice for notice in variant.notices] == [True] * notices


def test_dvc_applies_a_variant_to_a_params_file_that_lacks_its_keys(plan_for, project):
    (file := project.folder / "params.yaml").write_text("train:\n  amp: auto\n")
    plan = plan_for(machine=H100)
    tutorial = plan.variant("tutorial")
    settings = [f"{key}={value}" for key, value in plan.settings_for(tutorial).items()]
    assert {"train.amp=off", "++train.fused_kernels=false"} < set(settings)
    apply_overrides(file, settings)
    assert [variant.config for variant in plan_for(machine=H100).variants] == [tutorial.config]


def test_data_that_would_crowd_the_card_stays_on_the_host(plan_for):
    train = single(plan_for, machine=make_machine((9, 0), memory=2**29)).config.train
    assert (train.data_on_device, train.pin_memory, train.num_workers) == (False, True, 8)


@pytest.mark.parametrize(
    ("override", "touched"),
    [
        ("train.batch_size=256", {"tuned"}),
        ("train.amp=fp16", {"classic", "tuned"}),
        ("train.accumulation=2", {"classic", "tuned"}),
        ("train.pin_memory=false", {"classic"}),
        ("train.pin_memory=true", {"tuned"}),
        ("baseline.batch_size=64", {"tutorial", "classic"}),
        ("train.epochs=3", {"tutorial", "classic", "tuned"}),
        ("verdict.margin=0.1", set()),
        ("train.cuda_graph=true", set()),
        ("train.compile_cache=warm", set()),
    ],
)
def test_an_override_changes_only_the_keys_of_the_trials_it_touches(plan_for, override, touched):
    plans = plan_for(machine=H100), plan_for(override, machine=H100)
    before, after = ({v.name: record_key(v, 0, "data", H100) for v in plan.variants} for plan in plans)
    assert {name for name in before if before[name] != after[name]} == touched


def test_seed_data_and_machine_are_in_the_key(plan_for):
    variant = single(plan_for)
    others = [(0, "a", H100), (1, "a", H100), (0, "b", H100), (0, "a", make_machine((9, 0), driver="590.1"))]
    assert len({record_key(variant, *other) for other in others}) == 4


@pytest.mark.parametrize(
    ("machine", "overrides", "words"),
    [
        (make_machine(), ["train.cuda_graph=true"], "needs an NVIDIA GPU"),
        (make_machine(can_compile=False), ["train.compile=true"], "gcc"),
        (make_machine((6, 0)), ["train.compile=true"], "capability 7.0"),
        (make_machine((7, 5)), ["train.fused_kernels=true"], "capability 8.0"),
        (H100, ["train.fused_kernels=true", "train.channels_last=false"], "only that layout"),
        (H100, ["train.fused_kernels=true", "train.activations=offload"], "runs Python"),
        (H100, ["train.gpu_decode=true"], "data.stream"),
        (H100, ["data.cutout=32"], "blank all"),
        (H100, ["launch.processes=2"], "GPU of its own"),
        (FOUR, ["train.batch_scope=total", "train.batch_size=126"], "multiple of 4"),
        (H100, ["train.deterministic=true", "train.cudnn_benchmark=true"], "deterministic"),
        (make_machine((9, 0), memory=2**27), ["train.data_on_device=true"], "does not fit"),
        (H100, ["data.fraction=0.0001"], "Raise data.fraction"),
        (H100, ["data.holdout=0.000001"], "holds out no image"),
        (H100, ["model.name=tiny", "model.pretrained=true"], "no pretrained weights"),
        (H100, ["model.name=resnet-18"], "Did you mean resnet18"),
        (H100, ["model.name=nowhere.py:build"], "no such file"),
        (H100, ["data.early_sizes=[24,40]"], "above the images' 32 px"),
        (H100, ["model.whiten=true", "model.pretrained=true"], "overwrite"),
        (H100, ["data.name=digits", f"model.name={MODELS}:dropping", "model.whiten=true"], "first layer"),
        (H100, ["study=speedup"], "Did you mean speedups"),
        (H100, ["data.name=digits", "train.batch_size=1"], "one sample"),
        (H100, ["data.name=digits", f"model.name={MODELS}:plian"], "Did you mean plain"),
        (H100, ["data.name=digits", f"model.name={MODELS}:broken"], r"ZeroDivisionError.*users_models.py, line \d+"),
        (H100, ["data.name=digits", f"model.name={MODELS}:wrong_shape"], r"shape \(2, 11\)"),
        (H100, ["data.name=digits", f"model.name={MODELS}:not_a_module"], "returned str"),
        (H100, ["data.name=digits", f"model.name={MODELS}:viewing", "train.channels_last=true"], "reshape"),
    ],
)
def test_what_cannot_work_is_refused(plan_for, machine, overrides, words):
    with pytest.raises(BadInput, match=words):
        plan_for(*overrides, machine=machine)


@pytest.mark.parametrize(
    ("capability", "driver", "words"), [((9, 0), "550.54", "driver 580"), ((7, 0), "580.1", "no longer")]
)
def test_wheels_that_the_card_or_driver_cannot_run_are_refused(plan_for, capability, driver, words):
    machine = make_machine(capability, driver=driver).model_copy(update={"libraries": {"cuda": "13.0"}})
    with pytest.raises(BadInput, match=words):
        plan_for(machine=machine)


@pytest.mark.parametrize(
    ("machine", "key", "value", "remedy"),
    [
        (make_machine(), "pin_memory", True, "without a GPU"),
        (H100, "pin_memory", True, "train.data_on_device=false"),
        (H100, "num_workers", 2, "train.data_on_device=false"),
        (make_machine(), "amp", "tf32", "no effect"),
        (make_machine((7, 5)), "amp", "bf16", "emulates"),
        (H100, "fused_optimizer", False, "outside the CUDA graph"),
    ],
)
def test_a_value_without_effect_is_kept_with_a_notice(plan_for, machine, key, value, remedy):
    variant = single(plan_for, f"train.{key}={value}", machine=machine)
    assert getattr(variant.config.train, key) == value
    assert [remedy in notice for notice in variant.notices] == [True]


def test_auto_leaves_channels_last_off_for_a_model_that_breaks_in_it(plan_for):
    variant = single(plan_for, "data.name=digits", f"model.name={MODELS}:viewing")
    assert not variant.config.train.channels_last
    assert "reshape" in variant.notices[0]


def test_an_overridden_key_gets_a_notice_with_both_values(plan_for):
    (some,) = plan_for("train.batch_size=256", machine=H100).notices
    assert some.endswith("train.batch_size=256, but the study speedups overrides it with 128 in tutorial and classic.")
    (every,) = plan_for("train.batch_size=256", "study=switches", machine=H100).notices
    assert "with 128 in all its variants" in every
    (recipe,) = plan_for("train.epochs=2", "study=sprint94", machine=H100).notices
    assert "in a study that extends it" in recipe


def test_switches_is_the_full_grid_from_the_tutorial(plan_for):
    plan = plan_for("study=switches", machine=H100)
    cells = {(v.config.train.amp, v.config.train.accumulation, v.config.train.pin_memory) for v in plan.variants}
    assert cells == {(amp, n, pin) for amp in ("off", "bf16") for n in (1, 2) for pin in (False, True)}
    assert plan.variant(plan.reference).config == plan_for(machine=H100).variant("tutorial").config


@pytest.mark.parametrize("machine", [make_machine(), H100, FOUR], ids=["cpu", "one", "four"])
@pytest.mark.parametrize("overrides", [(), ("train.batch_size=64", "train.accumulation=4", "train.compile=true")])
def test_the_ladder_climbs_from_tutorial_to_tuned_one_switch_a_rung(plan_for, machine, overrides):
    ladder, ends = (plan_for(f"study={study}", *overrides, machine=machine) for study in ("ladder", "speedups"))
    assert [(v.name, v.config) for v in (ladder.variants[0], ladder.variants[-1])] == [
        (name, ends.variant(name).config) for name in ("tutorial", "tuned")
    ]
    rungs = [
        v.config.train.model_dump() | v.config.launch.model_dump() | {"measured": v.measured} for v in ladder.variants
    ]
    for low, high in pairwise(rungs):
        changed = {key for key in low if low[key] != high[key]}
        takes_the_place = ({"data_on_device", "num_workers"}, {"compile", "fused_kernels"})
        assert len(changed) == 1 or changed - {"pin_memory"} in takes_the_place


def test_editing_a_model_file_or_its_import_changes_the_code_digest(plan_for, project):
    (project.folder / "net.py").write_text("from parts import build\n")

    def digest(width):
        layers = f"nn.Flatten(), nn.Linear(192, {width}), nn.Linear({width}, n)"
        (project.folder / "parts.py").write_text(f"from torch import nn\nbuild = lambda n: nn.Sequential({layers})\n")
        return single(plan_for, "data.name=digits", "model.name=net.py:build").code_digest

    assert digest(8) == digest(8) != digest(16)


def test_the_command_that_applies_a_variant_includes_this_runs_overrides(plan_for, project):
    (project.folder / "params.yaml").write_text("train: {amp: off}")
    plan = applying_to_file(plan_for("train.epochs=2", "train.amp=bf16"), project)
    assert plan.variant("tuned").apply == {"train.epochs": "2", "train.amp": "bf16"}
    assert "train.amp" not in plan.variant("tutorial").apply


def test_the_ladder_says_which_rung_is_shown_as_tuned(plan_for):
    *_, idle, renamed = plan_for("study=ladder", "train.batch_size=256", machine=H100).notices
    assert idle.endswith("left out: gpu_decode, cudnn_benchmark, accumulation.")
    assert "is batch_size, so it is shown as tuned" in renamed


def test_a_slice_of_cifar_is_not_passed_off_as_the_whole(plan_for, real_cifar):
    (notice,) = plan_for("study=single", f"data.path={real_cifar()}", machine=H100).notices[:1]
    assert "not all of cifar10: it has 500 training and 100 test images" in notice


WIDE = "variants: {four: {launch.processes: 4}, one: {launch.processes: 1}, two: {launch.data_parallel: 2}}"


def test_cells_that_need_more_gpus_are_left_out_and_named(plan_for):
    plan = plan_for(study=WIDE, machine=H100)
    assert ([v.name for v in plan.variants], plan.reference) == (["one"], "one")
    assert plan.notices == (
        "Not run: four. It needs 4 GPUs, and this machine has 1.",
        "Not run: two. It needs 2 GPUs, and this machine has 1.",
        "The reference, four, is not run, so one takes its place.",
    )
    assert plan_for(study=WIDE, machine=FOUR).not_run == ()
    assert [v.name for v in plan_for(study=WIDE).not_run] == ["two"]  # processes can share a CPU
    assert [v.name for v in plan_for(study=WIDE + "\nabout_gpus: true").not_run] == ["four", "two"]
    with pytest.raises(BadInput, match=r"No variant .* can run here: a needs 2 nodes"):
        plan_for(study="variants: {a: {launch.nodes: 2}}", machine=FOUR)


def test_timing_only_times_the_network_that_the_weights_are_for(plan_for):
    real, timed = (
        plan_for("study=single", "model.pretrained=true", f"measure.timing_only={flag}", machine=H100)
        for flag in ("false", "true")
    )
    variant = timed.variants[0]
    assert variant.config.model == real.variants[0].config.model.model_copy(update={"pretrained": False})
    assert (variant.config.model.stem, variant.changes["measure.timing_only"]) == ("original", "true")
    assert (real.timing_only, timed.timing_only, timed.own) == (False, True, "single")
    assert "timing only: random weights" in timed.notices[0]
    assert (needed_by(real).pretrained, needed_by(timed).pretrained) == (("resnet18",), ())
    assert not plan_for("measure.timing_only=true").timing_only  # nothing needs a stand-in
    assert "timing only" in plan_for("data.name=synthetic", machine=H100).notices[0]


def test_a_folder_is_planned_at_each_size_or_stood_in_for(plan_for, project, real_cifar):
    folder = ("data.name=folder", "model.name=tiny", "measure.timing_only=true")
    study = "grid: {data.image_size: [16, 32]}"
    images = shutil.copytree(real_cifar(layout="folders", train=20, test=10), project.folder / "images")
    next(images.glob("**/train/cat")).joinpath("notes.txt").write_text("no image")
    plan = plan_for(*folder, "data.path=images", study=study)
    assert len({digest for _, digest in needed_by(plan).data} - {None}) == 2
    assert not plan.timing_only and not any(variant.sliced for variant in plan.variants)
    assert sum("notes.txt" in notice for notice in plan.notices) == 1
    missing = plan_for(*folder, "data.path=elsewhere", study=study)
    assert [(v.config.data.name, v.config.data.image_size, v.stand_ins) for v in missing.variants] == [
        ("synthetic", size, ("images",)) for size in (16, 32)
    ]
