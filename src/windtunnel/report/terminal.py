"""The verdicts on a terminal or in a log. Imports no plotting library."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from windtunnel.report import numbers as n
from windtunnel.report import wording
from windtunnel.report.conclusion import conclusion, rivals, timing_only
from windtunnel.study.verdicts.summary import Comparison, Effect, Summary, VariantSummary

if TYPE_CHECKING:
    from windtunnel.study.results import Results

STYLES = {"faster": "bold blue", "kept": "bold blue", "slower": "bold red", "lost": "bold red"}
ASCII = str.maketrans({"×": "x", "→": "->", n.MINUS: "-", n.UNKNOWN: "-"})
Row = tuple[str, list[Text]]


def answer(results: "Results") -> str:
    return printable(conclusion(results.summary))


def print_verdicts(summary: Summary) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    rows = [(variant.name, _cells(variant, summary)) for variant in summary.variants]
    console.print(_table(["Variant", "Total time", "Speed-up", "Accuracy", "Change, points"], rows, console.width))
    for heading, steps in _steps(summary).items():
        if steps:
            console.print()
            console.print(_table([heading, "Speed-up", "Change, points"], steps, console.width))
    for line in _footnotes(summary):
        console.print(printable(line), soft_wrap=True)


def _table(headings: Sequence[str], rows: Sequence[Row], width: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, heading in enumerate(headings):
        table.add_column(heading, overflow="fold", no_wrap=column > 0 and width >= 70)
    for name, cells in rows:
        table.add_row(Text(printable(name)), *cells)
    return table


def printable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    line = wording.one_line(text)
    if encoding.lower().startswith("utf"):
        return line
    return line.translate(ASCII).encode(encoding, "backslashreplace").decode(encoding)


def _cells(variant: VariantSummary, summary: Summary) -> list[Text]:
    time = Text(printable(n.duration(variant.means.seconds.total)))
    accuracy = Text(printable(n.percent(None if timing_only(variant) else variant.means.accuracy)))
    if not variant.finished:
        return [time, Text(wording.unfinished(variant)), accuracy, Text()]
    if variant.name == summary.reference:
        return [time, Text("reference"), accuracy, Text()]
    speed, change = _compared(variant, variant.time_verdict, variant.accuracy_verdict, timing_only(variant))
    return [time, speed, accuracy, change]


def _steps(summary: Summary) -> dict[str, list[Row]]:
    """A ladder's rungs and a grid's effects, under their headings."""

    def rung(one: Comparison) -> Row:
        synthetic = any(timing_only(summary.variant(name)) for name in (one.name, one.against))
        return one.name, _compared(one, one.time_verdict, one.accuracy_verdict, synthetic)

    def effect(one: Effect) -> Row:
        synthetic = any(map(timing_only, summary.variants))
        return wording.effect_name(one), _compared(one, wording.effect_verdict(one), "", synthetic)

    return {
        "Rung, against the one before": [*map(rung, summary.rungs)],
        "Main effect": [*map(effect, summary.main_effects)],
        "Interaction": [*map(effect, _clear_interactions(summary))],
    }


def _clear_interactions(summary: Summary) -> list[Effect]:
    return [effect for effect in summary.interactions if effect.time_verdict in ("faster", "slower")]


def _compared(one: Comparison | Effect, time: str, accuracy: str, synthetic: bool) -> list[Text]:
    speed = _judged(n.times(one.speedup.estimate), time, wording.speedup_range(one.speedup))
    change = _judged(n.points(one.accuracy_change.estimate), accuracy, wording.change_range(one.accuracy_change))
    return [speed, Text("timing only") if synthetic else change]


def _judged(value: str, verdict: str, interval: str) -> Text:
    below = f"\n({printable(interval)})" if interval else ""
    return Text.assemble(f"{printable(value)} ", (verdict, STYLES.get(verdict, "")), (below, "dim"))


def _footnotes(summary: Summary) -> Iterator[str]:
    variants, others = summary.variants, rivals(summary)
    if any(variant.speedup.low is not None for variant in others):
        yield f"In brackets: 95% intervals. Allowed loss of accuracy: {wording.allowed_loss(summary.rules)}."
        yield "Verdicts have bounds of their own, which the report and `judge --json` give."
    if hidden := len(summary.interactions) - len(_clear_interactions(summary)):
        yield f"Only in the report: {n.counted(hidden, 'interaction')} with no clear effect on time."
    groups = {
        "Unresolved": [(v.name, text) for v in others if v.finished and (text := _unsettled(v))],
        "Failed": [(v.name, note.text) for v in variants for note in v.notes if note.kind == "failed"],
        "Noise": [(v.name, note.text) for v in variants for note in v.noise],
        "Note": [(v.name, note.text) for v in variants for note in v.notes if note.kind != "failed"],
    }
    for label, notes in groups.items():
        for names, text in wording.gathered(notes, len(variants), most=3 if label == "Unresolved" else None):
            yield f"{label} ({names}): {text}"


def _unsettled(variant: VariantSummary) -> str:
    if variant.pairs < 2:
        return variant.time_reason
    wanted = {"time": variant.time_more_rounds} if variant.time_verdict == "unresolved" else {}
    if variant.accuracy_verdict == "unresolved" and not timing_only(variant):
        wanted["accuracy"] = variant.accuracy_more_rounds
    parts = [f"{what} (about {n.counted(more, 'more round')})" if more else what for what, more in wanted.items()]
    return f"{n.listed(parts)}." if parts else ""
