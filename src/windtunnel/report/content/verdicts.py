"""The report's verdict charts: speed-ups and changes of the metric, each with its bounds.

There is one chart for the variants, one for a ladder's neighbours, and two for a grid's main effects and interactions.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from windtunnel.config.metric import Metric
from windtunnel.report import axis, wording
from windtunnel.report import numbers as n
from windtunnel.report.blocks import Block, Fold, Forest, Mark, Notes, Panel, Paragraph, Point, Tone, explained
from windtunnel.report.conclusion import several_views, timing_only
from windtunnel.study.results.folder import Results
from windtunnel.study.verdicts.summary import Comparison, Effect, Interval, Rules, Summary, VariantSummary
from windtunnel.study.verdicts.winner import rivals

TONES: dict[str, Tone] = {"faster": "good", "kept": "good", "slower": "bad", "lost": "bad", "same": "level"}
# How far past the estimates an axis follows an interval: two pairs can give one that would flatten the rest.
FURTHEST_RATIO, FURTHEST_POINTS = 2.0, 0.03
TIMING_ONLY = Mark("timing only")
LINES = "lines are the bounds that decide each verdict."
RETIMED = "A re-timed speed-up uses a newer timing of stored trials, so it can differ from the ratio of the mean times."


def chart(results: Results, setting: str) -> Forest:
    summary = results.summary
    rows = [(variant.name, _standing(variant, summary)) for variant in summary.variants]
    unscored = _unscored(summary)
    marks = [_variant_marks(variant, summary, unscored) for variant in summary.variants]
    caption = f"{setting} Against {summary.reference}; {LINES}" if rivals(summary) else setting
    if any(map(_is_retimed, summary.variants)):
        caption += f" {RETIMED}"
    return Forest(
        "verdicts", results.plan.question, caption, "Variant", rows, _panels(marks, summary.rules, rivals(summary))
    )


def key(summary: Summary) -> list[Block]:
    text = f"{LINES.capitalize()} Shaded: same time (within {n.setting(summary.rules.margin)}%)"
    metric = summary.metric
    if metric is None:
        text += "."
    elif metric.is_accuracy:
        text += f", lost accuracy (over {metric.format_tolerance()})."
    else:
        text += f", a {wording.worsening(metric)} of {metric.name} by over {metric.format_tolerance()}."
    if any(map(_is_retimed, summary.variants)):
        text += f" {RETIMED}"
    return [Paragraph(text, aside=True)] if any(variant.pairs for variant in rivals(summary)) else []


def reasons(summary: Summary) -> list[Block]:
    others = rivals(summary)
    unsettled = any(v.pairs > 1 and "unresolved" in (v.time_verdict, v.metric_verdict) for v in others)
    return [_reasons(others, summary.metric, shown=unsettled and len(others) < 4)] if others else []


def rungs(summary: Summary) -> list[Block]:
    if not summary.rungs:
        return []
    rows = [(rung.name, f"against {rung.against}") for rung in summary.rungs]
    unscored = _unscored(summary)
    marks = [_marks(rung, unscored, summary.rules) for rung in summary.rungs]
    panels = _panels(marks, summary.rules, summary.rungs)
    caption = f"Each variant against the one before it; {LINES}"
    forest = Forest("rungs", "Gain over the previous variant", caption, "Variant", rows, panels)
    return [*explained([forest], caption), _reasons(summary.rungs, summary.metric, shown=False)]


def effects(summary: Summary) -> list[Block]:
    main = "Each change on its own, averaged over the other factors."
    both = "What two changes give together, over what they give apart: at 1× they are independent."
    charts = [
        *_effects("main-effects", "Change", main, summary.main_effects, summary),
        *_effects("interactions", "Two changes together", both, summary.interactions, summary),
    ]
    lacking = [wording.effect_name(one) for one in (*summary.main_effects, *summary.interactions) if not one.measured]
    if not lacking:
        return charts
    why = f"Not measured, as no round has the variants to compare: {n.listed(lacking)}."
    return [*charts, Paragraph(why, aside=True)]


def _effects(name: str, heading: str, caption: str, wanted: Sequence[Effect], summary: Summary) -> list[Block]:
    if not (found := [effect for effect in wanted if effect.measured]):
        return []
    synthetic = any(map(timing_only, summary.variants))
    rows, marks = [], []
    for effect in found:
        left_out = f", {n.counted(effect.cells_left_out, 'cell')} left out" if effect.cells_left_out else ""
        rows.append((wording.effect_name(effect), f"{n.counted(effect.rounds, 'round')}{left_out}"))
        speed = _speed(effect, summary.rules, wording.effect_verdict(effect))
        marks.append((speed, TIMING_ONLY if synthetic else _change(effect, summary.metric)))
    caption += " Lines are the bounds that decide each verdict on time"
    caption += f", and 95% intervals of {summary.metric.name}." if summary.metric else "."
    title = name.replace("-", " ").capitalize()
    panels = _panels(marks, summary.rules, judged=None)
    return explained([Forest(name, title, caption, heading, rows, panels)], caption)


def _reasons(comparisons: Sequence[Comparison], metric: Metric | None, shown: bool) -> Fold:
    items = []
    for one in comparisons:
        text = wording.reasoned(one.time_reason, one.time_more_rounds)
        if metric and one.metric_reason:
            quality = wording.reasoned(one.metric_reason, one.metric_more_rounds)
            if quality != text:
                text += f" {metric.title}: {quality}"
        items.append((one.name, text))
    return Fold("How each verdict was reached", [Notes(items)], open=shown)


def _standing(variant: VariantSummary, summary: Summary) -> str:
    """The line under a variant's name: its means, and whatever qualifies them."""
    if not variant.finished:
        return wording.endings(variant.failures)
    parts = [wording.mean_time(variant)]
    if summary.metric and not timing_only(variant):
        parts.append(summary.metric.format_value(variant.means.metric))
    if several_views(variant):
        parts.append("several views")
    if variant.failures:
        parts.append(wording.endings(variant.failures))
    if 0 < variant.resumed < variant.finished:
        parts.append(f"{variant.resumed} resumed")
    if variant.not_learned:
        parts.append("did not learn")
    if variant.differs_in:
        parts.append(wording.other_work(variant))
    if _is_retimed(variant):
        parts.append("re-timed")
    if variant.noise:
        parts.append("noisy")
    if variant.name == summary.best:
        parts.append("best")
    return " · ".join(parts)


