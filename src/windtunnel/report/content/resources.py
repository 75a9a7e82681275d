"""What each variant used on average: time, GPU memory, energy and money."""

from collections.abc import Callable, Iterable

from windtunnel.report import numbers as n
from windtunnel.report.blocks import Bar, Bars, Block, Gallery, Span, explained, folded, table
from windtunnel.study.results.folder import Results
from windtunnel.study.verdicts.summary import Means, Summary


def total_time(summary: Summary) -> list[Block]:
    seconds = [(variant.name, variant.means.seconds.total) for variant in summary.variants]
    return explained(
        bar_chart("time", "Time from launch to exit", seconds, n.duration), "Means over the finished trials."
    )


def memory_and_energy(results: Results, peak_memory: str) -> list[Block]:
    summary, variants = results.summary, results.summary.variants
    charts = [
        *bar_chart("memory", "Peak GPU memory", ((v.name, v.means.peak_gpu_bytes) for v in variants), n.size),
        *bar_chart("energy", "GPU energy per trial", ((v.name, v.means.energy_joules) for v in variants), n.energy),
    ]
    key = (
        f"Peak memory is {peak_memory}, on the fullest rank; the share of GPU memory is the driver's "
        "figure, with the CUDA context. Utilisation and power are means over training and evaluation; energy "
        "is from launch to exit."
    )
    if summary.price_per_gpu_hour is not None:
        key += f" Cost is at {summary.price_per_gpu_hour:g} per GPU hour, in that price's currency."
    if any(variant.launch.nodes > 1 for variant in results.plan.variants):
        key += " The driver's figures and energy are unknown on several nodes."
    each = [
        (v.name, {"Peaks": ", ".join(map(n.size, own))})
        for v in variants
        if len(own := v.means.peak_gpu_bytes_by_device) > 1
    ]
    figures = explained(table((v.name, _cells(v.means)) for v in variants), key)
    figures += folded("Peak memory on each GPU", table(each, worded=True))
    return [Gallery(charts), *figures] if charts else figures


def _cells(means: Means) -> dict[str, Span]:
    memory, busy = means.gpu_memory_percent, means.gpu_utilization_percent
    return {
        "Peak memory": n.size(means.peak_gpu_bytes),
        "Share of GPU memory": n.percent(None if memory is None else memory / 100, 1),
        "Utilisation": n.share(None if busy is None else busy / 100),
        "Power": n.power(means.gpu_power_watts),
        "Energy": n.energy(means.energy_joules),
        "Cost per trial": n.figure(means.cost),
    }


def bar_chart(
    name: str,
    title: str,
    values: Iterable[tuple[str, float | None]],
    format_value: Callable[[float], str],
    full: float | None = None,
) -> list[Bars]:
    """Return a chart with a bar for each known value, or no chart if there is none."""
    rows = [Bar(label, [value], format_value(value)) for label, value in values if value is not None]
    return [Bars(name, title, rows, full=full)] if rows else []
