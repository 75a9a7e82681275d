import shlex

import pytest
from builders import make_failure, make_plan, make_variant
from dvc.utils.hydra import apply_overrides
from hypothesis import given
from hypothesis import strategies as st
from report.samples import SAMPLES, results_of, rounds_of, simple
from ruamel.yaml import YAML

from windtunnel.config.load import dotted, load_params, make_params
from windtunnel.config.params import Params
from windtunnel.config.resolved import format_value
from windtunnel.report.blocks import Command
from windtunnel.report.content.commands import commands, options_for
from windtunnel.report.terminal import answer
from windtunnel.study.results.metrics import short_answer
from windtunnel.workloads.classifier.report.setting import sentence

OLD = ("old", 50, 0.91)


@pytest.mark.parametrize(
    ("others", "options", "said", "advice"),
    [
        ([("new", 25, 0.93)], {}, "and keeps accuracy (a loss above 1 point is ruled out).", "Train with new."),
        ([("new", 25, 0.91)], {}, "and keeps accuracy (a loss above 1 point is ruled out).", "Train with new."),
        ([("new", 25, 0.85)], {}, "but loses more than 1 point of accuracy.", "Stay with old."),
        ([("new", 25, 0.91)], {"spread": 0.03}, "but whether it keeps accuracy is unresolved", "Try new,"),
        ([("new", 25, 0.91), ("rash", 10, 0.8)], {}, "×, but loses accuracy.", "Train with new."),
        ([("new", 80, 0.91)], {}, "new is slower than old in total time.", "Stay with old."),
        ([("a", 80, 0.91), ("b", 90, 0.91)], {}, "Every other variant is slower than old", "Stay with old."),
        ([("new", 49.5, 0.91)], {"jitter": 1e-4}, "No variant beats old by more than 3%", "Stay with old."),
        ([("new", 100, 0.91)], {"jitter": 0.5}, "too few or too noisy for a verdict on time: new ran 0.", None),
        ([("a", 49, 0.91), ("b", 51, 0.91)], {"jitter": 0.1}, "faster than old: a and b are unresolved.", None),
        ([("new", 25, 0.91)], {"rounds": 1}, "One pair of trials gives no verdict", None),
        ([("new", 25, 0.91)], {"noise": ("busy_host",)}, "The timings are flagged as noisy.", "Train with new."),
        ([], {}, "no other variant was compared with it.", None),
    ],
)
def test_the_answer_and_the_advice_follow_the_verdicts(others, options, said, advice):
    results = simple(OLD, *others, **options)
    assert said in answer(results)
    blocks = commands(results)
    assert blocks[0].text.startswith(advice) if advice else blocks == []


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.floats(20, 70), st.floats(0.88, 0.92)), min_size=1, max_size=3),
    st.integers(1, 4),
    st.sampled_from([0.001, 0.05]),
)
def test_the_answer_claims_no_more_than_the_verdicts(rows, rounds, jitter):
    results = simple(OLD, *((f"v{i}", *row) for i, row in enumerate(rows)), rounds=rounds, jitter=jitter)
    said, others = answer(results), results.summary.variants[1:]
    faster = [variant.name for variant in others if variant.time_verdict == "faster"]
    assert ("and keeps accuracy" in said) == (results.summary.best is not None)
    assert (said.split()[0] in faster) == bool(faster)
    if "No variant beats" in said:
        assert all(variant.time_verdict in ("same", "slower") for variant in others)


@pytest.mark.parametrize(("seconds", "jitter"), [(49, 0.1), (49.5, 1e-4), (80, 1e-4)])
def test_a_loss_of_accuracy_is_in_the_answer_when_no_variant_is_faster(seconds, jitter):
    results = simple(OLD, ("safe", seconds, 0.91), ("rash", seconds, 0.6), jitter=jitter)
    assert answer(results).endswith(". rash loses accuracy.")
    assert short_answer(results.plan, results.summary).endswith("faster than old; accuracy lost by rash")