def _is_retimed(variant: VariantSummary) -> bool:
    return any(note.kind == "retimed" for note in variant.notes)


def _unscored(summary: Summary) -> set[str]:
    return {variant.name for variant in summary.variants if timing_only(variant)}


def _variant_marks(variant: VariantSummary, summary: Summary, unscored: set[str]) -> tuple[Mark, Mark]:
    if not variant.finished:
        lost = variant.metric_verdict == "lost" and variant.name != summary.reference
        return Mark(wording.unfinished(variant)), Mark(n.UNKNOWN, verdict="lost" if lost else "", tone="bad")
    if variant.name == summary.reference:
        change = TIMING_ONLY if timing_only(variant) else Mark("reference", tone="level", estimate=0.0)
        return Mark("reference", tone="level", estimate=1.0), change
    return _marks(variant, unscored, summary.rules)


def _marks(one: Comparison, unscored: set[str], rules: Rules) -> tuple[Mark, Mark]:
    speed = _speed(one, rules) if one.pairs or not one.resumed_pairs else Mark("no time: resumed")
    if one.differs_in and speed.tone == "good":  # less work is no gain
        speed = replace(speed, tone="open")
    if one.name in unscored or one.against in unscored:
        return speed, TIMING_ONLY
    compared = "test_set" not in one.differs_in
    return speed, _change(one, rules.metric) if compared else Mark("not compared")


