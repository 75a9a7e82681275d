"""Study files: how they expand into variants, and how mistakes in them are named."""

import pytest
from study.toys import ReadingEveryKey, plan_toy

from windtunnel.config.load import dotted
from windtunnel.config.params import Params
from windtunnel.config.switches import SWITCHES
from windtunnel.study.planning.variants import load_study
from windtunnel.system.errors import BadInput


def settings(plan, *keys):
    return [(variant.name, *(variant.settings[key] for key in keys)) for variant in plan.variants]


def test_variants_are_crossed_with_the_grid(project):
    plan = plan_toy(
        project,
        workload=ReadingEveryKey(),
        study="""
        question: Does a larger batch pay?
        base: {train: {epochs: 2}}
        reference: plain
        variants:
          mixed: {train.amp: bf16}
          plain: {train.amp: off}
        grid: {train.batch_size: [64, 256]}
        """,
    )
    assert settings(plan, "train.amp", "train.batch_size", "train.epochs") == [
        ("mixed batch_size=64", "bf16", 64, 2),
        ("mixed batch_size=256", "bf16", 256, 2),
        ("plain batch_size=64", "off", 64, 2),
        ("plain batch_size=256", "off", 256, 2),
    ]
    assert (plan.reference, plan.own) == ("plain batch_size=64", None)
    assert plan.variants[1].cell == {"variant": "mixed", "train.batch_size": "256"}


def test_keys_beside_a_preset_replace_its_values(project):
    study = "variants: {plain: {preset: tutorial}, mixed: {train: {amp: bf16}, preset: tutorial}}"
    plan = plan_toy(project, workload=ReadingEveryKey(), study=study)
    assert settings(plan, "train.amp", "train.num_workers") == [("plain", "off", 4), ("mixed", "bf16", 4)]


@pytest.mark.parametrize("name", ["speedups", "ladder", "switches", "nicka-loader"])
def test_no_switch_that_auto_turns_on_reaches_a_built_in_baseline(project, name):
    baseline = load_study(name, dotted(Params()), 1, project).entries[0]
    assert {switch.key for switch in SWITCHES if switch.auto} <= baseline.overrides.keys()


def test_the_ladder_ends_at_the_parameters(project):
    values = dotted(Params())
    assert load_study("ladder", values, 1, project).entries[-1].overrides.items() <= values.items()


def test_names_that_yaml_takes_for_something_else(project):
    plan = plan_toy(project, study="reference: 128\nvariants: {off: , 128: {}, true: {train.amp: off}}")
    assert ([variant.name for variant in plan.variants], plan.reference) == (["off", "128", "true"], "128")
    assert "off, 128 and true are the same config" in plan.notices[-1]


@pytest.mark.parametrize(
    ("study", "words"),
    [
        ("", "no variants"),
        ("varients: {a: {}}", "Did you mean variants"),
        ("variants: [a, b]", "variants takes names"),
        ("variants: {a: {preset: tutorail}}", "variant a: preset takes .*Did you mean tutorial"),
        ("variants: {a: {preset: [tutorial]}}", "variant a: preset takes one of"),
        ("grid: {preset: [tutorial, switches_auto]}", "Give each preset a variant"),
        ("variants: {a: fast}", "variant a takes overrides"),
        ("variants: {a: {train.amps: off}}", "variant a: .*Did you mean train.amp"),
        ("variants: {a: {train.epochs: 0}}", "Variant a: train.epochs is 0"),
        ("variants: {a: {seed: 1}}", "whole run"),
        ("variants: {a: {train.epochs: '${train.epoch}'}}", "Did you mean train.epochs"),
        ('variants: {"a\\nb": {}}', "printable"),
        ("reference: plian\nvariants: {plain: {}}", "Did you mean plain"),
        ("extends: singel", "Did you mean single"),
        ("extends: single\nnotes: [Chosen: this]", "Put quotes"),
        ("extends: single\ntolerates: [failed]", "out_of_memory and diverged"),
        ("extends: single\nwithin: [model.name]", "varies variant, not model.name"),
        ("extends: single\nonly: []", "no variant to train"),
        ("extends: switches\nreference: {train.amp: off}\nonly: [{train.amp: auto}]", "is left out"),
        ("extends: single\nscales: {short: {}}", "no scale short"),
        ("extends: single\nscales: {brief: {train.epochs: 1}}", "a scale has no key train.epochs"),
        ("extends: single\nscales: {full: {run: {seed: 1}}}", "not seed"),
        ("extends: single\nscales: {brief: {run: {repeats: 0}}}", "scale brief: repeats is 0"),
        ("extends: single\nscales: {brief: {exceptions: [{train.epochs: 1}]}}", "each takes `of`"),
        ("extends: single\nscales: {brief: {exceptions: [{of: singel}]}}", "exceptions: .*Did you mean single"),
        ("grid: {optim.lr: [1, 2]}\nscales: {brief: {exceptions: [{of: lr=1, optim.lr: 3}]}}", "grid varies optim.lr"),
        ("grid: {train.epochs: 3}", "list of values"),
        ("grid: {train.epochs: [1, 1]}", "same name"),
        (f"grid: {{train.epochs: {list(range(40))}, train.batch_size: {list(range(40))}}}", "more than 1000"),
    ],
)
def test_a_mistake_in_a_study_is_named(project, study, words):
    with pytest.raises(BadInput, match=words):
        plan_toy(project, study=study)


def test_a_study_extends_another_key_by_key(project):
    (project.folder / "_ground.yaml").write_text(
        "notes: [Below.]\nbase: {train: {epochs: 2, batch_size: 32}}\ngrid: {train.amp: [off], optim.lr: [0.1]}"
    )
    plan = plan_toy(
        project,
        workload=ReadingEveryKey(),
        study="extends: _ground\nnotes: [Above.]\nbase: {train.epochs: 3}\ngrid: {optim.lr: [0.2, 0.3]}\n"
        "beside_grid: {odd: {train.batch_size: 16}}",
    )
    assert settings(plan, "train.epochs", "train.batch_size") == [
        ("amp=off lr=0.2", 3, 32),
        ("amp=off lr=0.3", 3, 32),
        ("odd", 3, 16),
    ]
    assert [bool(variant.cell) for variant in plan.variants] == [True, True, False]
    assert plan.notes == ("Above.", "Below.")
    (project.folder / "_ground.yaml").write_text("extends: mine")
    with pytest.raises(BadInput, match="extends itself"):
        plan_toy(project, study="extends: _ground")
