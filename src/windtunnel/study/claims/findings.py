"""Decides whether each claim of a study holds: its figure's interval must lie within the claim's limits.

`evidence` supplies the measured values, and says when a run can't test a claim. The findings go to claims.json.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal

from windtunnel.config.resolved import Frozen
from windtunnel.study.claims.claim import SCORES, TIMED_IN_TRIALS, Claim
from windtunnel.study.claims.evidence import Evidence
from windtunnel.study.planning.plan import Plan
from windtunnel.study.store.records import Profile, Trial
from windtunnel.study.verdicts.decide import ROUNDING, least_spread, time_tail
from windtunnel.study.verdicts.intervals import Differences, Gains
from windtunnel.study.verdicts.rounds import rules_of
from windtunnel.study.verdicts.summary import Interval, Rules

Outcome = Literal["holds", "does not hold here", "unresolved", "not testable here"]
Cell = tuple[str, str | None]
_COUNTED = ("kernel_calls", "operator_cpu_bytes", "operator_gpu_bytes")  # no clock enters them, so one profile will do


class Reading(Frozen):
    """A claim's figure for one variant or pair, or its mean over several."""

    cells: tuple[Cell, ...]
    samples: int  # rounds, or pairs of profiles
    value: Interval  # 95%, and wider for the number of readings, for `repeats: auto` and for skewed times
    outcome: Outcome


class Finding(Frozen):
    claim: Claim
    outcome: Outcome
    reason: str
    readings: tuple[Reading, ...] = ()  # what was measured, even where it can't test the claim


def check_claims(plan: Plan, trials: Sequence[Trial], profiles: Sequence[Profile]) -> list[Finding]:
    evidence = Evidence(plan, trials, profiles)
    findings = []
    for claim in plan.claims:
        if claim.figure == "metric":
            claim = claim.model_copy(update={"metric": plan.metric})
        findings.append(_finding(claim, evidence, rules_of(plan)))
    return findings


def _finding(claim: Claim, evidence: Evidence, rules: Rules) -> Finding:
    if claim.untestable:
        return Finding(claim=claim, outcome="not testable here", reason=claim.untestable)
    readings = tuple(_readings(claim, evidence, rules))
    obstacle = evidence.obstacle(claim)
    if obstacle is None:
        outcome, reason = _decided(claim, readings)
    else:
        readings = tuple(_unless_testable(reading, claim, evidence) for reading in readings)
        outside = sum(reading.outcome == "does not hold here" for reading in readings)
        if not outside:
            undecided = tuple(reading.model_copy(update={"outcome": "not testable here"}) for reading in readings)
            return Finding(claim=claim, outcome="not testable here", reason=obstacle, readings=undecided)
        outcome = "does not hold here"  # whatever the other cases would show
        reason = f"It fails in {outside} of its {len(claim.cells)} cases, although not all were tested. {obstacle}"
    if outcome == "holds" and claim.figure in SCORES and evidence.diverged(claim):
        outcome, reason = "unresolved", "Some of its trials diverged, so those that finished can't show that it holds."
    noise = " The timings are flagged as noisy." if evidence.noisy(claim) else ""
    return Finding(claim=claim, outcome=outcome, reason=reason + noise, readings=readings)


def _unless_testable(reading: Reading, claim: Claim, evidence: Evidence) -> Reading:
    """Keep a reading's outcome only if it is of one case, which the run could test on its own."""
    if claim.over == "each" and not evidence.obstacle(claim.model_copy(update={"cells": reading.cells})):
        return reading
    return reading.model_copy(update={"outcome": "not testable here"})


def _readings(claim: Claim, evidence: Evidence, rules: Rules) -> Iterator[Reading]:
    values = {cell: seen for cell in claim.cells if (seen := evidence.values(claim, cell))}
    groups = [tuple(values)] if claim.over == "mean" and values else [(cell,) for cell in values]
    cases = 1 if claim.over == "mean" else len(claim.cells)  # with those that were not measured
    for cells in groups:
        if samples := _samples(claim, cells, values):
            step = max(evidence.step(claim, name) for name, _ in cells) if claim.in_percent else 0.0
            found = Differences.of(samples, least_spread(step, 1 + claim.compares))
            if claim.figure in TIMED_IN_TRIALS or _profiled_in_rounds(claim, values):  # allow for skewed noise
                found = Gains(found.count, found.mean, found.spread, found.spread, found.spread)
            # A single profile is looked at once, however often the rounds are.
            is_single = claim.from_profiles and not _profiled_in_rounds(claim, values)
            tail = time_tail(found.count, Rules() if is_single else rules, cases)
            value = _possible(found.interval(tail), claim) if claim.figure in SCORES else found.ratio(tail)
            if claim.figure in _COUNTED:
                value = Interval(estimate=value.estimate, low=value.estimate, high=value.estimate)
            yield Reading(cells=cells, samples=found.count, value=value, outcome=_outcome(value, claim))


def _possible(value: Interval, claim: Claim) -> Interval:
    """After few rounds, Student's bounds can lie where no percentage can."""
    if value.low is None or value.high is None or not claim.in_percent:
        return value
    return Interval(
        estimate=value.estimate, low=max(value.low, -1.0 if claim.compares else 0.0), high=min(value.high, 1.0)
    )


def _profiled_in_rounds(claim: Claim, values: dict[Cell, dict[int, float]]) -> bool:
    return claim.from_profiles and all(len(own) > 1 for own in values.values())


def _samples(claim: Claim, cells: Sequence[Cell], values: dict[Cell, dict[int, float]]) -> list[float]:
    """One for each round. With a single profile of each variant, the cells are the samples, if none shares one."""
    if claim.from_profiles and not _profiled_in_rounds(claim, values):
        names = [name for cell in cells for name in cell if name is not None]
        each = [fmean(values[cell].values()) for cell in cells]
        return each if len(set(names)) == len(names) else [fmean(each)]
    rounds = defaultdict(list)
    for cell in cells:
        for seed, value in values[cell].items():
            rounds[seed].append(value)
    return [fmean(own) for own in rounds.values() if len(own) == len(cells)]


def _outcome(value: Interval, claim: Claim) -> Outcome:
    low, high = claim.limits
    rounding = ROUNDING if claim.in_percent else ROUNDING * abs(value.estimate or 0.0)
    low, high = low - rounding, high + rounding
    least, most = (-math.inf, math.inf) if value.low is None or value.high is None else (value.low, value.high)
    if low <= least and most <= high:
        return "holds"
    return "does not hold here" if most < low or least > high else "unresolved"


def _decided(claim: Claim, readings: Sequence[Reading]) -> tuple[Outcome, str]:
    if not readings:
        return "unresolved", "No round was finished by all its variants."
    outside = sum(reading.outcome == "does not hold here" for reading in readings)
    undecided = [reading for reading in readings if reading.outcome == "unresolved"]
    noun = "count" if claim.figure in _COUNTED else "interval"

    def some(count: int) -> str:
        return f"The {noun}" if len(readings) == 1 else f"In {count} of {len(readings)} cases the {noun}"

    if outside:
        return "does not hold here", f"{some(outside)} lies outside the limits."
    if not undecided:
        return "holds", f"{some(len(readings))} lies within the limits."
    if all(reading.samples > 1 for reading in undecided):
        remedy = "" if claim.from_profiles else " More rounds would narrow it."
        return "unresolved", f"{some(len(undecided))} crosses a limit.{remedy}"
    if claim.from_profiles:
        return "unresolved", "One profile of each variant gives no interval."
    return "unresolved", "One trial gives no interval: run 3 rounds or more."
