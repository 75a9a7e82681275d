"""A script's sections in a report: the commands, where the time goes, the loss curve, and what each switch did."""

from collections.abc import Sequence

from windtunnel.config.resolved import format_value
from windtunnel.config.script_outcome import SwitchOutcome
from windtunnel.report import axis
from windtunnel.report import numbers as n
from windtunnel.report.blocks import (
    Bar,
    Bars,
    Block,
    Code,
    Command,
    Gallery,
    Lines,
    Paragraph,
    Series,
    Span,
    Table,
    explained,
    table,
)
from windtunnel.report.content import environment, resources
from windtunnel.report.content.commands import recommendation
from windtunnel.report.wording import named, speedup_range
from windtunnel.report.workload_report import Sections, WorkloadReport
from windtunnel.study.results.folder import Results
from windtunnel.study.store.records import Trial
from windtunnel.study.verdicts.winner import front_runner
from windtunnel.workloads.script.command import TRIAL_PLACEHOLDERS, placeholders_in
from windtunnel.workloads.script.settings import Script, switches_of
from windtunnel.workloads.script.switch_table import as_overrides
from windtunnel.workloads.script.verdicts import step_counts, switch_outcomes, training_of

STYLES = 6  # as many lines as can be told apart; further ones are grey
MOST_RUNS = 5


class ScriptReport(WorkloadReport):
    peak_memory = "the most that PyTorch had allocated to tensors at any time, warm-up included"

    def winners_switches(self, results: Results) -> str:
        winner = front_runner(results.summary)
        if winner is None:
            return ""
        added = dict(
            _switches_that_acted(results, winner.name).items() - _switches_that_acted(results, winner.against).items()
        )
        if not added:
            return ""
        return f"{named(winner.name)} ran with {n.listed(as_overrides(added), most=len(added))}."

    def how_to_apply(self, results: Results) -> list[Block]:
        choice = recommendation(results.summary)
        if choice is None:
            return []
        name, advice = choice
        script, overrides = Script.of(results.plan.variant(name)), as_overrides(_switches_that_acted(results, name))
        if script.revision is not None:
            return []
        options = "".join(f"-S {override} " for override in overrides)
        prefix = (
            f"windtunnel exec {options}-- "
            if overrides or placeholders_in(script.shown) & {*TRIAL_PLACEHOLDERS}
            else ""
        )
        return [Paragraph(advice), Command("Command", prefix + script.shown)]

    def overview(self, results: Results) -> Sections:
        return {"What was run": _commands(results)}

    def measurements(self, results: Results) -> Sections:
        general = super().measurements(results)
        own = {
            "Time": [*general.pop("Time"), *_time_split(results)],
            "What each switch did": _switches(results),
            "Training loss": _loss_curves(results),
        }
        return own | general


def _finished(results: Results, name: str) -> list[Trial]:
    return [trial for trial in results.trials if trial.variant == name and trial.status == "ok"]


def _switches_that_acted(results: Results, name: str) -> dict[str, object]:
    acted = {one.key for trial in _finished(results, name) for one in switch_outcomes(trial) if one.had_effect}
    return {key: value for key, value in switches_of(results.plan.variant(name)).items() if f"train.{key}" in acted}


def _commands(results: Results) -> list[Block]:
    rows = []
    for variant in results.plan.variants:
        script, trials = Script.of(variant), [trial for trial in results.trials if trial.variant == variant.name]
        seen = [training for trial in trials if (training := training_of(trial))]
        seedings = [trial.script.seeding for trial in trials if trial.script]
        cells: dict[str, Span] = {
            "Command": Code(script.shown),
            "Revision": Code(script.revision[:12]) if script.revision else n.UNKNOWN,
            "PyTorch": environment.distinct(training.torch_version for training in seen) or n.UNKNOWN,
            "Device": environment.distinct(training.device for training in seen if training.device) or n.UNKNOWN,
            "Seeding in the first round": seedings[0] if seedings else n.UNKNOWN,
        }
        rows.append((variant.name, cells))
    return explained(table(rows, worded=True), "Each trial starts from the same files, and its writes are discarded.")