def _speed(one: Comparison | Effect, rules: Rules, word: str | None = None) -> Mark:
    estimate, verdict, detail = one.speedup.estimate, one.time_verdict, wording.deciding_speedups(one, rules)
    tone = TONES.get(verdict, "open")
    return Mark(n.times(estimate), detail, word or verdict, tone, estimate, _bounds(one.speedup_bounds))


def _change(one: Comparison | Effect, metric: Metric | None) -> Mark:
    if metric is None:
        return Mark(n.UNKNOWN)
    estimate, detail = one.metric_change.estimate, wording.deciding_changes(one, metric)
    text = metric.format_change(estimate)
    if isinstance(one, Effect):
        return Mark(text, detail, estimate=estimate, bounds=_bounds(one.metric_change))
    tone = TONES.get(one.metric_verdict or "", "open")
    return Mark(text, detail, wording.metric_verdict(one), tone, estimate, _bounds(one.metric_bounds))


def _bounds(found: Interval) -> Point | None:
    return None if found.low is None or found.high is None else (found.low, found.high)


def _panels(marks: Sequence[tuple[Mark, Mark]], rules: Rules, judged: Sequence[Comparison] | None) -> list[Panel]:
    """`judged` holds the comparisons behind the marks. It is None for effects, which have no verdict on the metric."""
    speeds, changes = [speed for speed, _ in marks], [change for _, change in marks]
    panels = [_speed_panel(speeds, rules.margin)]
    if rules.metric and any(mark is not TIMING_ONLY for mark in changes):
        panels.append(_change_panel(changes, rules.metric, judged))
    return panels


def _speed_panel(speeds: list[Mark], margin: float) -> Panel:
    low, high = _extent(speeds, 1 / (1 + 2 * margin), 1 + 2 * margin)
    ratios = [low, high, *_within(speeds, low / FURTHEST_RATIO, high * FURTHEST_RATIO)]
    speed_axis = axis.logarithmic(ratios, lambda tick: f"{axis.plain(tick)}×")
    return Panel("Speed-up, start to finish", speed_axis, 1.0, (1 / (1 + margin), 1 + margin), speeds)


def _change_panel(changes: list[Mark], metric: Metric, judged: Sequence[Comparison] | None) -> Panel:
    # A relative tolerance differs with each row's pairs. The widest one shades only what is lost in every row.
    limit = metric.limit(max((abs(one.metric_base or 0.0) for one in judged or ()), default=0.0))
    low, high = _extent(changes, 1.25 * limit, -0.5 * limit)
    furthest = FURTHEST_POINTS if metric.percent else 2 * (high - low) or math.inf
    spread = [low, high, *_within(changes, low - furthest, high + furthest)]
    change_axis = _change_axis(spread, metric)
    lost = None
    if judged is not None:
        lost = (change_axis.low, limit) if metric.goal == "maximize" else (limit, change_axis.high)
    return Panel(metric.with_unit(f"{metric.title} change"), change_axis, 0.0, lost, changes)


def _change_axis(changes: Sequence[float], metric: Metric) -> axis.Axis:
    """Lay the axis out in a power of ten that fits the changes, since a metric may have any size."""
    span = max(changes) - min(changes)
    unit = 10.0 ** math.floor(math.log10(span)) if span and not metric.percent else 1.0

    def label(tick: float) -> str:
        change = round(tick, 10) * unit * metric.scale
        return f"{change:+,.7g}".replace("-", n.MINUS) if change else "0"

    scaled = axis.linear([change / unit for change in changes], label)
    return axis.Axis(scaled.low * unit, scaled.high * unit, [(tick * unit, text) for tick, text in scaled.ticks])


def _extent(marks: Sequence[Mark], *always: float) -> Point:
    values = [*always, *(mark.estimate for mark in marks if mark.estimate is not None)]
    return min(values), max(values)


def _within(marks: Sequence[Mark], low: float, high: float) -> list[float]:
    return [min(max(bound, low), high) for mark in marks for bound in mark.bounds or ()]
