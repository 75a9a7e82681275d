"""Turns the parameters and a study into a plan. Every mistake that can be found without training is found here."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from windtunnel.config.errors import BadInput
from windtunnel.config.load import CONFIG_KEYS, dotted, load_params, make_params
from windtunnel.config.machine import Machine
from windtunnel.config.params import Params
from windtunnel.config.project import Project
from windtunnel.config.resolved import DataSource, spell
from windtunnel.data.catalog import expected, prepare
from windtunnel.study.checks import machine_refusals, notices, refusals
from windtunnel.study.definition import Entry, Study, load_study
from windtunnel.study.plan import Plan, Variant
from windtunnel.study.resolve import resolve, setting_for

SINGLE = Study("single", "How fast is this config, and how accurate?", "single", False, (Entry("single", {}, {}),))


def make_plan(params: Params, machine: Machine, project: Project, study: Study | None = None) -> Plan:
    """Plans `study`, or else the one that the parameters name."""
    _refuse(list(machine_refusals(machine)))
    values = dotted(params)
    study = study or load_study(params.study, values, len(machine.gpus), project)
    asked = {entry.name: make_params(values | entry.overrides, f"Variant {entry.name}: ") for entry in study.entries}
    planned = [_variant(entry, asked[entry.name], params, machine, project) for entry in study.entries]
    variants, idle = _without_idle_rungs(planned, study.reference) if study.ladder else (planned, [])
    return Plan(
        study=study.name,
        question=study.question,
        reference=study.reference,
        own=_own(variants, params, machine, project),
        ladder=study.ladder,
        variants=tuple(variants),
        params=params,
        machine=machine,
        copies={
            data.path: prepare(data.source, project).info.digest
            for data in (variant.config.data for variant in variants)
            if data.path is not None
        },
        notices=(
            *_stand_in_notice(params, machine, variants),
            *_slice_notices(variants, project),
            *_override_notices(study.name, values, variants),
            *idle,
            *_twin_notices(variants),
        ),
    )


def applying_to_file(plan: Plan, project: Project, without: tuple[str, ...] = ()) -> Plan:
    """Adds this run's `-S` overrides, which params.yaml lacks, to what applies each variant."""
    try:
        on_file = dotted(load_params(project))
    except BadInput:  # `-S` replaced a wrong value
        on_file = dotted(Params())
    values = {key: spell(value) for key, value in _config_keys(dotted(plan.params)).items() if key not in without}
    variants = []
    for variant in plan.variants:
        apply = {key: value for key, value in (values | variant.apply).items() if value != spell(on_file[key])}
        variants.append(variant.model_copy(update={"apply": apply}))
    return plan.model_copy(update={"variants": tuple(variants)})


def _refuse(reasons: list[str], where: str = "") -> None:
    if reasons:
        raise BadInput("\n".join(where + reason for reason in reasons))


def _variant(entry: Entry, asked: Params, params: Params, machine: Machine, project: Project) -> Variant:
    setting = setting_for(asked, machine, project)
    config = resolve(asked, setting)
    _refuse(list(refusals(config, setting)), f"Variant {entry.name}: " if entry.overrides else "")
    values = _config_keys(dotted(asked))
    return Variant(
        name=entry.name,
        config=config,
        automatic=tuple(key for key, value in values.items() if value == "auto"),
        changes={k: v for k, v in _differences(values, dotted(Params())).items() if k != "data.path"},
        apply=_differences(values, dotted(params)),
        cell=entry.cell,
        notices=tuple(notices(asked, config, setting)),
        train_samples=setting.train_samples,
        steps=config.train.epochs * -(-setting.train_samples // config.effective_batch),
        has_batch_norm=setting.facts.has_batch_norm,
        flops_per_image=setting.facts.flops_per_image,
        code_digest=setting.code_digest,
    )


def _config_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in CONFIG_KEYS}


def _differences(values: dict[str, Any], others: dict[str, Any]) -> dict[str, str]:
    return {key: spell(value) for key, value in values.items() if value != others[key]}


def _own(variants: list[Variant], params: Params, machine: Machine, project: Project) -> str | None:
    if unchanged := [variant.name for variant in variants if not variant.apply]:
        return unchanged[-1]
    # A variant may spell out what `auto` gives. Its data and model are then the same, and known to work.
    alike = [v for v in variants if not any(key.startswith(("data.", "model.")) for key in v.apply)]
    config = resolve(params, setting_for(params, machine, project)) if alike else None
    return next((variant.name for variant in alike if variant.config == config), None)


def _without_idle_rungs(rungs: list[Variant], reference: str) -> tuple[list[Variant], list[str]]:
    """Drops each rung that resolves to the one below, with notices. The reference and the top keep their names."""
    kept, idle, said = rungs[:1], [], []
    for rung in rungs[1:]:
        if rung.config != kept[-1].config or rung.name == reference:
            kept.append(rung)
        elif rung is not rungs[-1]:
            idle.append(rung.name)
        elif kept[-1].name == reference:
            kept.append(rung)
        else:
            said.append(f"The last rung that changes anything here is {kept[-1].name}, so it is shown as {rung.name}.")
            kept[-1] = rung
    return kept, ([f"These rungs change nothing here and are left out: {', '.join(idle)}."] if idle else []) + said


def _slice_notices(variants: list[Variant], project: Project) -> Iterator[str]:
    for name, path in dict.fromkeys((variant.config.data.name, variant.config.data.path) for variant in variants):
        shape, whole = expected(DataSource(name, path), project), expected(DataSource(name), project)
        if shape != whole:
            yield (
                f"The copy in data.path is not all of {name}: it has {shape.train:,} training and {shape.test:,} test "
                "images. Accuracies do not compare with published ones."
            )


def _stand_in_notice(params: Params, machine: Machine, variants: list[Variant]) -> Iterator[str]:
    standing_in = {
        "scikit-learn's digits (not CIFAR)": params.data.name == "auto"
        and all(v.config.data.name == "digits" for v in variants),
        "a tiny CNN (not ResNet-18)": params.model.name == "auto"
        and all(v.config.model.name == "tiny" for v in variants),
    }
    if not machine.gpus and (names := [name for name, applies in standing_in.items() if applies]):
        yield f"No GPU was found, so auto means {' and '.join(names)}. Set data.name and model.name to choose."


def _override_notices(study: str, values: dict[str, Any], variants: list[Variant]) -> Iterator[str]:
    for key, value in _differences(_config_keys(values), dotted(Params())).items():
        overriding = [variant for variant in variants if key in variant.apply]
        levels = ", ".join(dict.fromkeys(variant.apply[key] for variant in overriding))
        said = f"You set {key}={value}, but the study {study} overrides it with {levels} in"
        if len(overriding) == len(variants):
            yield f"{said} all its variants, so your value is not used. Set study=single to train it."
        elif overriding:
            yield f"{said} {_some([variant.name for variant in overriding])}."


def _twin_notices(variants: list[Variant]) -> Iterator[str]:
    names = defaultdict(list)
    for variant in variants:
        names[variant.config].append(variant.name)
    for twins in names.values():
        if len(twins) > 1:
            yield f"On this machine {_some(twins)} are the same config, so any difference between them is noise."


def _some(names: list[str]) -> str:
    if len(names) > 4:
        return f"{', '.join(names[:3])} and {len(names) - 3} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
