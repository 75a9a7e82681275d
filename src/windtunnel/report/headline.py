"""The answer that opens a report, on the page and on the terminal."""

from windtunnel.report import numbers as n
from windtunnel.report.claims import tally
from windtunnel.report.conclusion import conclusion
from windtunnel.report.wording import named
from windtunnel.study.results.folder import Results
from windtunnel.study.results.metrics import verdicts_of_other_groups


def headline(results: Results) -> str:
    first, *others = results.groups()
    answer = conclusion(first.summary)
    if others:
        answer = f"In the first of {len(others) + 1} groups ({group_name(first)}): {answer}"
        answer += _metric_in_other_groups(results)
    plan = results.plan
    label = ""
    if plan.timing_only and "timing only" not in answer:
        label = "Timing only." if all(variant.timing_only for variant in plan.variants) else "Partly timing only."
    return " ".join(filter(None, [label, tally(results.findings), answer]))


def _metric_in_other_groups(results: Results) -> str:
    """Count their verdicts on the metric, and name each loss, which the first group's answer would hide."""
    metric, names = results.summary.metric, verdicts_of_other_groups(results.plan, results.summary)
    lost = names.pop("lost")
    parts = [f"{verdict} for {n.counted(len(found), 'variant')}" for verdict, found in names.items() if found]
    if lost:
        parts.append(f"lost by {n.listed([named(name) for name in lost])}")
    return f" Outside that group, {metric.name} is {n.listed(parts)}." if metric and parts else ""


def group_name(group: Results) -> str:
    """Its levels of the factors that the study compares within."""
    reference = group.plan.variant(group.plan.reference)
    place = reference.cell or {"variant": reference.name}
    return ", ".join(f"{factor}={place[factor]}" for factor in group.plan.within if factor in place) or reference.name