def test_failures_are_part_of_the_answer():
    old, new = make_variant("old"), make_variant("new")
    plan, lost = make_plan([old, new]), [make_failure(new, 3, "out_of_memory")]
    assert answer(SAMPLES["all_failed"]()) == "There is no answer, as no trial finished: 4 failed."
    assert "no trial of the reference, old, finished" in answer(results_of(plan, rounds_of(new, 25)))
    assert "new could not be compared" in answer(results_of(plan, rounds_of(old, 50) + lost))
    partly = results_of(plan, rounds_of(old, 50, rounds=4) + rounds_of(new, 25) + lost)
    assert answer(partly).endswith("Of the 8 trials behind this, 1 did not finish.")


def test_the_setting_says_what_the_figures_are_good_for():
    assert sentence(SAMPLES["typical"]()) == (
        "The study trains ResNet-18 (small-image stem) on CIFAR-10 for 10 epochs, "
        "in 3 rounds, on NVIDIA H100 80GB HBM3."
    )
    stand_in = sentence(SAMPLES["on_cpu"]())
    assert "the tiny CNN on scikit-learn's digits" in stand_in
    assert "on a machine without a GPU" in stand_in
    assert "timing only" in sentence(SAMPLES["synthetic"]())
    assert "says nothing of accuracy" in answer(SAMPLES["synthetic"]())
    partial = sentence(simple(OLD, changes={"data.holdout": 0.1, "data.fraction": 0.5}))
    assert "50% of CIFAR-10" in partial
    assert "held-out 10% of the training images, not on the test set" in partial


@pytest.mark.parametrize(
    "path", ["data/cifar", "my data, it's $(here)/é #1", "~/a=b", "2024_01", "1e3", "True", "nan", "../x", r"a\b"]
)
def test_a_shell_dvc_and_windtunnel_all_read_the_command_as_the_variant(path, project):
    apply = {"data.path": path, "data.augment": "[shift,flip]", "train.amp": "off", "optim.lr": "1e-06"}
    old, new = make_variant("old"), make_variant("new", apply=apply)
    blocks = commands(results_of(make_plan([old, new]), rounds_of(old, 50) + rounds_of(new, 25)))
    dvc, own = (shlex.split(block.text) for block in blocks if isinstance(block, Command))
    assert (dvc[:3], own[:2], set(own[2::2])) == (["dvc", "exp", "run"], ["windtunnel", "run"], {"-S"})
    assert "already" not in blocks[0].text

    direct = load_params(project, own[3::2])
    with (project.folder / "params.yaml").open("w") as file:
        YAML().dump(Params().model_dump(mode="json"), file)
    apply_overrides(project.folder / "params.yaml", dvc[4::2])
    assert load_params(project) == direct
    assert (direct.study, direct.data.path, direct.train.amp, direct.optim.lr) == ("single", path, "off", 1e-6)


@pytest.mark.parametrize(
    "changes",
    [
        {"data.std": [0.2, 0.25, 1e-05], "data.mean": 0.5, "data.early_sizes": [24, 28], "optim.clip": 0.01},
        {"model.args": {"width": 16, "act": "a, b: c", "sizes": [1, 2.5, "3"], "inner": {"on": True}, "none": None}},
        {"model.args": {}, "model.weights": None, "data.augment": "none"},
        {"model.name": "my nets/net.py:build", "model.weights": "007"},
    ],
    ids=str,
)
def test_every_kind_of_value_replaces_that_of_params_yaml(changes, project):
    before = dotted(Params()) | {"model.args": {"depth": 3}, "model.weights": "old.pt"}
    wanted = make_params(before | changes | {"study": "single"})
    variant = make_variant("new", apply={key: format_value(dotted(wanted)[key]) for key in changes})
    settings = shlex.split(options_for(make_plan([variant]), variant))[1::2]
    YAML().dump(make_params(before).model_dump(mode="json"), project.folder / "params.yaml")
    assert load_params(project, settings) == wanted
    apply_overrides(project.folder / "params.yaml", settings)
    assert load_params(project) == wanted


def test_it_says_when_params_yaml_already_is_the_best_variant():
    advice, dvc, _ = commands(SAMPLES["typical"]())
    assert "params.yaml already is this variant" in advice.text
    assert dvc.text == "dvc exp run -S study=single"
