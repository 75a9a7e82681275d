"""Turns the decisions of `decide` into a summary: each verdict with its bounds and a sentence that gives its reason.

`windtunnel judge` stops here. For a study, `summarise` adds what only whole trial records can tell.
"""

from collections import Counter
from statistics import fmean
from typing import Any

from windtunnel.config.metric import Metric
from windtunnel.study.verdicts.decide import (
    ROUNDING,
    Paired,
    Rounds,
    Run,
    alpha_at,
    more_rounds,
    other_work,
    slowdown_ruled_out,
    time_tail,
    time_verdict,
    winner_tail,
)
from windtunnel.study.verdicts.intervals import Gains
from windtunnel.study.verdicts.summary import (
    Comparison,
    Interval,
    Means,
    MeanSeconds,
    Note,
    Rules,
    Summary,
    VariantSummary,
    accuracy_fields,
)
from windtunnel.study.verdicts.winner import best_variant

TOO_FEW = ("No round was finished by both.", "One pair of trials gives no interval: run 3 rounds or more.")
IS_REFERENCE = "It is the reference."
AGAIN = "Measure again with --fresh, or a new value of measure.fresh."
ENDINGS = {"out_of_memory": "ran out of memory", "unsupported": "could not run here"}


def judge_runs(table: dict[str, Rounds], reference: str, rules: Rules) -> Summary:
    """Every variant against the reference."""
    comparisons = sum(bool(rounds) for name, rounds in table.items() if name != reference)
    variants = [_variant(table, name, reference, rules, comparisons) for name in table]
    return Summary(
        reference=reference,
        metric=rules.metric,
        variants=tuple(variants),
        best=best_variant(variants),
        rules=rules,
        comparisons=comparisons,
    )


def compare(name: str, against: str, own: Rounds, other: Rounds, rules: Rules, comparisons: int) -> Comparison:
    """Judge one variant against another. The verdict on time allows for this many comparisons."""
    paired = Paired.of(own, other, rules.metric)
    gains = paired.gains
    return Comparison(
        name=name,
        against=against,
        pairs=gains.count,
        resumed_pairs=paired.resumed,
        differs_in=other_work(own, other),
        speedup=gains.plain().ratio(),
        speedup_bounds=speedup_bounds(gains, rules, comparisons),
        time_verdict=time_verdict(gains, rules, comparisons),
        time_reason=_time_obstacle(paired) or _time_reason(gains, rules, comparisons),
        time_more_rounds=more_rounds(gains, lambda sample: time_verdict(sample, rules, comparisons)),
        slowdown_ruled_out=slowdown_ruled_out(gains, rules, comparisons),
        metric_base=paired.base,
        metric_improved=paired.metric_improved(rules, comparisons),
        **_metric_fields(paired, own, rules),
    )


def _metric_fields(paired: Paired, own: Rounds, rules: Rules) -> dict[str, Any]:
    metric, changes = rules.metric, paired.changes
    if metric is None:
        return {}
    obstacle = _metric_obstacle(paired, own, metric, rules)
    bounds = changes.interval(alpha_at(changes.count, rules))
    more = more_rounds(changes, lambda sample: paired.test_metric(sample, metric, rules))
    return accuracy_fields(
        metric,
        metric_change=changes.interval(),
        metric_bounds=Interval(estimate=bounds.estimate) if obstacle else bounds,
        metric_verdict=paired.metric_verdict(rules),
        metric_reason=obstacle or _metric_reason(paired, metric, rules),
        metric_more_rounds=more if paired.metric_testable else None,
    )


def speedup_bounds(gains: Gains, rules: Rules, comparisons: int) -> Interval:
    if time_verdict(gains, rules, comparisons) == "same":
        return gains.ratio(time_tail(gains.count, rules, 1))
    return gains.ratio(winner_tail(gains.count, rules, comparisons))


def _variant(table: dict[str, Rounds], name: str, reference: str, rules: Rules, comparisons: int) -> VariantSummary:
    runs, metric = table[name].values(), rules.metric
    finished = [run for run in runs if run.status == "ok"]
    seconds = [run.time for run in finished if run.time is not None]
    values = [run.metric for run in finished if run.metric is not None]
    failures = Counter(run.status for run in runs if run.status != "ok")
    judged = dict(compare(name, reference, table[name], table[reference], rules, comparisons))
    notes = _failure_notes(failures, len(runs)) + _resumed_notes(finished, metric)
    if metric and any(run.timing_only for run in runs):
        notes.append(Note(kind="synthetic", text=f"It is for timing only: its {metric.name} means nothing."))
    if name == reference:
        judged["time_reason"] = IS_REFERENCE
        if metric:
            judged |= accuracy_fields(metric, metric_reason=IS_REFERENCE)
    else:
        notes += _spread_notes(Paired.of(table[name], table[reference], metric), metric)
    return VariantSummary(
        **judged,
        trials=len(runs),
        finished=len(finished),
        failures=dict(sorted(failures.items())),
        resumed=sum(run.resumed for run in finished),
        not_learned=sum(run.not_learned for run in finished),
        means=Means(
            seconds=MeanSeconds(total=fmean(seconds) if seconds else None),
            **accuracy_fields(metric, metric=fmean(values) if values else None),
        ),
        notes=tuple(notes),
    )


def _time_obstacle(paired: Paired) -> str | None:
    if not (paired.resumed or paired.not_retimed) or paired.gains.count > 1:
        return None
    left = "one pair gives no interval" if paired.gains.count else "no times can be compared"
    pairs = paired.resumed + paired.not_retimed + paired.gains.count
    if paired.not_retimed:
        return f"Different commands timed the two trials in {paired.not_retimed} of {pairs} pairs, so {left}."
    return f"A trial was resumed in {paired.resumed} of {pairs} pairs, so {left}."


