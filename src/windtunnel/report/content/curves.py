"""Line charts: learning, the loss scale, and scaling. Each line is a trial as it was measured."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median_low

from windtunnel.config.outcome import Epoch
from windtunnel.config.resolved import Config, flatten
from windtunnel.report import axis
from windtunnel.report import numbers as n
from windtunnel.report.blocks import Block, Gallery, Lines, Point, Series, Span, explained, table
from windtunnel.study.plan import Variant
from windtunnel.study.results import Results

STYLES = 6  # as many lines as can be told apart; further ones are grey
MOST_RUNS = 5
# What `auto` moves along with the batch or the process count.
FOLLOWERS = ("optim.lr", "train.num_workers")


def learning(results: Results) -> list[Block]:
    def percent(tick: float) -> str:
        return f"{axis.plain(100 * tick)}%"

    wanted = [
        ("accuracy-by-epoch", "Accuracy by epoch", "epoch", "accuracy", percent),
        ("accuracy-by-seconds", "Accuracy by time", "elapsed", "accuracy", percent),
        ("training-loss", "Training loss", "epoch", "train_loss", axis.plain),
        ("evaluation-loss", "Evaluation loss", "epoch", "eval_loss", axis.plain),
    ]
    real = [variant.name for variant in results.plan.variants if variant.config.data.name != "synthetic"]
    charts = []
    for name, title, x, y, label in wanted:
        if series := _series(results, real, x, y):
            x_title, x_axis = _along(x, series)
            charts.append(Lines(name, title, x_title, x_axis, axis.linear(_ys(series), label), series))
    key = f"Bold: each variant's trial of median time. Faint: up to {MOST_RUNS - 1} of its others."
    return explained([Gallery(charts)] if charts else [], key)


def loss_scale(results: Results) -> list[Block]:
    series = _merged(_series(results, [variant.name for variant in results.plan.variants], "epoch", "loss_scale"))
    scales = _ys(series)
    if not scales or min(scales) <= 0:
        return []
    y = axis.logarithmic(scales, ticks=scales)
    return [Gallery([Lines("loss-scale", "fp16's loss scale", *_along("epoch", series), y, series)])]


def _series(results: Results, names: Sequence[str], x: str, y: str) -> list[Series]:
    timed: dict[str, list[tuple[float, list[Point]]]] = {name: [] for name in names}
    for trial in results.trials:
        if trial.status == "ok" and trial.variant in timed and (points := _points(trial.epochs, x, y)):
            timed[trial.variant].append((trial.seconds.total, points))
    runs = {name: _median_first(own) for name, own in timed.items() if own}
    styles = _styles(results)
    return [Series(name, own[: MOST_RUNS if name in styles else 1], styles.get(name)) for name, own in runs.items()]


def _median_first(timed: Sequence[tuple[float, list[Point]]]) -> list[list[Point]]:
    """A variant's first trial can meet cold caches, and would then misplace its bold line."""
    median = median_low(seconds for seconds, _ in timed)
    return [points for _, points in sorted(timed, key=lambda run: run[0] != median)]


def _merged(series: Sequence[Series]) -> list[Series]:
    """Equal lines would hide each other, so they become one with all their names."""
    groups: dict[str, list[Series]] = {}
    for one in series:
        groups.setdefault(repr(one.runs[0]), []).append(one)
    merged = []
    for same in groups.values():
        lead = min(same, key=lambda one: one.style is None)
        runs = list(dict.fromkeys(tuple(run) for one in same for run in one.runs))
        merged.append(replace(lead, label=n.listed([one.label for one in same]), runs=runs))
    return merged


def _points(epochs: Sequence[Epoch], x: str, y: str) -> list[Point]:
    return [(getattr(epoch, x), getattr(epoch, y)) for epoch in epochs if getattr(epoch, y) is not None]


def _styles(results: Results) -> dict[str, int]:
    """The reference, the best, the user's own and then the fastest get a look of their own."""
    summary = results.summary
    finished = [variant for variant in summary.variants if variant.finished]
    leading = (summary.reference, summary.best, results.plan.own)
    ranked = sorted(finished, key=lambda v: (v.name not in leading, -(v.speedup.estimate or 0)))
    chosen = {variant.name for variant in ranked[:STYLES]}
    return {name: style for style, name in enumerate(v.name for v in finished if v.name in chosen)}


def _along(x: str, series: Sequence[Series]) -> tuple[str, axis.Axis]:
    values = [value for one in series for run in one.runs for value, _ in run]
    if x == "epoch":
        return "Epoch", axis.linear(values, whole=True)
    return "Seconds since launch", axis.linear([0.0, *values])


def _ys(series: Sequence[Series]) -> list[float]:
    return [value for one in series for run in one.runs for _, value in run]


def scaling(results: Results) -> list[Block]:
    rates = {v.name: v.means.images_per_second for v in results.summary.variants if v.means.images_per_second}
    variants = [variant for variant in results.plan.variants if variant.name in rates]
    wanted: list[tuple[str, str, str, Callable[[Config], int]]] = [
        ("scaling-processes", "Processes", "launch.processes", lambda config: config.launch.processes),
        ("scaling-batch", "Batch size", "train.batch_size", lambda config: config.train.batch_size),
    ]
    charts = []
    for name, x_title, key, level in wanted:
        levels = {level(variant.config) for variant in variants}
        if len(levels) > 1:
            series = [
                Series(label, [sorted((level(v.config), rates[v.name]) for v in family)], i if i < STYLES else None)
                for i, (label, family) in enumerate(_families(variants, key))
            ]
            x, y = axis.logarithmic(levels, ticks=list(levels)), axis.linear([0.0, *rates.values()])
            charts.append(Lines(name, f"Steady images/s by {x_title.lower()}", x_title, x, y, series))
    if not charts:
        return []
    figures = table((v.name, _scale(v.config, rates[v.name])) for v in variants)
    return [*explained([Gallery(charts)], "A line joins variants that differ only along its axis."), *figures]


def _families(variants: Sequence[Variant], key: str) -> list[tuple[str, list[Variant]]]:
    families: dict[str, list[Variant]] = {}
    for variant in variants:
        free = {key, *(follower for follower in FOLLOWERS if follower in variant.automatic)}
        rest = {k: "auto" if k in free else v for k, v in flatten(variant.config.model_dump()).items()}
        families.setdefault(repr(rest), []).append(variant)
    return [(_family_name(family, key), family) for family in families.values()]


def _family_name(family: Sequence[Variant], key: str) -> str:
    cells = {tuple(item for item in variant.cell.items() if item[0] != key) for variant in family}
    shared = cells.pop() if len(cells) == 1 and key in family[0].cell else ()
    levels = [level if factor == "variant" else f"{factor}={level}" for factor, level in shared]
    return ", ".join(levels) or n.listed([variant.name for variant in family], most=3)


def _scale(config: Config, rate: float) -> dict[str, Span]:
    return {
        "Processes": n.whole(config.launch.processes),
        "Batch per process": n.whole(config.process_batch),
        "Effective batch": n.whole(config.effective_batch),
        "Steady images/s": n.whole(rate),
    }
