"""`windtunnel tune` for a script: run it whole, search with short probes, then confirm the finalists in rounds."""

import json
import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from windtunnel.config.load import dotted, make_params
from windtunnel.config.machine import Machine
from windtunnel.config.params import Params
from windtunnel.launch.reservation import Reservation
from windtunnel.pipeline import stages
from windtunnel.pipeline.announce import announce
from windtunnel.pipeline.out_folder import write_files
from windtunnel.report.terminal import printable
from windtunnel.study.planning.plan import Plan
from windtunnel.study.planning.planner import plan_study
from windtunnel.study.planning.variants import Entry, Study
from windtunnel.study.results.own_files import STUDY_FILES
from windtunnel.study.running.project_lock import lock_project
from windtunnel.study.running.trial_runner import new_sitting
from windtunnel.study.store.records import Trial
from windtunnel.study.tune.search import Search
from windtunnel.study.verdicts.summarise import summarise
from windtunnel.study.verdicts.winner import front_runner
from windtunnel.system.errors import WindtunnelError
from windtunnel.system.project import Project
from windtunnel.workloads.plain_code import plain_code
from windtunnel.workloads.script.settings import Script
from windtunnel.workloads.script.switch_table import SCRIPT_SWITCHES, as_overrides
from windtunnel.workloads.script.tune.candidates import Candidates, ScriptProbe, Traits, risky_changes
from windtunnel.workloads.script.tune.choice import AS_WRITTEN, Choice, choose
from windtunnel.workloads.script.tune.probes import Prober, run_briefly, traits_of
from windtunnel.workloads.script.verdicts import training_of
from windtunnel.workloads.script.workload import ScriptWorkload

log = logging.getLogger(__name__)
REFERENCE, FINALIST = "as-written", "tuned"
FIRST_TIMEOUT = 600.0  # seconds, unless the user gives one. Without it, a script that never ends would hang `tune`
LATER_TIMEOUT_FACTOR = 3  # over the first whole run
# Unless the user gives the rounds, there is time for this many, and for the first number even if that is over budget.
FEWEST_ROUNDS_ALLOWED, MOST_ROUNDS_ALLOWED = 4, 8


@dataclass(frozen=True)
class _Rounds:
    """Plans and runs whole trials. They share one sitting, so the first run is also the first round's reference."""

    params: Params
    reference: str
    machine: Machine
    project: Project
    reservation: Reservation
    workload: ScriptWorkload
    sitting: str

    def plan(self, finalists: list[ScriptProbe], changes: dict[str, Any]) -> Plan:
        entries = [Entry(self.reference, {}, {}), *(Entry(_name(probe), probe.changes, {}) for probe in finalists)]
        study = Study("tune", "Which switches make this script faster?", self.reference, False, tuple(entries))
        return plan_study(self.workload, make_params(dotted(self.params) | changes), self.machine, self.project, study)

    def run(self, plan: Plan) -> list[Trial]:
        return stages.train_reserved(plan, self.workload, self.project, self.reservation, sitting=self.sitting)


def tune_script(
    params: Params,
    machine: Machine,
    project: Project,
    out: Path,
    minutes: float,
    most_finalists: int,
    fresh: bool,
    name: str | None = None,
    chooses_rounds: bool = False,
) -> None:
    excluded = _excluded_switches(params)
    sitting = new_sitting()
    params = _as_written(params, label=sitting if fresh else None)
    with lock_project(project) as reservation:
        rounds = _Rounds(params, name or REFERENCE, machine, project, reservation, ScriptWorkload(), sitting)
        began = time.monotonic()
        search, traits, whole = _search(rounds, excluded, minutes)
        searched = time.monotonic()
        log.info(search.time_taken(searched - began))
        timeout = params.script.timeout or max(FIRST_TIMEOUT, LATER_TIMEOUT_FACTOR * whole.seconds.total)
        finalists = search.finalists(most_finalists, risky_changes)
        repeats = _rounds_as_needed(params, whole, finalists) if chooses_rounds else {}
        plan = rounds.plan(finalists, {"script.timeout": timeout} | repeats)
        trials = []
        if len(plan.variants) > 1:
            announce(plan)
            trials = rounds.run(plan)

    if trials:
        choice = _judge(plan, trials, project, out)
    else:
        cause = "No probe beat the script as written."
        if not search.finished:
            cause = "The time ran out before any probe beat the script as written. Raise --minutes to try the rest."
        choice = Choice(sentences=(cause, AS_WRITTEN))
        write_files(project, out, {}, replacing=STUDY_FILES)  # an earlier search's report would contradict this one
    record = {
        "search_seconds": searched - began,
        "confirmation_seconds": time.monotonic() - searched,
        "probes": [probe.model_dump(mode="json") for probe in search.probes],
    }
    _hand_over(choice, Script.of(whole), traits, record, project, out)


