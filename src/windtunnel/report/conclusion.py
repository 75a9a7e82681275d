"""The sentence that answers a study's question. It never claims more than the verdicts do."""

from collections import Counter
from collections.abc import Sequence

from windtunnel.report import numbers as n
from windtunnel.report.wording import allowed_loss, endings, more_rounds, named
from windtunnel.study.verdicts.summary import Summary, VariantSummary

STANDINGS = {
    "unresolved": ("is unresolved", "are unresolved"),
    "same": ("takes the same time", "take the same time"),
    "slower": ("is slower", "are slower"),
    "unpaired": ("could not be compared", "could not be compared"),
}


def conclusion(summary: Summary) -> str:
    reference, others = summary.variant(summary.reference), rivals(summary)
    if not any(variant.finished for variant in summary.variants):
        failures = sum((Counter(variant.failures) for variant in summary.variants), Counter[str]())
        return f"There is no answer, as no trial finished{': ' if failures else ''}{endings(failures)}."
    if not reference.finished:
        return f"There is no verdict, as no trial of the reference, {named(reference.name)}, finished."
    if not others:
        return _alone(reference) + _doubts([reference])
    if winner := front_runner(summary):
        return _faster(winner, summary) + _doubts([winner, reference])
    if max(variant.pairs for variant in others) == 1:
        return _one_pair(others, reference) + _doubts(summary.variants)
    return _none_faster(others, summary) + _doubts(summary.variants)


def rivals(summary: Summary) -> list[VariantSummary]:
    return [variant for variant in summary.variants if variant.name != summary.reference]


def front_runner(summary: Summary) -> VariantSummary | None:
    """The best variant; without one, the fastest of the faster ones, those that lost accuracy last."""
    if summary.best is not None:
        return summary.variant(summary.best)
    faster = [variant for variant in rivals(summary) if variant.time_verdict == "faster"]
    return max(faster, key=lambda v: (v.accuracy_verdict != "lost", _gain(v)), default=None)


def timing_only(variant: VariantSummary) -> bool:
    return any(note.kind == "synthetic" for note in variant.notes)


def _gain(variant: VariantSummary) -> float:
    return variant.speedup.estimate or 0.0


def _alone(variant: VariantSummary) -> str:
    reached = "" if timing_only(variant) else f" and reaches {n.percent(variant.means.accuracy)} accuracy"
    time = n.duration(variant.means.seconds.total)
    return f"{named(variant.name)} takes {time} from start to finish{reached}; no other variant was compared with it."


def _faster(winner: VariantSummary, summary: Summary) -> str:
    speed = (
        f"{named(winner.name)} is {n.times(_gain(winner))} as fast as {named(summary.reference)} from start to finish"
    )
    faster = [variant for variant in rivals(summary) if variant.time_verdict == "faster"]
    top = max(faster, key=_gain)
    if _gain(top) <= _gain(winner):
        return f"{speed}, {_accuracy(winner, summary)}."
    catch = "loses accuracy" if top.accuracy_verdict == "lost" else "its accuracy is unresolved"
    return f"{speed}, {_accuracy(winner, summary)}; {named(top.name)} reaches {n.times(_gain(top))}, but {catch}."


def _accuracy(variant: VariantSummary, summary: Summary) -> str:
    loss = allowed_loss(summary.rules)
    if timing_only(variant):
        return "on synthetic data, which says nothing of accuracy"
    if variant.accuracy_verdict == "kept":
        return f"and keeps accuracy (a loss above {loss} is ruled out)"
    if variant.accuracy_verdict == "lost":
        return "but it diverges" if "diverged" in variant.failures else f"but loses more than {loss} of accuracy"
    more = more_rounds(variant.accuracy_more_rounds)
    return f"but whether it keeps accuracy is unresolved{f' ({more})' if more else ''}"


def _one_pair(others: Sequence[VariantSummary], reference: VariantSummary) -> str:
    top = max(others, key=_gain)
    seen = f"{named(top.name)} ran {n.times(_gain(top))} as fast as {named(reference.name)}"
    return f"One pair of trials gives no verdict: {seen}, which may be noise until more rounds confirm it."


def _none_faster(others: Sequence[VariantSummary], summary: Summary) -> str:
    groups: dict[str, list[str]] = {standing: [] for standing in STANDINGS}
    for variant in others:
        groups[variant.time_verdict if variant.pairs else "unpaired"].append(named(variant.name))
    if len(groups["slower"]) == len(others):
        who = named(others[0].name) if len(others) == 1 else "Every other variant"
        return f"{who} is slower than {named(summary.reference)} from start to finish."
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


def _doubts(variants: Sequence[VariantSummary]) -> str:
    """What the sentence must not be quoted without."""
    failed = sum(variant.trials - variant.finished for variant in variants)
    trials = sum(variant.trials for variant in variants)
    doubts = f" Of the {trials} trials behind this, {failed} did not finish." if failed else ""
    return doubts + (" The timings are flagged as noisy." if any(v.noise for v in variants) else "")
