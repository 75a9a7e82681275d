"""The report's section on scaling efficiency, with a fixed total batch and with a fixed batch per GPU."""

from collections.abc import Sequence

from windtunnel.report import axis
from windtunnel.report import numbers as n
from windtunnel.report.blocks import Block, Fold, Forest, Mark, Notes, Panel, Span, explained, table
from windtunnel.report.wording import gathered, speedup_range
from windtunnel.study.results.folder import Results
from windtunnel.study.verdicts.summary import FixedBatch, Interval, Scaling
from windtunnel.workloads.classifier.verdicts import SPEED_FOLLOWERS

MANY = 8  # rows; a longer chart is folded
FURTHEST = 1.5  # times the largest estimate: how far an axis follows an interval


def by_devices(results: Results) -> list[Block]:
    found, on_gpu = results.summary.scaling, bool(results.plan.machine.gpus)
    one, many = ("GPU", "GPUs") if on_gpu else ("process", "processes")
    titles: dict[FixedBatch, str] = {"total": "a fixed total batch", "process": f"a fixed batch per {one}"}
    blocks: list[Block] = []
    for fixed, title in titles.items():
        if rows := [row for row in found if row.fixed == fixed]:
            heading = f"More {many}, with {title}"
            shown = [
                _chart(f"scaling-fixed-{fixed}", heading, rows, one, many),
                *table(map(_steady, rows), worded=True),
            ]
            blocks.append(Fold(heading, shown, open=len(rows) <= MANY))
    key = (
        f"Each variant against its counterpart on the fewest {many}; lines are 95% intervals. Efficiency is the "
        f"speed-up over the gain in {many}, so 100% is perfect. The steady figures count training alone."
    )
    if not on_gpu:
        key += " These processes share the cores of a CPU, so this does not tell how GPUs scale."
    moved = [(row.name, text) for row in found if (text := _also_changed(row))]
    notes = [Notes(gathered(moved, len(results.plan.variants), most=4))] if moved else []
    return [*explained(blocks, key), *notes]


def _also_changed(row: Scaling) -> str | None:
    switches = [key for key in row.also_changed if key in SPEED_FOLLOWERS]
    return f"auto also changed {n.listed(switches)}, which is part of its scaling." if switches else None


def _chart(name: str, title: str, rows: Sequence[Scaling], one: str, many: str) -> Forest:
    labels = [
        (
            row.name,
            f"{n.counted(row.devices, one, many)} against {row.against_devices} · {n.counted(row.pairs, 'pair')}",
        )
        for row in rows
    ]
    speeds = [_mark(row.speedup, n.times(row.speedup.estimate), speedup_range(row.speedup)) for row in rows]
    shares = [
        _mark(row.efficiency, n.percent(row.efficiency.estimate, 1), _share_range(row.efficiency)) for row in rows
    ]
    panels = [
        Panel("Speed-up, start to finish", _axis(speeds, lambda tick: f"{axis.plain(tick)}×"), 1.0, None, speeds),
        Panel("Efficiency", _axis(shares, lambda tick: f"{axis.plain(100 * tick)}%"), 1.0, None, shares),
    ]
    caption = f"Each against its counterpart on the fewest {many}; lines are 95% intervals."
    return Forest(name, title, caption, "Variant", labels, panels)


def _mark(found: Interval, value: str, detail: str) -> Mark:
    bounds = None if found.low is None or found.high is None else (found.low, found.high)
    return Mark(value, detail, estimate=found.estimate, bounds=bounds)


def _axis(marks: Sequence[Mark], label: axis.Label) -> axis.Axis:
    top = max([1.0, *(mark.estimate or 0.0 for mark in marks)])
    return axis.linear([0.0, top, *(min(mark.bounds[1], FURTHEST * top) for mark in marks if mark.bounds)], label)


def _share_range(found: Interval) -> str:
    if found.low is None or found.high is None:
        return ""
    return f"{n.percent(found.low, 1)} to {n.percent(found.high, 1) if found.high < 100 else '>9,999%'}"


def _steady(row: Scaling) -> tuple[str, dict[str, Span]]:
    return row.name, {
        "Against": row.against,
        "Steady speed-up": n.times(row.steady_speedup.estimate),
        "Speed-up's interval": speedup_range(row.steady_speedup) or n.UNKNOWN,
        "Steady efficiency": n.percent(row.steady_efficiency.estimate, 1),
        "Efficiency's interval": _share_range(row.steady_efficiency) or n.UNKNOWN,
    }
