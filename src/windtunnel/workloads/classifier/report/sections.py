"""The outline of the classifier's sections in a report."""

from windtunnel.report.content import environment, resources
from windtunnel.report.workload_report import Sections, WorkloadReport
from windtunnel.study.results.folder import Results
from windtunnel.workloads.classifier.report import (
    classes,
    curves,
    evidence,
    means,
    models,
    profiles,
    setting,
    sweeps,
    switches,
)


class ClassifierReport(WorkloadReport):
    def setting(self, results: Results) -> str:
        return setting.sentence(results)

    def winners_switches(self, results: Results) -> str:
        return switches.winners_switches(results)

    def overview(self, results: Results) -> Sections:
        return {"Models and data sets": models.side_by_side(results)}

    def measurements(self, results: Results) -> Sections:
        summary = results.summary
        return {
            "Reaching the target": means.target(summary),
            "Learning curves": curves.learning(results),
            "Where the time goes": means.time_split(summary),
            "What limits a step": profiles.steps(results),
            "Memory, energy and cost": resources.memory_and_energy(results, self.peak_memory),
            "Accuracy and F1": means.accuracy_and_f1(summary),
            "Recall and confusion by class": classes.by_class(results),
            "Scaling": curves.scaling(results),
            "The profiler's figures by batch and GPUs": sweeps.charts(results),
            "What really ran": evidence.observed(results),
            "Mixed precision": [*evidence.precision(summary), *curves.loss_scale(results)],
            "Environment": [
                environment.facts(results),
                *setting.initial_models(results.plan),
                *environment.listings(results, lambda trial: setting.trial_cells(trial, results.plan)),
            ],
        }
