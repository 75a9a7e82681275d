"""Turns the parameters and a study into a plan. Every mistake that can be found without training is found here.

The workload resolves each variant. This module does what is the same for all workloads: it applies the study's scale,
chooses the references, leaves out what would change nothing, and writes the notices about that.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from windtunnel.config.load import CONFIG_KEYS, FIELDS, dotted, keys_in, load_params, make_params
from windtunnel.config.machine import Machine
from windtunnel.config.params import Params
from windtunnel.config.resolved import format_value
from windtunnel.study.planning.plan import NotRun, Plan, Variant
from windtunnel.study.planning.variants import Entry, Study, load_study
from windtunnel.study.workload import VariantRequest, Workload
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project
from windtunnel.system.redaction import hide

SINGLE = Study(
    "single", "How fast is this config, and how well does it train?", "single", False, (Entry("single", {}, {}),)
)
_DEFAULTS = dotted(Params())


def plan_study(
    workload: Workload,
    params: Params,
    machine: Machine,
    project: Project,
    study: Study | None = None,
    typed: Iterable[str] = (),
) -> Plan:
    """Plan `study`, or else the one that the parameters name. `typed` are the command line's KEY=VALUE overrides."""
    study = study or load_study(params.study, dotted(params), len(machine.gpus), project)
    params, scale_notices = _at_scale(params, study, typed)
    unchanged = VariantRequest("params.yaml", params, params, machine, project, study.about_gpus)
    outcomes = [_plan_entry(workload, entry, unchanged) for entry in study.entries]
    variants = [outcome for outcome in outcomes if isinstance(outcome, Variant)]
    not_run = [outcome for outcome in outcomes if isinstance(outcome, NotRun)]
    reference = _reference(study, variants, not_run)
    ladder_notices: list[str] = []
    if study.ladder:
        variants, ladder_notices = _without_idle_steps(variants, reference)
    written = keys_in(project.folder / "params.yaml")
    plan = Plan(
        workload=workload.name,
        study=study.name,
        question=study.question,
        metric=workload.metric(params),
        reference=reference,
        own=_own_variant(workload, variants, unchanged),
        ladder=study.ladder,
        variants=tuple(_grouped(variants, reference, study.within)),
        params=_without_secrets(params),
        machine=machine,
        notices=(
            *scale_notices,
            *_not_run_notices(not_run, study.reference, reference),
            *_override_notices(study.name, dotted(params), variants),
            *ladder_notices,
            *_duplicate_notices(variants),
        ),
        not_run=tuple(not_run),
        scale=study.scale,
        within=study.within,
        tolerates=study.tolerates,
        source=study.source,
        notes=study.notes,
        about_gpus=study.about_gpus,
        claims=study.claims,
        unwritten_keys=() if written is None else tuple(key for key in FIELDS if key not in written),
    )
    return workload.complete_plan(plan, project)


def applying_to_file(plan: Plan, project: Project, at_default: tuple[str, ...] = ()) -> Plan:
    """Make each variant's `apply` relative to params.yaml as it is on disk, without this run's `-S` overrides."""
    try:
        on_file = dotted(load_params(project))
    except BadInput:  # `-S` replaced a wrong value
        on_file = _DEFAULTS
    asked = _config_keys(dotted(plan.params)) | {key: _DEFAULTS[key] for key in at_default}
    values = {key: format_value(value) for key, value in asked.items()}
    variants = []
    for variant in plan.variants:
        apply = {key: value for key, value in (values | variant.apply).items() if value != format_value(on_file[key])}
        variants.append(variant.model_copy(update={"apply": apply}))
    return plan.model_copy(update={"variants": tuple(variants)})


def with_chosen(plan: Plan, variants: list[Variant]) -> Plan:
    """Replace the variants with those whose measured switches are chosen, which can make two of them the same."""
    if not any(variant.measured for variant in variants):
        return plan
    same = _duplicate_notices([variant.model_copy(update={"measured": ()}) for variant in variants])
    return plan.model_copy(update={"variants": tuple(variants), "notices": (*dict.fromkeys((*plan.notices, *same)),)})


def _without_secrets(params: Params) -> Params:
    """A line of launch.slurm.setup may export a password. Only `submit` needs the lines, and not from a plan."""
    setup = params.launch.slurm.setup
    hidden = [hide(line) for line in setup]
    return params if hidden == list(setup) else make_params(dotted(params) | {"launch.slurm.setup": hidden})


def _plan_entry(workload: Workload, entry: Entry, unchanged: VariantRequest) -> Variant | NotRun:
    """Let the workload resolve one variant, and add how the study asked for it."""
    prefix, own_values = f"Variant {entry.name}: ", dotted(unchanged.params)
    params = make_params(own_values | entry.overrides, prefix)
    request = replace(unchanged, name=entry.name, params=params, error_prefix=prefix if entry.overrides else "")
    variant = workload.plan_variant(request)
    if isinstance(variant, NotRun):
        return variant.model_copy(update={"cell": entry.cell})
    values, settings = _config_keys(dotted(params)), variant.settings
    changes = _differences(values, _DEFAULTS)
    changes.pop("data.path", None)  # data counts by its content, wherever it lies
    if variant.stand_ins:
        changes["measure.timing_only"] = "true"
    automatic = tuple(key for key, value in values.items() if value == "auto" and key in settings)
    apply = _differences(values, own_values)
    return variant.model_copy(update={"automatic": automatic, "changes": changes, "apply": apply, "cell": entry.cell})


