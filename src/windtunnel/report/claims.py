"""Writes claims and their findings as sentences, for the report, the terminal and the page of published results."""

from collections import Counter
from collections.abc import Sequence

from windtunnel.report import numbers as n
from windtunnel.report.wording import in_points
from windtunnel.study.claims.claim import SCORES, Claim
from windtunnel.study.claims.findings import Finding, Reading

FIGURES = {
    "metric": "metric",
    "accuracy": "accuracy",
    "macro_f1": "macro F1",
    "seconds": "total time",
    "train_seconds": "training time",
    "images_per_second": "steady images/s",
    "peak_gpu_bytes": "peak GPU memory",
    "cpu_seconds": "CPU time of an epoch",
    "cuda_seconds": "CUDA time of an epoch",
    "kernel_calls": "kernel calls of an epoch",
    "operator_cpu_bytes": "top operator's CPU memory in an epoch",
    "operator_gpu_bytes": "top operator's GPU memory in an epoch",
    "ceiling_share": "share of the synthetic ceiling",
}
_COUNTED = {
    "holds": ("holds", "hold"),
    "does not hold here": ("does not hold here", "do not hold here"),
    "unresolved": ("is unresolved", "are unresolved"),
    "not testable here": ("is not testable here", "are not testable here"),
}


def tally(findings: Sequence[Finding]) -> str:
    counts = Counter[str](finding.outcome for finding in findings)
    parts = [f"{counts[key]} {words[counts[key] > 1]}" for key, words in _COUNTED.items() if counts[key]]
    return f"Of {n.counted(len(findings), 'claim')}, {n.listed(parts)}." if findings else ""


def measured(finding: Finding) -> str:
    """One reading with its interval, or the range of several."""
    claim, readings = finding.claim, finding.readings
    covered = sum(len(reading.cells) for reading in readings)
    part = f", from {covered} of {len(claim.cells)} cases" if covered < len(claim.cells) else ""
    if not readings:
        return n.UNKNOWN
    what = f"{_figure_name(claim)} " if claim.compares else ""  # a bare ratio may be of times or of rates
    if len(readings) == 1:
        return what + read(claim, readings[0]) + part
    estimates = [reading.value.estimate or 0.0 for reading in readings]
    return what + n.span(estimates, lambda end: value(claim, end)) + (part or f" in {covered} cases")


def read(claim: Claim, reading: Reading) -> str:
    found = reading.value
    low, high = (value(claim, end).removesuffix(" points") for end in (found.low, found.high))
    return value(claim, found.estimate) + (f" ({low} to {high})" if found.low != found.high else "")


def value(claim: Claim, number: float | None) -> str:
    """Write a value of the claim's figure, or a difference or ratio of two if the claim compares."""
    figure = str(claim.figure)
    if claim.metric and not claim.in_percent:
        return claim.metric.format_change(number) if claim.compares else claim.metric.format_value(number)
    if claim.compares:
        return f"{n.points(number)} points" if figure in SCORES else n.times(number)
    if figure in SCORES or figure == "ceiling_share":
        return n.percent(number)
    if figure.endswith("seconds"):
        return n.duration(number)
    return n.size(number) if figure.endswith("bytes") else n.whole(number)


def rule(claim: Claim) -> str:
    """What was computed, and the limits that it must lie within."""
    if claim.figure is None:
        return ""
    low, high = (value(claim, limit) for limit in _finite(claim))
    if claim.at_most is None:
        limits = f"at least {low}"
    elif claim.at_least is None:
        limits = f"at most {high}"
    else:
        limits = f"from {low} to {high}"
    if claim.in_percent:
        amount = in_points(claim.tolerance)
    elif claim.figure in SCORES:
        amount = f"{claim.tolerance:g}"
    else:
        amount = f"{n.setting(claim.tolerance)}%"
    tolerance = f"which includes a tolerance of {amount}" if claim.tolerance else "with no tolerance"
    return f"The {_subject(claim)} must be {limits}, {tolerance}."


def case(claim: Claim, cell: tuple[str, str | None]) -> str:
    own, against = cell
    return own if against is None else f"{own} {'minus' if claim.figure in SCORES else 'over'} {against}"


def _figure_name(claim: Claim) -> str:
    return claim.metric.name if claim.metric else FIGURES[str(claim.figure)]


def _finite(claim: Claim) -> tuple[float | None, float | None]:
    low, high = claim.limits
    return None if claim.at_least is None else low, None if claim.at_most is None else high


def _subject(claim: Claim) -> str:
    figure, count = _figure_name(claim), len(claim.cells)
    if count == 1:
        return f"{figure} of {case(claim, claim.cells[0])}"
    what = figure
    if claim.compares:
        what = f"change in {figure}" if claim.figure in SCORES else f"ratio of {figure}"
    cases = f"{count} {'pairs' if claim.compares else 'variants'}, such as {case(claim, claim.cells[0])},"
    if claim.over == "each":
        return f"{what} in each of {cases}"
    return f"{'mean' if claim.figure in SCORES else 'geometric mean'} {what} over {cases}"