def _time_split(results: Results) -> list[Block]:
    rates = {variant.name: variant.means.steps_per_second for variant in results.summary.variants}
    observed = [variant for variant in results.summary.variants if rates[variant.name]]
    if not observed:
        return []
    bars, rows = [], []
    for variant in observed:
        seconds = variant.means.seconds
        parts = {"Set-up": seconds.setup, "Steps": seconds.train, "Pauses": seconds.eval, "Finish": seconds.finish}
        bars.append(Bar(variant.name, list(parts.values()), n.duration(seconds.total)))
        counts = step_counts(_finished(results, variant.name))
        steady = variant.steady_speedup
        cells: dict[str, Span] = {
            "Steps a second": n.figure(rates[variant.name]),
            "Over the reference": n.times(steady.estimate) if variant.name != variant.against else "reference",
            "95% interval": (variant.name != variant.against and speedup_range(steady)) or n.UNKNOWN,
            "Length": environment.count_range(counts, "step") if counts else n.UNKNOWN,
        }
        rows.append((variant.name, cells | {part: n.duration(value) for part, value in parts.items()}))
    charts = [
        Bars("time-split", "Where the time goes", bars, list(parts)),
        *resources.bar_chart("step-rate", "Steady steps a second", rates.items(), n.figure),
    ]
    key = (
        "A step is a backward pass. Set-up is the imports, the data, and what warm-up and compilation add. Pauses are "
        "the evaluations that call model.eval() or read a DataLoader, and other gaps of over five times a usual step. "
        "Any other work counts as part of the steps. Finish is all that follows the last step."
    )
    return [Gallery(charts), *explained(table(rows), key)]


def _switches(results: Results) -> list[Block]:
    rows: list[Sequence[Span]] = []
    for variant in results.plan.variants:
        trials = _finished(results, variant.name)
        alike: dict[tuple[str, str], list[SwitchOutcome]] = {}
        for outcome in (outcome for trial in trials for outcome in switch_outcomes(trial)):
            alike.setdefault((outcome.key, _ending(outcome)), []).append(outcome)
        for (key, ending), outcomes in alike.items():
            share = "" if len(outcomes) == len(trials) else f" in {len(outcomes)} of {len(trials)} trials"
            setting = Code(f"{key}={format_value(variant.settings[key])}")
            rows.append([variant.name, setting, ending + share, outcomes[0].reason])
    return [Table(["Variant", "Switch", "Outcome", "Proof or reason"], rows, worded=True)] if rows else []


def _ending(outcome: SwitchOutcome) -> str:
    if outcome.acted_in_part:
        return "acted in part"
    if outcome.dropped:
        return "dropped"
    return "acted" if outcome.acted else "had no effect"


def _loss_curves(results: Results) -> list[Block]:
    series: list[Series] = []
    for variant in results.plan.variants:
        curves = [training.losses for trial in _finished(results, variant.name) if (training := training_of(trial))]
        runs = [[(step, loss) for step, loss in curve if loss is not None] for curve in curves]
        runs = [run for run in runs if len(run) > 1]
        if runs and len(series) < STYLES:
            series.append(Series(variant.name, runs[:MOST_RUNS], len(series)))
        elif runs:
            series.append(Series(variant.name, runs[:1], None))
    if not series:
        return []
    steps, losses = zip(*(point for one in series for run in one.runs for point in run), strict=True)
    chart = Lines("training-loss", "Training loss", "Step", axis.linear(steps, whole=True), axis.linear(losses), series)
    key = f"The value that the script calls backward on. Bold: the first round. Faint: up to {MOST_RUNS - 1} others."
    return explained([Gallery([chart])], key)
