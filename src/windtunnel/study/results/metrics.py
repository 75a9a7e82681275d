"""metrics.json: a study in one row, for `dvc exp show` and MLflow's table.

A speed-up never stands alone there. Beside it are its reference, the bounds that decide, and the verdicts.
"""

from typing import Any

from windtunnel.config.metric import SCORE_NAMES
from windtunnel.study.planning.plan import Plan
from windtunnel.study.verdicts.printed_bounds import speedup_bounds_text
from windtunnel.study.verdicts.summary import Summary, VariantSummary
from windtunnel.study.verdicts.winner import front_runner, improving_metric, losing_metric, peers, rivals


def metrics(plan: Plan, summary: Summary) -> dict[str, Any]:
    """The figures are those of the variant that params.yaml trains; without one, the best's or the reference's."""
    shown = summary.variant(plan.own or summary.best or plan.reference)
    variant, means = plan.variant(shown.name), shown.means
    compared = shown.name != shown.against
    row = {
        "variant": shown.name,
        "reference": shown.against,
        "speedup": shown.speedup.estimate,
        "speedup_low": shown.speedup_bounds.low if compared else None,
        "speedup_high": shown.speedup_bounds.high if compared else None,
        "time_verdict": time_standing(shown),
        "noisy": is_noisy(summary, shown),
        **_metric_columns(plan, summary, shown),
        "seconds": means.seconds.total,
        "images_per_second": means.images_per_second,
        "peak_gpu_bytes": None if means.peak_gpu_bytes is None else round(means.peak_gpu_bytes),
        "effective_batch": variant.effective_batch,
        "learning_rate": variant.settings.get("optim.lr"),
        "answer": short_answer(plan, summary),
    }
    if means.steps_per_second is not None:
        row["steps_per_second"] = means.steps_per_second
    if variant.timing_only:
        row["timing_only"] = True
    return row


def _metric_columns(plan: Plan, summary: Summary, shown: VariantSummary) -> dict[str, Any]:
    """Accuracy goes under its own name. Any other metric goes under `metric`, with its name and goal beside it.

    A classifier has all its scores, whichever of them is judged.
    """
    metric = summary.metric
    if metric is None:
        return {}
    key, timing_only = metric.key, plan.variant(shown.name).timing_only
    scored = shown.name != shown.against and scores_compare(plan, shown)
    columns = {
        key: None if timing_only else shown.means.metric,
        f"{key}_change": shown.metric_change.estimate if scored else None,
        f"{key}_change_low": shown.metric_bounds.low if scored else None,
        f"{key}_change_high": shown.metric_bounds.high if scored else None,
        f"{key}_verdict": metric_standing(plan, shown),
    }
    if metric.is_score:
        columns |= {score: None if timing_only else getattr(shown.means, score) for score in SCORE_NAMES}
    if metric.is_accuracy:
        return columns
    return {"metric_name": metric.name, "metric_goal": metric.goal} | columns


def short_answer(plan: Plan, summary: Summary) -> str:
    """The report's answer, short enough for a table's cell."""
    answer = _answer_of_first_group(plan, summary)
    if summary.metric and (lost := verdicts_of_other_groups(plan, summary)["lost"]):
        answer += f"; in other groups, {summary.metric.name} lost by {_few(lost)}"
    return answer


def _answer_of_first_group(plan: Plan, summary: Summary) -> str:
    if not peers(summary):
        return "the variants differ in their model or data" if rivals(summary) else "one variant, so no comparison"
    winner = front_runner(summary)
    if winner is None:
        noisy = any(is_noisy(summary, variant) for variant in peers(summary))
        answer = f"no variant is shown to be faster than {summary.reference}"
        if summary.metric and (lost := [variant.name for variant in losing_metric(summary)]):
            answer += f"; {summary.metric.name} lost by {_few(lost)}"
    else:
        noisy = is_noisy(summary, winner)
        speed = f"{winner.speedup.estimate:.2f}x ({speedup_bounds_text(winner.speedup_bounds, summary.rules)})"
        answer = f"{winner.name} is {speed} as fast as {winner.against}"
        if summary.metric and scores_compare(plan, winner):
            answer += f"; {summary.metric.name} {winner.metric_verdict}"
        elif summary.metric:
            answer += "; timing only"
    if summary.metric and (better := [variant.name for variant in improving_metric(summary)]):
        answer += f"; {summary.metric.name} improved by {_few(better)}"
    return f"{answer}; noisy" if noisy else answer


def verdicts_of_other_groups(plan: Plan, summary: Summary) -> dict[str, list[str]]:
    """The names of the variants outside the first group, by their verdict on the metric."""
    names: dict[str, list[str]] = {"kept": [], "unresolved": [], "lost": []}
    for variant in summary.variants:
        if variant.against != summary.reference and (standing := metric_standing(plan, variant)) in names:
            names[standing].append(variant.name)
    return names


def _few(names: list[str]) -> str:
    return " and ".join(names) if len(names) < 3 else f"{len(names)} variants"


def time_standing(variant: VariantSummary) -> str:
    """Its verdict on time. Another model or other data is marked, since less work is no speed-up."""
    if variant.name == variant.against:
        return "reference"
    return f"{variant.time_verdict} (other work)" if variant.differs_in else variant.time_verdict


def metric_standing(plan: Plan, variant: VariantSummary) -> str:
    """Its verdict on the metric, or why it has none."""
    if variant.metric_verdict is None:
        return "no metric"
    if not scores_compare(plan, variant):
        return "not compared" if "test_set" in variant.differs_in else "timing only"
    return "reference" if variant.name == variant.against else variant.metric_verdict


def scores_compare(plan: Plan, variant: VariantSummary) -> bool:
    """Whether its change in the metric against its reference means anything."""
    timing_only = plan.variant(variant.name).timing_only or plan.variant(variant.against).timing_only
    return not timing_only and "test_set" not in variant.differs_in


def is_noisy(summary: Summary, variant: VariantSummary) -> bool:
    """Whether its timings, or those of its reference, are flagged."""
    return bool(variant.noise or summary.variant(variant.against).noise)
