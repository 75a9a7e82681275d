"""Formats numbers, durations and sizes for the report and the terminal. Each function gives UNKNOWN for None."""

from collections.abc import Callable, Sequence

from windtunnel.config import metric

UNKNOWN = metric.UNKNOWN
MINUS = metric.MINUS


def figure(value: float | None, digits: int = 3) -> str:
    """To `digits` significant digits, but with every digit before the point."""
    if value is None:
        return UNKNOWN
    if value == 0:
        return "0"
    rounded = f"{value:.{digits - 1}e}"
    power = int(rounded.partition("e")[2])
    text = rounded if power < -4 else f"{value:,.{max(0, digits - 1 - power)}f}"
    return text.replace("-", MINUS)


def _in_units(value: float | None, *units: tuple[float, float, str]) -> str:
    """Each unit is (used from, size, name), in rising order."""
    if value is None:
        return UNKNOWN
    _, size, name = next((unit for unit in reversed(units) if abs(value) >= unit[0]), units[0])
    return f"{figure(value / size)} {name}"


def duration(seconds: float | None) -> str:
    if seconds == 0:
        return "0 s"
    return _in_units(seconds, (0, 1e-3, "ms"), (0.01, 1, "s"), (600, 60, "min"), (7200, 3600, "h"))


def milliseconds(seconds: float | None) -> str:
    """For the parts of a step, which are read against each other."""
    return _in_units(seconds, (0, 1e-3, "ms"))


def size(count: float | None) -> str:
    return _in_units(count, (0, 2**10, "KiB"), (2**20, 2**20, "MiB"), (2**30, 2**30, "GiB"))


def energy(joules: float | None) -> str:
    return _in_units(joules, (0, 1, "J"), (1e3, 1e3, "kJ"), (1e6, 1e6, "MJ"))


def power(watts: float | None) -> str:
    return _in_units(watts, (0, 1, "W"))


def flops(per_second: float | None) -> str:
    return _in_units(per_second, (0, 1e9, "GFLOP/s"), (1e12, 1e12, "TFLOP/s"))


def whole(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def percent(fraction: float | None, decimals: int = 2) -> str:
    return UNKNOWN if fraction is None else f"{100 * fraction:.{decimals}f}%"


def share(fraction: float | None) -> str:
    """A rough percentage that never rounds something to nothing."""
    if fraction is not None and 0 < fraction < 0.01:
        return f"{figure(100 * fraction, 1)}%"
    return percent(fraction, 0)


def setting(fraction: float) -> str:
    """A fraction that the user set, in hundredths and unpadded: 0.025 is 2.5."""
    return f"{100 * fraction:.6g}"


def times(ratio: float | None) -> str:
    if ratio is None:
        return UNKNOWN
    if ratio >= 1e4:
        return ">9,999×"
    return "<0.01×" if ratio < 0.01 else f"{ratio:,.{2 if ratio < 10 else 1}f}×"


def points(change: float | None, decimals: int = 2) -> str:
    """A difference of two fractions, in signed percentage points."""
    if change is None:
        return UNKNOWN
    text = f"{100 * change:+.{decimals}f}"
    return text[1:] if float(text) == 0 else text.replace("-", MINUS)


def span(values: Sequence[float], write: Callable[[float], str]) -> str:
    """The lowest and the highest as `a to b`, or just `a` if both are written alike."""
    return " to ".join(dict.fromkeys(map(write, (min(values), max(values)))))


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(words: Sequence[str], most: int = 4) -> str:
    """`a, b and c`; past `most`, the first few and how many others."""
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} others"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
