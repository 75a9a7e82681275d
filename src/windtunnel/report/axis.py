"""Computes the limits and ticks of a chart's axes once, so that the page and the PNG figures agree."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from matplotlib.ticker import MaxNLocator

from windtunnel.report.numbers import MINUS

MOST_TICKS = 6
MOST_CHARACTERS = 30  # that fit side by side below a narrow panel
Label = Callable[[float], str]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    log: bool = False

    def place(self, value: float) -> float:
        """From 0 to 1. What lies outside the axis is put at its end."""
        scale: Callable[[float], float] = math.log if self.log else float
        inside = min(max(value, self.low), self.high)
        return (scale(inside) - scale(self.low)) / (scale(self.high) - scale(self.low))


def plain(value: float) -> str:
    return f"{round(value, 10) + 0.0:,.7g}".replace("-", MINUS)


def linear(values: Iterable[float], label: Label = plain, whole: bool = False) -> Axis:
    low, high = _padded(list(values), least=1.0 if whole else 1e-3)
    ticks = _round_numbers(low, high, whole)
    if len(ticks) * max((len(label(tick)) for tick in ticks), default=0) > MOST_CHARACTERS and len(ticks) > 4:
        step = ticks[1] - ticks[0]
        ticks = [tick for tick in ticks if round(tick / step) % 2 == 0]
    return Axis(low, high, [(tick, label(tick)) for tick in ticks])


def logarithmic(values: Iterable[float], label: Label = plain, ticks: Sequence[float] = ()) -> Axis:
    low, high = map(math.exp, _padded([math.log(value) for value in values], least=0.02))
    if ticks:
        chosen = sorted(set(ticks))
    elif high / low < 5:
        chosen = _round_numbers(low, high, whole=False)
    else:
        base = 2.0 if high / low < 1000 else 10.0
        first, last = math.ceil(math.log(low, base)), math.floor(math.log(high, base))
        stride = math.ceil((last - first + 1) / MOST_TICKS)
        chosen = [base**power for power in range(first, last + 1) if power % stride == 0]
    spaced = _apart(chosen, (high / low) ** (1 / MOST_TICKS))
    return Axis(low, high, [(tick, label(tick)) for tick in spaced], log=True)


def _padded(values: Sequence[float], least: float) -> tuple[float, float]:
    low, high = min(values), max(values)
    pad = max(0.05 * (high - low), (least - (high - low)) / 2, 1e-6 * abs(high))
    return low - pad, high + pad


def _round_numbers(low: float, high: float, whole: bool) -> list[float]:
    locator = MaxNLocator(MOST_TICKS - 1, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1 if whole else 3)
    return [float(tick) for tick in locator.tick_values(low, high) if low <= tick <= high]


def _apart(ticks: Sequence[float], ratio: float) -> list[float]:
    kept = [ticks[0]]
    for tick in ticks[1:]:
        if tick / kept[-1] >= ratio:
            kept.append(tick)
    return kept
