"""The parts of a report that depend on the workload.

`WorkloadReport` suits any workload, because it uses only what every trial has. A workload with more to say, such as
the classifier, overrides its methods. `pipeline.report` chooses the right one, and `content.page` lays out the rest.
"""

from statistics import fmean

from windtunnel.config.metric import Metric
from windtunnel.report import numbers as n
from windtunnel.report.blocks import Block, Span, explained, table
from windtunnel.report.content import environment, resources
from windtunnel.report.content.commands import commands
from windtunnel.study.results.folder import Results
from windtunnel.study.store.records import Trial

Sections = dict[str, list[Block]]  # by title, in order. A section without blocks is left out.


class WorkloadReport:
    peak_memory = "what PyTorch reserved after the warm-up"  # what a trial's `peak_gpu_bytes` counts

    def setting(self, results: Results) -> str:
        """Say what was run, how often and on what hardware."""
        variants = n.counted(len(results.plan.variants), "variant")
        return f"The study runs {variants} in {environment.rounds(results)}, on {environment.hardware(results.plan)}."

    def winners_switches(self, results: Results) -> str:
        """Say what the fastest variant does differently from the reference, or nothing."""
        return ""

    def how_to_apply(self, results: Results) -> list[Block]:
        """Return the commands that run the variant which the verdicts favour."""
        return commands(results)

    def overview(self, results: Results) -> Sections:
        """Return the sections that come before the verdicts on a ladder's neighbours and a grid's factors."""
        return {}

    def measurements(self, results: Results) -> Sections:
        """Return the sections that follow all the verdicts."""
        return {
            "Time": resources.total_time(results.summary),
            "Memory, energy and cost": resources.memory_and_energy(results, self.peak_memory),
            **_final_metric(results),
            "Environment": [
                environment.facts(results),
                *environment.listings(results, lambda trial: _metric_cell(trial, results.plan.metric)),
            ],
        }


def _final_metric(results: Results) -> Sections:
    metric = results.plan.metric
    if metric is None:
        return {}
    values: dict[str, list[float]] = {}
    for trial in results.trials:
        if trial.status == "ok" and (value := trial.value_of(metric)) is not None and not trial.timing_only:
            values.setdefault(trial.variant, []).append(value)
    rows = [(name, _spread(own, metric)) for name, own in values.items()]
    better = "Lower" if metric.goal == "minimize" else "Higher"
    return {f"Final {metric.name}": explained(table(rows), f"Over the finished trials. {better} is better.")}


def _spread(values: list[float], metric: Metric) -> dict[str, Span]:
    figures = {"Mean": fmean(values), "Lowest": min(values), "Highest": max(values)}
    return {column: metric.format_value(value) for column, value in figures.items()}


def _metric_cell(trial: Trial, metric: Metric | None) -> dict[str, Span]:
    if metric is None:
        return {}
    return {f"Final {metric.name}": metric.format_value(None if trial.timing_only else trial.value_of(metric))}
