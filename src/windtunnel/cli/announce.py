"""Prints what a plan resolved to."""

import logging
from collections import defaultdict

from windtunnel.config.resolved import flatten, spell
from windtunnel.study.plan import Plan, Variant

log = logging.getLogger(__name__)


def announce(plan: Plan) -> None:
    machine, rounds = plan.machine, plan.params.repeats
    hardware = f"{len(machine.gpus)} x {machine.gpus[0].name}" if machine.gpus else f"the CPU ({machine.cores} cores)"
    log.info("Study %s on %s. Variants: %d. Rounds: %s.", plan.study, hardware, len(plan.variants), rounds)
    shown = {key for variant in plan.variants for key in (*variant.automatic, *variant.changes)}
    values = [_values(variant, shown) for variant in plan.variants]
    common = {key: value for key, value in values[0].items() if all(other[key] == value for other in values)}
    log.info("  all: %s", _pairs(common))
    for variant, own in zip(plan.variants, values, strict=True):
        steps = f"effective batch {variant.config.effective_batch}, {variant.steps:,} steps"
        differing = _pairs({key: value for key, value in own.items() if key not in common})
        log.info("  %s: %s", variant.name, "; ".join(filter(None, [steps, differing])))
    for notice in plan.notices:
        log.warning("%s", notice)
    concerned = defaultdict(list)
    for variant in plan.variants:
        for notice in variant.notices:
            concerned[notice].append(variant.name)
    for notice, names in concerned.items():
        log.warning("%s", notice if len(names) == len(plan.variants) else f"{', '.join(names)}: {notice}")


def _values(variant: Variant, keys: set[str]) -> dict[str, str]:
    return {key: spell(value) for key, value in flatten(variant.config.model_dump()).items() if key in keys}


def _pairs(values: dict[str, str]) -> str:
    return " ".join(f"{key.removeprefix('train.')}={value}" for key, value in values.items())
