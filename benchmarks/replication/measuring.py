"""Runs a published study round by round, and saves its results after each, so that a later command can carry on.

That command needs only the results folder, and may run on another machine with the same GPU: every pair that a claim
compares is timed within one command.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from replication.catalog import gpus_for
from replication.costs import Cost, Costs
from replication.keeping import NotKept, keep
from replication.kept import Kept
from replication.work import Progress, Round, Work
from windtunnel.config.load import load_params
from windtunnel.config.machine import Machine
from windtunnel.pipeline import stages
from windtunnel.pipeline.announce import announce
from windtunnel.pipeline.out_folder import check_for_results, publish
from windtunnel.pipeline.progress import ProgressView
from windtunnel.pipeline.tracking import open_tracker
from windtunnel.pipeline.workloads import load_workload, make_plan
from windtunnel.report.claims import measured
from windtunnel.study.claims.claim import TIMED_IN_TRIALS
from windtunnel.study.claims.findings import check_claims
from windtunnel.study.planning.plan import Plan, Variant
from windtunnel.study.results.folder import Results, read_results, write_results
from windtunnel.study.results.own_files import mark_as_ours
from windtunnel.study.running.project_lock import lock_project
from windtunnel.study.running.retiming import seconds_to_retime
from windtunnel.study.running.schedule import mirrored, needing_warm_up, run_round
from windtunnel.study.running.trial_runner import TrialRunner, new_sitting
from windtunnel.study.store.records import Profile, Trial
from windtunnel.study.store.store import Store
from windtunnel.system.project import Project

log = logging.getLogger("windtunnel.published")
_SIZES = ("data.fraction", "data.holdout", "train.epochs")


class TimeLimit:
    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds, self._end = seconds, time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._end - time.monotonic()


@dataclass(frozen=True)
class Job:
    """One study, as the command line asks for it."""

    work: Work
    settings: Sequence[str]  # KEY=VALUE, as `-S` takes them
    out: Path  # its results folder
    machine: Machine
    data_path: str | None
    again: bool = False

    def earlier(self) -> Results | None:
        """Return what the results folder holds, if that is of the study as it is now, on this kind of machine."""
        if self.again or not (self.out / "plan.json").exists():
            return None
        results, study = read_results(self.out), self.work.study
        sizes = {entry.name: [entry.overrides[key] for key in _SIZES] for entry in study.entries}
        same = all(sizes.get(v.name) == [v.settings[key] for key in _SIZES] for v in results.plan.variants)
        if any(variant.sliced for variant in results.plan.variants) and results.plan.params.data.path != self.data_path:
            return None
        return results if same and results.plan.claims == study.claims and self._is_like(results.plan.machine) else None

    def keep(self, docs: Path) -> None:
        try:
            keep(self.out, docs)
        except NotKept as refusal:
            log.warning("%s", refusal)

    def _is_like(self, other: Machine) -> bool:
        """Without a GPU the command only lists what is left, for any GPU."""
        return _hardware(other) == _hardware(self.machine) if self.machine.gpus else bool(other.gpus)

    def carrying_on(self) -> "Job":
        return replace(self, again=False)

    def remaining(self, kept: Kept | None) -> list[Round]:
        """List the rounds to run, without planning. The results folder may yet prove to be of other code."""
        if self.is_covered_by(kept):
            return []
        earlier = self.earlier()
        return self.work.remaining(
            progress_of(earlier.plan, earlier.trials, earlier.profiles) if earlier else Progress()
        )

    def is_covered_by(self, kept: Kept | None) -> bool:
        if kept is None or self.again or kept.sliced or not self._is_like(kept.machine):
            return False
        if not (self.work.claims or self.work.only):
            return True
        trials = frozenset((row.variant, row.seed) for row in kept.trials)
        return kept.of_todays_size and not self.work.remaining(Progress(trials, Counter(kept.profiled), kept.findings))


def progress_of(plan: Plan, trials: Sequence[Trial], profiles: Sequence[Profile]) -> Progress:
    """A trial that failed is still to do."""
    done = frozenset((trial.variant, trial.seed) for trial in trials if trial.status in ("ok", *plan.tolerates))
    return Progress(done, Counter(profile.variant for profile in profiles), check_claims(plan, trials, profiles))


def measure(job: Job, project: Project, costs: Costs, limit: TimeLimit, docs: Path, report: bool) -> None:
    """Run the rounds that fit in the time limit, and keep the results after each."""
    check_for_results(job.out)
    earlier = job.earlier()
    plan = _plan(job, earlier, project)
    announce(plan)
    stages.download(stages.downloads_of(_with_only(plan, [entry.name for entry in job.work.selected])), project)
    workload, sitting = load_workload(plan.workload), new_sitting()
    with lock_project(project) as reservation, open_tracker(project, plan.params) as tracker:
        plan = workload.choose(plan, project, reservation)
        unknown_length = plan.model_copy(update={"params": plan.params.model_copy(update={"repeats": "auto"})})
        with ProgressView(unknown_length, Store(project)) as view:
            runner = TrialRunner(plan, workload, project, reservation, (view, tracker), sitting=sitting)
            profiler = TrialRunner(plan, workload, project, reservation, fresh=True, sitting=sitting)
            study = StudyRun(job, runner, profiler, costs, _usable(earlier, runner, job.out))
            while study.next_round(limit):
                study.save()
                stages.require_success(study.trials, plan.tolerates)
                if study.has_whole_rounds:
                    job.keep(docs)
    if report and study.trials:
        study.save(report=True)
    for finding in check_claims(plan, study.trials, study.profiles):
        if finding.outcome != "not testable here":
            log.info("%s: %s Measured: %s.", finding.outcome.capitalize(), finding.claim.text, measured(finding))


def _plan(job: Job, earlier: Results | None, project: Project) -> Plan:
    """Plan the variants that this command or an earlier one trains, and those that the machine is too small for."""
    work = job.work
    names = {*work.remaining(Progress())[0].trials, *(trial.variant for trial in (earlier.trials if earlier else ()))}
    entries = tuple(entry for entry in work.study.entries if entry.name in names or gpus_for(entry) > work.gpus)
    reference = work.study.reference if work.study.reference in names else entries[0].name
    study = replace(work.study, entries=entries, reference=reference)
    plan = make_plan(load_params(project, job.settings), job.machine, project, study, job.settings)
    # `auto` widens the intervals, as each further look at an unresolved claim is another chance of a wrong verdict.
    repeats = "auto" if work.may_add_rounds else work.usual_rounds
    return plan.model_copy(update={"params": plan.params.model_copy(update={"repeats": repeats})})


def _with_only(plan: Plan, names: Sequence[str]) -> Plan:
    return plan.model_copy(update={"variants": tuple(variant for variant in plan.variants if variant.name in names)})


def _usable(earlier: Results | None, runner: TrialRunner, out: Path) -> Results | None:
    """Return the earlier results if they are of the same code and data. Otherwise move their folder aside."""
    plan = runner.plan
    planned = {
        variant.name: (
            variant.config.key_fields(),
            variant.code_digest,
            runner.workload.data_digest(variant, runner.project),
        )
        for variant in plan.variants
    }
    if earlier:
        found = [(t.variant, (t.config.key_fields(), t.code_digest, t.data_digest)) for t in earlier.trials]
        if all(planned.get(name) == identity for name, identity in found):
            return earlier
    if (out / "plan.json").exists():
        aside = next(
            path for number in count(1) if not (path := out.parent / "earlier" / f"{out.name}-{number}").exists()
        )
        aside.parent.mkdir(exist_ok=True)
        out.rename(aside)
        log.warning("The results in %s are not carried on, and were moved to %s.", out, aside)
    return None


def _hardware(machine: Machine) -> tuple[object, ...]:
    return {gpu.name for gpu in machine.gpus}, machine.libraries.get("torch")


class StudyRun:
    """The trials and profiles of one study so far. `profiler` reuses nothing: each round has its own profile."""

    def __init__(
        self, job: Job, runner: TrialRunner, profiler: TrialRunner, costs: Costs, earlier: Results | None
    ) -> None:
        self._job, self._runner, self._profiler, self._costs = job, runner, profiler, costs
        self._trials = {(trial.variant, trial.seed): trial for trial in (earlier.trials if earlier else ())}
        self._warmed_up: set[Hashable] = set()
        self.profiles = list(earlier.profiles if earlier else ())
        self.has_whole_rounds = True
        claims = [claim for claim in job.work.claims if claim.figure in TIMED_IN_TRIALS]
        self._pairs = list(dict.fromkeys((other, own) for claim in claims for own, other in claim.cells if other))

    @property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    def next_round(self, limit: TimeLimit) -> bool:
        """Run the next round if it should end in time. Of one that no command has time for, run as much as fits."""
        plan = self._runner.plan
        rounds = self._job.work.remaining(progress_of(plan, self.trials, self.profiles))
        if not rounds:
            return False
        seed, due = rounds[0].seed, rounds[0].trials
        lost = [name for name in self._with_partners(rounds[0]) if name not in due and not self._stored(name, seed)]
        whole = part = replace(rounds[0], trials=[*lost, *due])
        if self._seconds(whole) > limit.seconds:
            part = replace(whole, profiles=[]) if whole.trials else whole  # profiles are compared within one command
            while self._seconds(part) > limit.left and len(part.trials) > 1:
                part = replace(part, trials=part.trials[:-1])
        if (seconds := self._seconds(part)) > limit.left:
            log.info("Round %d of %s would take about %.0f s, which is not left.", part.number + 1, plan.study, seconds)
            return False
        log.info("Round %d of %s.", part.number + 1, plan.study)
        # Each group's variants run together, so that a host that slows down meets both sides of a comparison.
        names = self._with_partners(part)
        groups = [[variant for variant in group.variants if variant.name in names] for group in plan.groups()]
        variants = [variant for group in groups for variant in mirrored(group, part.number)]
        self._warm_up([variant for variant in variants if not self._stored(variant.name, seed)])
        for trial in run_round(self._runner, variants, part.seed, self._pairs, self._warm_up):
            self._trials[trial.variant, trial.seed] = trial
        if not stages.unexpected(self.trials, plan.tolerates):
            self.profiles += filter(None, (self._profiler.profile(plan.variant(name)) for name in part.profiles))
        self.has_whole_rounds = part == whole
        return True

    def save(self, report: bool = False) -> None:
        runner = self._runner
        with TemporaryDirectory(prefix="windtunnel-") as folder:
            draft = Path(folder)
            write_results(draft, runner.plan, self.trials, self.profiles, runner.workload)
            if report:
                stages.plot(runner.project, draft, self._job.out)
            else:
                mark_as_ours(draft)
                publish(runner.project, draft, self._job.out)

    def _stored(self, name: str, seed: int) -> Trial | None:
        return self._runner.stored_trial(self._runner.plan.variant(name), seed)

    def _warm_up(self, variants: list[Variant]) -> None:
        for variant in needing_warm_up(self._runner.plan, self._runner.workload, variants, self._warmed_up):
            self._runner.warm_up(variant)

    def _with_partners(self, one: Round) -> list[str]:
        """Add the variants that an earlier command ran in this round, if claims link them to the new ones.

        The store may have lost them. One that runs again then needs its own partners beside it too.
        """
        names, before = set(one.trials), None
        while names != before:
            before = names
            paired = {name for pair in self._pairs if names.intersection(pair) for name in pair}
            names = names | {name for name in paired if (name, one.seed) in self._trials}
        return [variant.name for variant in self._runner.plan.variants if variant.name in names]

    def _seconds(self, one: Round) -> float:
        seconds = sum(self._cost(name).profile for name in one.profiles)
        for name in self._with_partners(one):
            stored = self._stored(name, one.seed)
            seconds += seconds_to_retime(stored) if stored else self._cost(name).trial
        return seconds

    def _cost(self, name: str) -> Cost:
        """Go by the variant's last trial, or else by the kept ones. A variant without an estimate is always started."""
        own = [trial.seconds for trial in self.trials if trial.variant == name and trial.status == "ok"]
        if own:
            training = own[-1].train or 0.0
            return Cost(own[-1].total - training, training)
        entry = next(entry for entry in self._job.work.study.entries if entry.name == name)
        return self._costs.of(entry) or Cost(0.0, 0.0)
