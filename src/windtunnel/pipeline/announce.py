"""Prints what a plan resolved to, and how long it may take."""

import logging
from collections import defaultdict
from typing import TYPE_CHECKING

from windtunnel.config.load import COMMAND
from windtunnel.config.resolved import format_value
from windtunnel.pipeline.workloads import load_workload
from windtunnel.study.planning.plan import Plan, Variant

if TYPE_CHECKING:  # planning need not import what launches
    from windtunnel.study.running.estimate import RemainingWork

log = logging.getLogger(__name__)


def announce(plan: Plan) -> None:
    machine, rounds = plan.machine, plan.params.repeats
    cores = "1 core" if machine.cores == 1 else f"{machine.cores} cores"
    hardware = f"{len(machine.gpus)} x {machine.gpus[0].name}" if machine.gpus else f"the CPU ({cores})"
    log.info("Study %s on %s. Variants: %d. Rounds: %s.", plan.study, hardware, len(plan.variants), rounds)
    if plan.source:
        log.info("  source: %s", plan.source)
    shown = {key for variant in plan.variants for key in (*variant.automatic, *variant.changes)} - {COMMAND}
    values = [_values(variant, shown) for variant in plan.variants]
    common = {key: value for key, value in values[0].items() if all(other.get(key) == value for other in values)}
    if common:
        log.info("  all: %s", _pairs(common))
    workload = load_workload(plan.workload)
    for variant, own in zip(plan.variants, values, strict=True):
        differing = _pairs({key: value for key, value in own.items() if key not in common})
        details = "; ".join(filter(None, [workload.describe(variant), differing]))
        if details == variant.name:  # as a short command is
            log.info("  %s", details)
        else:
            log.info("  %s: %s", variant.name, details or "as above")
    for notice in plan.notices:
        log.warning("%s", notice)
    concerned = defaultdict(list)
    for variant in plan.variants:
        for notice in variant.notices:
            concerned[notice].append(variant.name)
    for notice, names in concerned.items():
        log.warning("%s", notice if len(names) == len(plan.variants) else f"{', '.join(names)}: {notice}")


def announce_work(plan: Plan, remaining: "RemainingWork") -> None:
    said = [f"Trials: {remaining.trials:,}. Already stored: {remaining.stored:,}."]
    others = {"Re-timings": remaining.retimings, "Warm-ups": remaining.warm_ups, "Profiles": remaining.profiles}
    said += [f"{kind} to run: {count:,}." for kind, count in others.items() if count]
    if remaining.seconds is None:
        said.append("There is no estimate of the time yet.")
    elif remaining.seconds:
        basis = " and ".join(remaining.bases) or "the number of launches"
        said.append(f"A rough estimate of the time, from {basis}: {_roughly(remaining.seconds)}.")
    if plan.params.repeats == "auto":
        said.append(f"More rounds may follow, up to {plan.params.measure.budget_minutes:g} minutes of trials.")
    log.info("%s", " ".join(said))


def _roughly(seconds: float) -> str:
    """To two digits, in the largest unit that gives 2 or more."""
    units = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), units[-1])
    return f"{float(f'{seconds / size:.2g}'):,g} {name}"


def _values(variant: Variant, keys: set[str]) -> dict[str, str]:
    values = variant.settings | dict.fromkeys(variant.measured, "measured")
    left_to_the_data = {key for key in variant.automatic if values.get(key) is None}
    return {key: format_value(value) for key, value in values.items() if key in keys and key not in left_to_the_data}


def _pairs(values: dict[str, str]) -> str:
    return " ".join(f"{key.removeprefix('train.')}={value}" for key, value in values.items())
