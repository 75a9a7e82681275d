"""Colours and shapes of the charts. No meaning rests on hue alone: each has a shape, dash or hatch too."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from windtunnel.report.blocks import Bar, Series
from windtunnel.report.numbers import counted

INK, MUTED, RULE, SHADE = "#1b2430", "#5b6675", "#e1e5ea", "#eceff3"


class Stroke(NamedTuple):
    colour: str
    marker: str  # as matplotlib names it
    dashes: tuple[float, ...] = ()  # in line widths


class Fill(NamedTuple):
    colour: str
    hatch: str = ""


# The hues are from Okabe and Ito's palette for colour-blind readers.
TONES = {
    "good": Stroke("#0066a2", "o"),
    "bad": Stroke("#b84a00", "D"),
    "level": Stroke(MUTED, "s"),
    "open": Stroke(MUTED, "o"),  # drawn hollow
}
STROKES = (
    Stroke("#3d4754", "s", (3, 2)),
    Stroke("#e69f00", "^", (6, 2)),
    Stroke("#0072b2", "o"),
    Stroke("#009e73", "D", (1, 1.5)),
    Stroke("#d55e00", "v", (5, 1.5, 1, 1.5)),
    Stroke("#cc79a7", "P", (3, 1.5, 1, 1.5, 1, 1.5)),
)
CROWD = Stroke("#c2c8d0", ".")
FILLS = (Fill("#e69f00", "/"), Fill("#0072b2"), Fill("#a5d5f0"), Fill("#3d4754", "\\"), Fill("#cc79a7", "|"))
PLAIN = FILLS[1]
DARKEST_CELL = "#004a7c"
MOST_MARKERS = 12  # on a line; a longer one has them on some points only


def stroke(series: Series) -> Stroke:
    return CROWD if series.style is None else STROKES[series.style]


def legend(series: Sequence[Series]) -> list[tuple[str, Stroke]]:
    """A line with gaps is several series under one label."""
    crowd = len({one.label for one in series if one.style is None})
    named = list(dict.fromkeys((one.label, stroke(one)) for one in series if one.style is not None))
    return [*named, (counted(crowd, "other"), CROWD)] if crowd else named


def back_to_front(series: Sequence[Series]) -> list[Series]:
    return sorted(series, key=lambda one: one.style is not None)


def marked(points: int) -> range:
    """Counted from the end, so that the last point has a marker."""
    return range(points - 1, -1, -((points - 1) // MOST_MARKERS + 1))


class Cell(NamedTuple):
    text: str
    background: str
    colour: str


def cell(share: float) -> Cell:
    """A matrix's cell. The shade follows the square root, so that a few percent of mistakes still show."""
    if share == 0:
        return Cell("", "#ffffff", INK)
    depth = math.sqrt(share)
    background = "".join(f"{round(255 + depth * (full - 255)):02x}" for full in bytes.fromhex(DARKEST_CELL[1:]))
    if share <= 0.005:
        text = "<1"
    elif 0.995 <= share < 1:
        text = ">99"
    else:
        text = f"{100 * share:.0f}"
    return Cell(text, f"#{background}", "#ffffff" if depth > 0.72 else "#000000")


def segments(bar: Bar, longest: float) -> Iterator[tuple[float, float, Fill]]:
    """Each known part's start and width, as shares of the longest bar."""
    start = 0.0
    for value, fill in zip(bar.values, FILLS if len(bar.values) > 1 else [PLAIN], strict=False):
        if value is not None and value > 0:
            yield start, value / longest, fill
            start += value / longest