def _time_reason(gains: Gains, rules: Rules, comparisons: int) -> str:
    if gains.count < 2:
        return TOO_FEW[gains.count]
    verdict, bounds = time_verdict(gains, rules, comparisons), speedup_bounds(gains, rules, comparisons)
    allowed = []
    if comparisons > 1 and verdict != "same":
        allowed.append(f"{comparisons} comparisons")
    if rules.sequential:
        allowed.append("a look after each round")
    opening = f"Allowing for {' and '.join(allowed)}, the" if allowed else "The"
    margin = f"{rules.margin * 100:g}%"
    ending = {
        "faster": "so it is faster",
        "slower": "so it is slower",
        "same": f"so the time is the same to within {margin}",
        "unresolved": f"too wide a range to call it faster, slower or the same to within {margin}",
    }[verdict]
    low, high = (_ratio(bound) for bound in (bounds.low, bounds.high) if bound is not None)
    return f"{opening} speed-up may be from {low} to {high}, {ending}."


def _ratio(bound: float) -> str:
    """Three digits or so, and more where they show on which side of 1 it lies."""
    if not 0.01 <= bound < 1e4:
        return "under 0.01" if bound < 1 else "over 9,999"
    if abs(bound - 1) < 0.05:
        return f"{bound:.{4 if abs(bound - 1) < 0.001 else 3}f}"
    return f"{bound:,.{2 if bound < 10 else 0}f}"


def _metric_obstacle(paired: Paired, own: Rounds, metric: Metric, rules: Rules) -> str | None:
    """Say what decides the verdict in place of the test, if anything does."""
    troubles = []
    if any(run.status == "diverged" for run in own.values()):
        troubles.append("diverged")
    if any(run.not_learned for run in own.values()):
        troubles.append("did not learn")
    broke = " or ".join(troubles)
    if paired.broken_alone:
        return f"It {broke} in {paired.broken_alone} of the rounds that the other finished."
    if paired.timing_only:
        return f"This is timing only: {metric.name} means nothing."
    if paired.other_test_set and metric.is_accuracy:
        return "The two are scored on different images, so their accuracies are not compared."
    if paired.other_test_set:
        return f"The two are scored on different data, so {metric.name} is not compared."
    if paired.broken and paired.metric_verdict(rules) != "lost":
        return f"It {broke}, so its trials can't show that {metric.name} is kept."
    if paired.unmeasured and metric.field != "metric":
        return f"The trials of one side did not record {metric.name}. Choose another metric, or train them again."
    if paired.unmeasured:
        return f"No {metric.name} was given."
    return None


def _metric_reason(paired: Paired, metric: Metric, rules: Rules) -> str:
    changes = paired.changes
    if changes.count < 2:
        return TOO_FEW[changes.count]
    bounds = changes.bounds(alpha_at(changes.count, rules))
    if metric.percent:
        unit, (low, high) = " points", (f"{100 * bound:+.2f}" for bound in bounds)
    else:
        unit, (low, high) = "", (metric.format_change(bound) for bound in bounds)
    worst, best = (low, high) if metric.goal == "maximize" else (high, low)
    test = "a one-sided test"
    if rules.sequential:
        test += " that allows for a look after each round"
    found = {
        "kept": f"is {worst}{unit} or better, within",
        "lost": f"is {best}{unit} or worse, beyond",
        "unresolved": f"may be as low as {low}{unit} or as high as {high}, on both sides of",
    }[paired.test_metric(changes, metric, rules)]
    if rules.accuracy_loss is not None:
        return f"By {test}, the change {found} the allowed {rules.accuracy_loss * 100:g}-point loss."
    tolerance = metric.format_tolerance()
    if metric.relative:
        tolerance += f", which is {metric.format_change(metric.limit(paired.base or 0.0))}{unit}"
    return f"By {test}, the change {found} the tolerance of {tolerance}."


def _failure_notes(failures: Counter[str], trials: int) -> list[Note]:
    if not failures:
        return []
    counts = ", ".join(f"{n} {ENDINGS.get(status, status)}" for status, n in sorted(failures.items()))
    left_out = "They are not in its means or intervals."
    return [Note(kind="failed", text=f"{failures.total()} of {trials} trials did not finish: {counts}. {left_out}")]


def _resumed_notes(finished: list[Run], metric: Metric | None) -> list[Note]:
    count = sum(run.resumed for run in finished)
    if not count:
        return []
    which = f"{count} of {len(finished)} finished trials carried on from a checkpoint"
    counts = f"counts for {metric.name}, but " if metric else ""
    effect = f"Such a trial {counts}is in no time, rate, energy or cost."
    if count == len(finished):
        remedy = f"{AGAIN} Give the run the time to finish undisturbed."
    else:
        remedy = "For more timed pairs, raise repeats."
    return [Note(kind="resumed", text=f"{which}. {effect} {remedy}")]


def _spread_notes(paired: Paired, metric: Metric | None) -> list[Note]:
    constant = []
    if paired.gains.count > 1 and paired.gains.spread < ROUNDING:
        constant.append("time ratio")
    size = abs(paired.base or 0.0) + abs(paired.changes.mean)
    if metric and paired.changes.count > 1 and paired.changes.spread <= ROUNDING * size:
        constant.append(f"{metric.name} change")
    doubt = "so its interval has no width. If the figures were rounded, that overstates what is known."
    return [Note(kind="no_spread", text=f"Every pair gave the same {what}, {doubt}") for what in constant]
