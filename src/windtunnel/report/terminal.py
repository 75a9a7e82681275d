"""The verdicts on a terminal or in a log. Imports no plotting library."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from windtunnel.report import numbers as n
from windtunnel.report import wording
from windtunnel.report.conclusion import conclusion, rivals, timing_only
from windtunnel.study.verdicts.summary import Summary, VariantSummary

if TYPE_CHECKING:
    from windtunnel.study.results import Results

STYLES = {"faster": "bold blue", "kept": "bold blue", "slower": "bold red", "lost": "bold red"}
ASCII = str.maketrans({"×": "x", n.MINUS: "-", n.UNKNOWN: "-"})


def answer(results: "Results") -> str:
    return _printable(conclusion(results.summary))


def print_verdicts(summary: Summary) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Variant", overflow="fold")
    for heading in ("Total time", "Speed-up", "Accuracy", "Change, points"):
        table.add_column(heading, overflow="fold", no_wrap=console.width >= 70)
    for variant in summary.variants:
        table.add_row(Text(_printable(variant.name)), *_cells(variant, summary))
    console.print(table)
    for line in _footnotes(summary):
        console.print(_printable(line), soft_wrap=True)


def _printable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    line = wording.one_line(text)
    if encoding.lower().startswith("utf"):
        return line
    return line.translate(ASCII).encode(encoding, "backslashreplace").decode(encoding)


def _cells(variant: VariantSummary, summary: Summary) -> list[Text]:
    time = Text(_printable(n.duration(variant.means.seconds.total)))
    accuracy = Text(_printable(n.percent(None if timing_only(variant) else variant.means.accuracy)))
    if not variant.finished:
        return [time, Text(wording.unfinished(variant)), accuracy, Text()]
    if variant.name == summary.reference:
        return [time, Text("reference"), accuracy, Text()]
    speedup, change = variant.speedup, variant.accuracy_change
    speed = _judged(n.times(speedup.estimate), variant.time_verdict, wording.speedup_range(speedup))
    kept = _judged(n.points(change.estimate), variant.accuracy_verdict, wording.change_range(change))
    return [time, speed, accuracy, Text("timing only") if timing_only(variant) else kept]


def _judged(value: str, verdict: str, interval: str) -> Text:
    below = f"\n({_printable(interval)})" if interval else ""
    return Text.assemble(f"{_printable(value)} ", (verdict, STYLES.get(verdict, "")), (below, "dim"))


def _footnotes(summary: Summary) -> Iterator[str]:
    variants, others = summary.variants, rivals(summary)
    if any(variant.speedup.low is not None for variant in others):
        yield f"In brackets: 95% intervals. Allowed loss of accuracy: {wording.allowed_loss(summary.rules)}."
    groups = {
        "Unresolved": [(v.name, text) for v in others if v.finished for text in _unsettled(v)],
        "Failed": [(v.name, note.text) for v in variants for note in v.notes if note.kind == "failed"],
        "Noise": [(v.name, note.text) for v in variants for note in v.noise],
        "Note": [(v.name, note.text) for v in variants for note in v.notes if note.kind != "failed"],
    }
    for label, notes in groups.items():
        for names, text in wording.gathered(notes, len(variants)):
            yield f"{label} ({names}): {text}"


def _unsettled(variant: VariantSummary) -> Iterator[str]:
    verdicts = [(variant.time_verdict, variant.time_reason, variant.time_more_rounds)]
    accuracy = [(variant.accuracy_verdict, variant.accuracy_reason, variant.accuracy_more_rounds)]
    for verdict, reason, more in verdicts if timing_only(variant) else [*verdicts, *accuracy]:
        if verdict == "unresolved":
            yield wording.reasoned(reason, more)
