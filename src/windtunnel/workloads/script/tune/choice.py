"""Chooses among the confirmed finalists of `windtunnel tune`, and says no more than their verdicts show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from windtunnel.config.metric import Metric
from windtunnel.report import numbers as n
from windtunnel.report.wording import deciding_speedups, endings
from windtunnel.study.planning.plan import Plan
from windtunnel.study.store.records import Trial
from windtunnel.study.verdicts.summary import Summary, VariantSummary
from windtunnel.study.verdicts.winner import rivals
from windtunnel.workloads.script.settings import switches_of
from windtunnel.workloads.script.switch_table import keeps_arithmetic
from windtunnel.workloads.script.verdicts import switch_outcomes

AS_WRITTEN = "Run it as written."


@dataclass(frozen=True)
class Choice:
    name: str | None = None  # of the finalist; None for the script as written
    switches: dict[str, Any] = field(default_factory=dict)  # by name
    sentences: tuple[str, ...] = ()
    is_confirmed: bool = False  # it was shown to be faster, and to keep the metric if there is one


def choose(plan: Plan, trials: Sequence[Trial], summary: Summary) -> Choice:
    """Choose the fastest finalist that is `faster` and `kept`, and that finished every trial.

    Failing that, one that keeps the arithmetic is chosen while its metric is only `unresolved`, since it would be
    chosen without any metric. It is not called confirmed.
    """
    finalists = sorted(rivals(summary), key=lambda one: one.speedup.estimate or 0.0, reverse=True)
    used = {one.name: _switches_with_effect(plan, trials, one.name) for one in finalists}
    faster = [one for one in finalists if one.time_verdict == "faster" and not one.failures and used[one.name]]
    confirmed = [one for one in faster if one.metric_verdict in ("kept", None)]
    safe = [one for one in faster if one.metric_verdict == "unresolved" and keeps_arithmetic(used[one.name])]
    chosen = next(iter([*confirmed, *safe]), None)
    passed_over = finalists if chosen is None else finalists[: finalists.index(chosen)]
    sentences = [_why_not(one, summary.metric) for one in passed_over]
    if chosen is not None:
        sentences += [*_gain(chosen, summary), *_fallbacks(trials, chosen.name, used[chosen.name])]
    undecided = [one for one in (*passed_over, *filter(None, [chosen])) if _is_undecided(one)]
    if undecided and plan.params.repeats != "auto":
        sentences.append("To settle what is unresolved, run the same command with --repeats auto.")
    elif undecided:
        minutes = 4 * plan.params.measure.budget_minutes
        sentences.append(f"To allow more rounds, add --repeats auto -S measure.budget_minutes={minutes:g}.")
    if chosen is None:
        return Choice(sentences=(*sentences, AS_WRITTEN))
    return Choice(chosen.name, used[chosen.name], tuple(sentences), bool(confirmed))


def _switches_with_effect(plan: Plan, trials: Sequence[Trial], name: str) -> dict[str, Any]:
    outcomes = [outcome for trial in trials if trial.variant == name for outcome in switch_outcomes(trial)]
    acted = {outcome.key for outcome in outcomes if outcome.had_effect}
    return {switch: value for switch, value in switches_of(plan.variant(name)).items() if f"train.{switch}" in acted}


def _is_undecided(one: VariantSummary) -> bool:
    is_out = one.failures or one.metric_verdict == "lost" or one.time_verdict in ("slower", "same")
    return not is_out and "unresolved" in (one.time_verdict, one.metric_verdict)


def _why_not(one: VariantSummary, metric: Metric | None) -> str:
    if one.failures:
        return f"{one.name} is ruled out: of its trials, {endings(one.failures)}."
    if metric and one.metric_verdict == "lost":
        return f"{one.name} is ruled out: its {metric.name} is worse than the tolerance allows."
    if one.time_verdict != "faster":
        return f"{one.name} was not shown to be faster."
    if metric and one.metric_verdict == "unresolved":
        return f"{one.name} is faster, but was not shown to keep its {metric.name}."
    return f"None of the switches of {one.name} acted in its whole runs."


def _gain(one: VariantSummary, summary: Summary) -> Iterator[str]:
    metric, steady = summary.metric, one.steady_speedup.estimate
    rate = f", with {n.times(steady)} the steps a second" if steady else ""
    yield (
        f"{one.name} is {n.times(one.speedup.estimate)} as fast from launch to exit "
        f"({deciding_speedups(one, summary.rules)}){rate}."
    )
    if metric is None:
        yield "Its switches keep the arithmetic. With --minimize or --maximize, lower precisions are tried too."
    elif one.metric_verdict == "kept":
        yield f"It keeps its {metric.name} within {metric.format_tolerance()}."
    else:
        yield (
            f"Its switches keep the arithmetic, but its {metric.name} varies too much to show that it is within "
            f"{metric.format_tolerance()}. Check that in your own run."
        )


def _fallbacks(trials: Sequence[Trial], name: str, used: dict[str, Any]) -> Iterator[str]:
    """Name the switches that the measured gain includes, although they did not act everywhere."""
    outcomes = [outcome for trial in trials if trial.variant == name for outcome in switch_outcomes(trial)]
    for key in dict.fromkeys(outcome.key for outcome in outcomes if not outcome.acted):
        if key.removeprefix("train.") in used:
            yield f"{key} acted only in part, and the report says where."