def _own_variant(workload: Workload, variants: list[Variant], unchanged: VariantRequest) -> str | None:
    """Name the variant that runs exactly params.yaml. It may spell out the values that `auto` gives."""
    if names := [variant.name for variant in variants if not variant.apply]:
        return names[-1]
    # If every variant has other data or another model, those in params.yaml may not even exist.
    candidates = [v for v in variants if not any(key.startswith(("data.", "model.")) for key in v.apply)]
    if not candidates:
        return None
    try:
        own = workload.plan_variant(unchanged)
    except BadInput:  # the variants override what is wrong
        return None
    if isinstance(own, NotRun):
        return None
    return next((variant.name for variant in candidates if _what_runs(variant) == _what_runs(own)), None)


def _what_runs(variant: Variant) -> Hashable:
    return variant.config, variant.code_digest, variant.measured


def _at_scale(params: Params, study: Study, typed: Iterable[str]) -> tuple[Params, list[str]]:
    """Set the scale's keys for the whole run, except those that the user set. Also return a notice of the effect."""
    if study.scale is None:
        if params.scale == _DEFAULTS["scale"]:
            return params, []
        return params, [
            f"scale={params.scale} has no effect, as the study {study.name} has only one. See `windtunnel studies`."
        ]
    values, chosen = dotted(params), {override.partition("=")[0].strip() for override in typed}
    scaled = dotted(make_params(values | study.run, f"Study {study.name}, scale {study.scale}: "))
    left_alone = [key for key in study.run if key not in chosen and values[key] == _DEFAULTS[key]]
    run = {key: scaled[key] for key in left_alone if scaled[key] != values[key]}
    effects = []
    if pairs := [f"{key}={format_value(value)}" for key, value in (study.scaled | run).items()]:
        effects.append(f"sets {' '.join(pairs)}")
    if study.has_exceptions:
        effects.append("gives some variants values of their own")
    if study.thinned:
        effects.append(f"leaves out {study.thinned} of {study.thinned + len(study.entries)} variants")
    if not effects:
        return params, []
    notice = f"The {study.scale} scale {' and '.join(effects)}."
    if study.scale == "brief":
        notice += " Set scale=full for the whole study."
    return make_params(values | run), [notice]


def _reference(study: Study, planned: list[Variant], not_run: list[NotRun]) -> str:
    if not planned:
        first = not_run[0]
        raise BadInput(
            f"No variant of the study {study.name} can run here: {first.name} {first.reason}. "
            "Run it where there is enough, or add a smaller variant."
        )
    return study.reference if any(variant.name == study.reference for variant in planned) else planned[0].name


def _grouped(variants: list[Variant], reference: str, within: tuple[str, ...]) -> list[Variant]:
    """Give each variant its group's reference: the variant of that group that is most like the study's reference."""
    if not within:
        return variants
    places = {variant.name: variant.cell or {"variant": variant.name} for variant in variants}
    groups = defaultdict(list)
    for name, place in places.items():
        groups[tuple(place.get(factor, places[reference].get(factor)) for factor in within)].append(name)
    against: dict[str, str] = {}
    for names in groups.values():
        against |= dict.fromkeys(names, max(names, key=lambda n: len(places[n].items() & places[reference].items())))
    return [variant.model_copy(update={"against": against[variant.name]}) for variant in variants]


def _not_run_notices(not_run: list[NotRun], wanted: str, reference: str) -> Iterator[str]:
    names = defaultdict(list)
    for variant in not_run:
        names[variant.reason].append(variant.name)
    for reason, own in names.items():
        yield f"Not run: {_list_names(own)}. {'Each' if own[1:] else 'It'} {reason}."
    if reference != wanted:
        yield f"The reference, {wanted}, is not run, so {reference} takes its place."


def _config_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in CONFIG_KEYS}


def _differences(values: dict[str, Any], others: dict[str, Any]) -> dict[str, str]:
    return {key: format_value(value) for key, value in values.items() if value != others[key]}


def _without_idle_steps(steps: list[Variant], reference: str) -> tuple[list[Variant], list[str]]:
    """Drop each step of a ladder that is the same as the one before. The reference and the last keep their names."""
    kept, idle, notices = steps[:1], [], []
    for step in steps[1:]:
        if _what_runs(step) != _what_runs(kept[-1]) or step.name == reference:
            kept.append(step)
        elif step is not steps[-1]:
            idle.append(step.name)
        elif kept[-1].name == reference:
            kept.append(step)
        else:
            last = kept[-1].name
            notices.append(f"The last rung that changes anything here is {last}, so it is shown as {step.name}.")
            kept[-1] = step
    if idle:
        notices.insert(0, f"These rungs change nothing here and are left out: {', '.join(idle)}.")
    return kept, notices


def _override_notices(study: str, values: dict[str, Any], variants: list[Variant]) -> Iterator[str]:
    for key, value in _differences(_config_keys(values), _DEFAULTS).items():
        overriding = [variant for variant in variants if key in variant.apply]
        levels = ", ".join(dict.fromkeys(variant.apply[key] for variant in overriding))
        said = f"You set {key}={value}, but the study {study} overrides it with {levels} in"
        if len(overriding) == len(variants):
            yield (
                f"{said} all its variants, so your value is not used. Change it in the study's file, or in a study "
                "that extends it. Or set study=single, which drops all of the study's settings."
            )
        elif overriding:
            yield f"{said} {_list_names([variant.name for variant in overriding])}."


def _duplicate_notices(variants: list[Variant]) -> Iterator[str]:
    names = defaultdict(list)
    for variant in variants:
        names[_what_runs(variant)].append(variant.name)
    for same in names.values():
        if len(same) > 1:
            yield f"On this machine {_list_names(same)} are the same config, so any difference between them is noise."


def _list_names(names: list[str]) -> str:
    if len(names) > 4:
        return f"{', '.join(names[:3])} and {len(names) - 3} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