def _rounds_as_needed(params: Params, whole: Trial, finalists: list[ScriptProbe]) -> dict[str, Any]:
    """On a noisy host, three rounds leave even a gain of 1.7x unresolved. A noisy metric may never resolve."""
    one_round = (whole.seconds.total + sum(probe.seconds or 0.0 for probe in finalists)) / 60
    budget = max(FEWEST_ROUNDS_ALLOWED * one_round, params.measure.budget_minutes)
    return {"repeats": "auto", "measure.budget_minutes": math.ceil(min(MOST_ROUNDS_ALLOWED * one_round, budget))}


def _excluded_switches(params: Params) -> list[str]:
    """A switch that the user has set to off is not tried."""
    asked = {row: getattr(params.train, row.name) for row in SCRIPT_SWITCHES}
    for row, value in asked.items():
        if value not in ("auto", row.off):
            log.warning("`tune` chooses %s itself, so your value is not used. Set it to off to rule it out.", row.key)
    return [row.key for row, value in asked.items() if value == row.off]


def _as_written(params: Params, label: str | None) -> Params:
    """`label` replaces measure.fresh, so that no trial of an earlier command is reused, and this one's first is."""
    changes: dict[str, Any] = {row.key: "auto" for row in SCRIPT_SWITCHES}
    changes |= {"script.tuned": False, "measure.warm_up": False}  # the probes are the warm-ups
    return make_params(dotted(params) | changes | {"measure.fresh": label or params.measure.fresh})


def _search(rounds: _Rounds, excluded: list[str], minutes: float) -> tuple[Search[ScriptProbe], Traits, Trial]:
    timeout = rounds.params.script.timeout or FIRST_TIMEOUT
    plan = rounds.plan([], {"repeats": 1, "script.timeout": timeout})
    script, launcher = Script.of(plan.variants[0]), rounds.workload.launcher(rounds.project, rounds.reservation)
    for notice in plan.variants[0].notices:
        log.warning("%s", notice)
    log.info("Running %s for a few steps, to see how it trains.", script.shown)
    first = run_briefly(launcher, script, {}, plan.params.seed, timeout, rounds.machine)
    traits = traits_of(first)
    log.info("Running it whole, to learn its length. It is stopped if it takes more than %g s (--timeout).", timeout)
    (whole,) = rounds.run(plan)
    training = training_of(whole)
    if whole.status != "ok":
        raise WindtunnelError(f"The script does not finish as it is written. {whole.error}")
    if training is None or not (training.steps and training.steps_per_second):
        raise WindtunnelError("The steps of the whole run could not be timed. Let the script train for longer.")
    log.info("As written: %.1f steps a second, %.1f s", training.steps_per_second, whole.seconds.total)
    search = Search(Prober(launcher, whole, first, rounds.sitting, time.monotonic() + 60 * minutes))
    search.run(Candidates(traits, rounds.machine, plan.metric is not None, excluded))
    return search, traits, whole


def _judge(plan: Plan, trials: list[Trial], project: Project, out: Path) -> Choice:
    """Choose a finalist, and write the report. The report's own advice follows the verdicts alone, and may differ."""
    summary = summarise(plan, trials)
    choice, favoured = choose(plan, trials, summary), front_runner(summary)
    shown, notices = choice.name or plan.reference, plan.notices
    if favoured is not None and favoured.name != shown:
        notices += (" ".join([f"`windtunnel tune` chose {shown}.", *choice.sentences]),)
    stages.report(plan.model_copy(update={"own": shown, "notices": notices}), trials, project, out)
    return choice


def _name(probe: ScriptProbe) -> str:
    """Name a finalist after its changes to the arithmetic, as in tuned-bf16."""
    parts = [key.removeprefix("train.") if value is True else str(value) for key, value in risky_changes(probe)]
    return "-".join([FINALIST, *parts])


def _hand_over(
    choice: Choice, script: Script, traits: Traits, search: dict[str, Any], project: Project, out: Path
) -> None:
    overrides = as_overrides(choice.switches)
    options = " ".join(f"-S {override}" for override in overrides)
    command = f"windtunnel exec {options} -- {script.shown}" if overrides else script.shown
    code = plain_code(choice.switches, traits.on_gpu) if overrides else None
    record = {
        "format": 1,
        "winner": choice.name if choice.is_confirmed else None,
        "chosen": choice.name,
        "overrides": dict(override.split("=") for override in overrides),
        "command": command,
        "code": code,
    }
    files = {"tune.json": json.dumps(record | search, indent=1), "overrides.txt": f"{options}\n"}
    write_files(project, out, {name: text.encode() for name, text in files.items()})
    print("", *map(printable, choice.sentences), sep="\n")
    print(f"\n  {command}")
    if code:
        print(f"\nThe same settings as plain PyTorch:\n\n{code}", end="")
