"""The sentence that answers a study's question. It never claims more than the verdicts do."""

from collections import Counter
from collections.abc import Iterator, Sequence

from windtunnel.config.metric import Metric
from windtunnel.report import numbers as n
from windtunnel.report.wording import endings, improvement, more_rounds, named, worsening
from windtunnel.study.verdicts.summary import Summary, VariantSummary
from windtunnel.study.verdicts.winner import front_runner, improving_metric, losing_metric, peers

STANDINGS = {
    "unresolved": ("is unresolved", "are unresolved"),
    "same": ("takes the same time", "take the same time"),
    "slower": ("is slower", "are slower"),
    "unpaired": ("could not be compared", "could not be compared"),
}


def conclusion(summary: Summary) -> str:
    if not any(variant.finished for variant in summary.variants):
        failures = sum((Counter(variant.failures) for variant in summary.variants), Counter[str]())
        return f"There is no answer, as no trial finished{': ' if failures else ''}{endings(failures)}."
    apart = [variant for variant in summary.variants if variant.differs_in]
    if apart and not peers(summary):
        return _other_work(summary.variants, summary.metric) + _doubts(summary.variants)
    return _among_peers(summary) + (f" {_left_aside(apart)}" if apart else "")


def _among_peers(summary: Summary) -> str:
    reference, others = summary.variant(summary.reference), peers(summary)
    if not reference.finished:
        return f"There is no verdict, as no trial of the reference, {named(reference.name)}, finished."
    if reference.resumed == reference.finished:
        return _untimed(reference, summary.metric, alone=not others)
    if not others:
        return _alone(reference, summary.metric) + _doubts([reference])
    if winner := front_runner(summary):
        said = " ".join([_faster(winner, summary), *_gains(summary)])
        return said + _without_times(others) + _doubts([winner, reference])
    if max(variant.pairs for variant in others) == 1:
        return _one_pair(others, reference) + _losses(summary) + _doubts(summary.variants)
    quality = [*_gains(summary)] or [*_no_gain(others, summary)]
    return " ".join([*quality, _none_faster(others, summary)]) + _losses(summary) + _doubts(summary.variants)


def timing_only(variant: VariantSummary) -> bool:
    """`Variant.timing_only` as the summary records it, since `judge` prints summaries that have no plan."""
    return any(note.kind == "synthetic" for note in variant.notes)


def several_views(variant: VariantSummary) -> bool:
    return any(note.kind == "views" for note in variant.notes)


def _gain(variant: VariantSummary) -> float:
    return variant.speedup.estimate or 0.0


def _alone(variant: VariantSummary, metric: Metric | None) -> str:
    reached = f" and {_reaches(variant, metric)}" if metric and not timing_only(variant) else ""
    time = n.duration(variant.means.seconds.total)
    return f"{named(variant.name)} takes {time} from start to finish{reached}; no other variant was compared with it."


def _reaches(variant: VariantSummary, metric: Metric) -> str:
    return f"reaches {metric.format_value(variant.means.metric)} {metric.name}"


def _untimed(reference: VariantSummary, metric: Metric | None, alone: bool) -> str:
    name, remedy = named(reference.name), "Measure again with --fresh."
    if not alone:
        return f"There is no verdict on time, as every finished trial of the reference, {name}, was resumed. {remedy}"
    reached = f" It {_reaches(reference, metric)}." if metric and not timing_only(reference) else ""
    return f"{name} has no time, as every finished trial of it was resumed.{reached} {remedy}"


def _without_times(others: Sequence[VariantSummary]) -> str:
    """Any of them may be faster than the winner."""
    names = [named(variant.name) for variant in others if variant.resumed_pairs and not variant.pairs]
    return f" Resumed trials left {n.listed(names)} without a time." if names else ""


def _differing(variants: Sequence[VariantSummary]) -> list[str]:
    kinds = {kind for variant in variants for kind in variant.differs_in}
    differing = []
    if "model" in kinds:
        differing.append("model")
    if kinds - {"model"}:
        differing.append("data")
    return differing


def _left_aside(apart: Sequence[VariantSummary]) -> str:
    what = " or ".join(_differing(apart))
    if len(apart) == 1:
        return f"{named(apart[0].name)} differs in its {what}, so its time is that of other work."
    return f"{len(apart)} more variants differ in their {what}, so their times are those of other work."


def _other_work(variants: Sequence[VariantSummary], metric: Metric | None) -> str:
    said = f"The variants differ in their {' or '.join(_differing(variants))}, so a shorter time is no free speed-up."
    timed = sorted((seconds, v.name) for v in variants if (seconds := v.means.seconds.total) is not None)
    if len(timed) > 1:
        first, last = (f"{n.duration(seconds)} ({name})" for seconds, name in (timed[0], timed[-1]))
        said += f" Their mean times run from {first} to {last}."
    if metric is None:
        return said
    values = "accuracies" if metric.is_accuracy else f"values of {metric.name}"
    if any("test_set" in variant.differs_in for variant in variants):
        return f"{said} {values[0].upper()}{values[1:]} on different data sets are not compared."
    scored = [(v.means.metric, v.name) for v in variants if v.means.metric is not None and not timing_only(v)]
    if len(scored) > 1:
        first, last = (f"{metric.format_value(value)} ({name})" for value, name in (min(scored), max(scored)))
        said += f" Their {values} run from {first} to {last}."
    return said


def _faster(winner: VariantSummary, summary: Summary) -> str:
    speed = f"{named(winner.name)} is {n.times(_gain(winner))} as fast as {named(summary.reference)} in total time"
    said = f"{speed}, {_quality(winner, summary.metric)}"
    faster = [variant for variant in peers(summary) if variant.time_verdict == "faster"]
    top = max(faster, key=_gain)
    if _gain(top) <= _gain(winner):
        return f"{said}."
    return f"{said}; {named(top.name)} reaches {n.times(_gain(top))}, but {_catch(top, summary.metric)}."


