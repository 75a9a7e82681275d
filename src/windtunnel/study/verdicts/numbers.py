"""Numbers as spreadsheets write them, in any locale. What could be read in two ways is refused."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal

from windtunnel.study.verdicts.sheet import Row, Sheet

SPACES = " '\u2019"  # that group thousands
UNITS = {"seconds": r"\s*(s|secs?|seconds?)$", "accuracy": r"\s*%$"}
NUMBER = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other}{SPACES}]\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d{{1,4}})?"
    )
    for mark, other in (".,", ",.")
}
ByLine = dict[int, float]
UNFINISHED = "If the trial did not finish, say so in a status column: failed or diverged."


def readings(text: str) -> dict[str, Decimal]:
    """The value under each decimal mark that fits."""
    text = text.lower().replace("\u2212", "-")
    return {
        mark: Decimal(re.sub(rf"[^\de+\-{mark}]", "", text).replace(",", "."))
        for mark, pattern in NUMBER.items()
        if pattern.fullmatch(text)
    }


def read_measurements(sheet: Sheet, timed: Sequence[Row], scored: Sequence[Row]) -> tuple[ByLine, ByLine]:
    """The seconds of the `timed` rows, and the accuracies of the `scored` ones as fractions."""
    times, scores = [_readings(row, "seconds") for row in timed], [_readings(row, "accuracy") for row in scored]
    marks = _marks(times) or _marks(scores) or ({"."} if sheet.delimiter == "," else set())
    seconds = {row.line: _choose(row, found, marks) for row, found in zip(timed, times, strict=True)}
    accuracies = _fractions(sheet, scored, [next(iter(found.values())) for found in scores])
    return seconds, {row.line: accuracy for row, accuracy in zip(scored, accuracies, strict=True)}


def _readings(row: Row, column: str) -> dict[str, Decimal]:
    text = row.text(column)
    found = readings(re.sub(UNITS[column], "", text.removeprefix("'"), flags=re.IGNORECASE))
    if not found:
        problem = f"is {text!r}: write a finite number" if text else "is empty: fill it in"
        raise row.refusal(f"{column} {problem}. {UNFINISHED}")
    if column == "accuracy":
        found = {mark: value for mark, value in found.items() if 0 <= value <= 100}
        if not found:
            raise row.refusal(f"accuracy is {text!r}: write a fraction from 0 to 1, or a percentage.")
    return found


def _marks(column: Sequence[dict[str, Decimal]]) -> set[str]:
    """The decimal marks that some cell proves."""
    return {mark for found in column if len(found) == 1 for mark in found}


def _choose(row: Row, found: dict[str, Decimal], marks: set[str]) -> float:
    values, text = set(found.values()), row.text("seconds")
    if len(values) > 1:
        if len(marks) != 1:
            low, high = sorted(values)
            raise row.refusal(f"seconds is {text!r}, which may be {low} or {high}. Write {low}0 or {high}.")
        values = {found[mark] for mark in marks}
    seconds = float(values.pop())
    if not 0 < seconds < math.inf:
        raise row.refusal(f"seconds is {text!r}: write a finite number above 0. {UNFINISHED}")
    return seconds


def _fractions(sheet: Sheet, rows: Sequence[Row], values: Sequence[Decimal]) -> list[float]:
    """A number without a percent sign is a percentage if the column's are above 1, as no fraction is."""
    signed = [row.text("accuracy").endswith("%") for row in rows]
    bare = [(row, value) for row, value, sign in zip(rows, values, signed, strict=True) if not sign]
    large = next((row for row, value in bare if value > 1), None)
    small = next((row for row, value in bare if 0 < value <= 1), None)
    headed = "%" in sheet.headings["accuracy"]
    if small and bool(large) != headed:
        clash = f"line {large.line} has {large.text('accuracy')}" if large else "the heading says %"
        raise small.refusal(
            f"accuracy {small.text('accuracy')} looks like a fraction, but {clash}. Write fractions "
            "throughout, under a plain heading, or give every percentage a % sign."
        )
    return [float(value / 100 if sign or large else value) for value, sign in zip(values, signed, strict=True)]
