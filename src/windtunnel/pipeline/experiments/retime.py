"""Re-times two runs' stored trials in one command, in alternating order, so that their times can be compared.

This is the re-timing that a study gives a stored trial. It writes to the store alone, where later commands find it.
"""

import logging
from dataclasses import replace

from windtunnel.launch.reservation import Reservation
from windtunnel.measure.probe import probe
from windtunnel.pipeline import stages
from windtunnel.pipeline.workloads import load_workload, make_plan
from windtunnel.study.planning.plan import Plan
from windtunnel.study.running.project_lock import lock_project
from windtunnel.study.running.retiming import seconds_to_retime
from windtunnel.study.running.trial_runner import TrialRunner, new_sitting
from windtunnel.study.store.records import Trial
from windtunnel.study.store.store import Store, record_key
from windtunnel.study.store.studies import measurement_key
from windtunnel.study.verdicts.compare_runs import NamedRun, counterparts, timed_apart
from windtunnel.study.verdicts.means import finished_pairs
from windtunnel.system.errors import BadInput
from windtunnel.system.project import Project

log = logging.getLogger(__name__)
Pairs = list[tuple[Trial, Trial]]  # of one variant in both runs, the first run's trial first


def with_stored_retimings(run: NamedRun, project: Project) -> NamedRun:
    """Add the re-timings that the store has gained since the run's results were written."""
    store, trials = Store(project), []
    for trial in run.results.trials:
        stored = _in_store(trial, store)
        later = store.with_retimings(stored).retimings if stored else ()
        retimings = {one.sitting: one for one in (*trial.retimings, *later)}
        trials.append(trial.model_copy(update={"retimings": tuple(retimings.values())}))
    return run._replace(results=replace(run.results, trials=trials))


def retime(first: NamedRun, second: NamedRun, project: Project) -> None:
    """Re-time the pairs that no single command has timed. Those that can't run here any more get a warning."""
    wanted = [
        pairs
        for both in counterparts(first, second)
        if len(finished_pairs(both.first_trials, both.second_trials)) > 1  # one pair gives no verdict anyway
        if (pairs := timed_apart(both))
    ]
    if not wanted:
        return
    try:
        plans = [_plan_again(run, project) for run in (first, second)]
    except BadInput as error:
        log.warning("Nothing is re-timed, as the runs can't be planned with your present files. %s", error)
        return
    with lock_project(project) as reservation:
        runners = _runners(plans, project, reservation)
        for pairs in wanted:
            if all(_can_run(runner, trial) for pair in pairs for runner, trial in zip(runners, pair, strict=True)):
                _retime_pairs(runners, pairs)
            else:
                log.warning(
                    "%s is not re-timed: its code, data or machine is not the present one in both runs, or its trials "
                    "are not in this project's store.",
                    pairs[0][1].variant,
                )


def _plan_again(run: NamedRun, project: Project) -> Plan:
    plan = make_plan(run.results.plan.params, probe(), project)
    stages.download(stages.downloads_of(plan), project)
    return load_workload(plan.workload).as_trained(plan, run.results.trials)


def _runners(plans: list[Plan], project: Project, reservation: Reservation) -> list[TrialRunner]:
    sitting = new_sitting()
    return [TrialRunner(plan, load_workload(plan.workload), project, reservation, sitting=sitting) for plan in plans]


def _can_run(runner: TrialRunner, trial: Trial) -> bool:
    """Whether running the variant now would measure what the trial did."""
    variant = next((variant for variant in runner.plan.variants if variant.name == trial.variant), None)
    if variant is None or _in_store(trial, runner.store) is None:
        return False
    data = runner.workload.data_digest(variant, runner.project)
    return record_key(variant, trial.seed, data, runner.plan.machine) == _key(trial)


def _retime_pairs(runners: list[TrialRunner], pairs: Pairs) -> None:
    seconds = sum(seconds_to_retime(trial) for pair in pairs for trial in pair)
    log.info("Re-timing %d pairs of trials, which took %.0f s when they were stored.", len(pairs), seconds)
    for runner, trial in zip(runners, pairs[0], strict=True):
        variant = runner.plan.variant(trial.variant)
        if runner.plan.params.measure.warm_up or runner.workload.warm_up_key(variant, runner.plan, failing=False):
            runner.warm_up(variant)
    for number, pair in enumerate(pairs):
        sides = list(zip(runners, pair, strict=True))
        for runner, trial in reversed(sides) if number % 2 else sides:
            stored = _in_store(trial, runner.store)
            assert stored is not None
            runner.retime(runner.plan.variant(trial.variant), stored)


def _in_store(trial: Trial, store: Store) -> Trial | None:
    """A merge may have given the trial another number."""
    stored = store.trials.measurements(_key(trial))
    return next((one for one in stored if measurement_key(one) == measurement_key(trial)), None)


def _key(trial: Trial) -> str:
    return trial.id.rpartition("-")[0]