def _catch(variant: VariantSummary, metric: Metric | None) -> str:
    """Say why a variant that is faster than the winner is not the answer."""
    if variant.not_learned:
        return "did not learn"
    if metric is None:
        return "diverges"
    if variant.metric_verdict != "lost":
        return f"its {metric.name} is unresolved"
    return "loses accuracy" if metric.is_accuracy else f"its {metric.name} is worse"


def _quality(variant: VariantSummary, metric: Metric | None) -> str:
    """Say what is known of the winner's quality, as the second half of the answer."""
    if metric and timing_only(variant):
        return f"in a run for timing only, which says nothing of {metric.name}"
    if variant.not_learned:
        return "but it did not learn"
    if "diverged" in variant.failures and variant.metric_verdict in ("lost", None):
        return "but it diverges"
    if metric is None:
        return "with no metric to show that its results are as good"
    tolerance = metric.format_tolerance()
    if variant.metric_verdict == "kept":
        return f"and keeps {metric.name} (a {worsening(metric)} above {tolerance} is ruled out)"
    if variant.metric_verdict == "lost" and metric.is_accuracy:
        return f"but loses more than {tolerance} of accuracy"
    if variant.metric_verdict == "lost":
        return f"but its {metric.name} is worse by more than {tolerance}"
    unresolved = f"but whether it keeps {metric.name} is unresolved"
    more = more_rounds(variant.metric_more_rounds)
    return f"{unresolved} ({more})" if more else unresolved


def _one_pair(others: Sequence[VariantSummary], reference: VariantSummary) -> str:
    seen = _as_measured(max(others, key=_gain), reference.name)
    return f"One pair of trials gives no verdict: {seen}, which may be noise until more rounds confirm it."


def _as_measured(variant: VariantSummary, reference: str) -> str:
    return f"{named(variant.name)} ran {n.times(_gain(variant))} as fast as {named(reference)}"


def _none_faster(others: Sequence[VariantSummary], summary: Summary) -> str:
    groups: dict[str, list[str]] = {standing: [] for standing in STANDINGS}
    for variant in others:
        groups[variant.time_verdict if variant.pairs else "unpaired"].append(named(variant.name))
    if len(groups["slower"]) == len(others):
        who = named(others[0].name) if len(others) == 1 else "Every other variant"
        return f"{who} is slower than {named(summary.reference)} in total time."
    if groups["unresolved"] and len(others) == 1:
        return (
            f"The rounds are too few or too noisy for a verdict on time: {_as_measured(others[0], summary.reference)}."
        )
    if groups["unresolved"] or groups["unpaired"]:
        claim = f"No variant is shown to be faster than {named(summary.reference)}"
    else:
        claim = f"No variant beats {named(summary.reference)} by more than {n.setting(summary.rules.margin)}%"
    parts = [
        f"{n.listed(names) if len(names) < 3 else f'{len(names)} variants'} {STANDINGS[key][len(names) > 1]}"
        for key, names in groups.items()
        if names
    ]
    return f"{claim}: {'; '.join(parts)}."


def _gains(summary: Summary) -> Iterator[str]:
    better = improving_metric(summary)
    if better and summary.metric:
        top, *others = better
        who, reference = named(top.name), named(summary.reference)
        yield f"{who} has a better {summary.metric.name} than {reference} ({improvement(top, summary.metric)})."
        if others:
            yield f"So {'do' if others[1:] else 'does'} {n.listed([named(other.name) for other in others], most=3)}."


def _no_gain(others: Sequence[VariantSummary], summary: Summary) -> Iterator[str]:
    """Whoever chose another score than accuracy is asking about that score, and not only about time."""
    metric = summary.metric
    scored = [one for one in others if one.metric_bounds.low is not None and one.metric_verdict != "lost"]
    if scored and metric and metric.is_score and not metric.is_accuracy:
        top = max(scored, key=lambda one: metric.sign * (one.metric_change.estimate or 0.0))
        claim = f"No variant is shown to have a better {metric.name} than {named(summary.reference)}"
        yield f"{claim} ({named(top.name)}: {improvement(top, metric)})."


def _losses(summary: Summary) -> str:
    names = [named(variant.name) for variant in losing_metric(summary)]
    if not names or summary.metric is None:
        return ""
    who = n.listed(names) if len(names) < 3 else f"{len(names)} variants"
    if summary.metric.is_accuracy:
        return f" {who} {'lose' if names[1:] else 'loses'} accuracy."
    return f" {who} {'have' if names[1:] else 'has'} a worse {summary.metric.name}."


def _doubts(variants: Sequence[VariantSummary]) -> str:
    """What the sentence must not be quoted without."""
    counts = {
        "did not finish": sum(variant.trials - variant.finished for variant in variants),
        "did not learn": sum(variant.not_learned for variant in variants),
        "had to resume, and gave no time": sum(variant.resumed for variant in variants),
    }
    troubles = "; ".join(f"{count} {what}" for what, count in counts.items() if count)
    trials = sum(variant.trials for variant in variants)
    doubts = f" Of the {n.counted(trials, 'trial')} behind this, {troubles}." if troubles else ""
    noisy = " The timings are flagged as noisy." if any(v.noise for v in variants) else ""
    return doubts + noisy + _augmented(variants)


def _augmented(variants: Sequence[VariantSummary]) -> str:
    names = [named(variant.name) for variant in variants if several_views(variant)]
    if not names:
        return ""
    who = n.listed(names) if len(names) < 3 else f"{len(names)} variants"
    return f" Accuracy is with test-time augmentation{f' for {who}' if len(names) < len(variants) else ''}."
