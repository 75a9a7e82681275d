"""Gets one trial or profile: from the store if it is there, and otherwise by running the workload and storing it.

`schedule` decides which trials are needed, and in what order. The workload decides what a run does.
"""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from typing import TypeVar
from uuid import uuid4

from windtunnel.config.outcome import StepDown
from windtunnel.launch.job import Event
from windtunnel.launch.reservation import Reservation
from windtunnel.measure.sample import Sample
from windtunnel.study.claims.claim import TIMED_IN_PROFILES
from windtunnel.study.planning.plan import Plan, Variant
from windtunnel.study.running.observer import Observer
from windtunnel.study.running.provenance import container_image, dvc_experiment, git_commit
from windtunnel.study.running.retiming import epochs_to_retime, retiming_from
from windtunnel.study.store.records import COMPLETED, Ending, Identity, Measurement, Origin, Profile, Seconds, Trial
from windtunnel.study.store.store import RecordTable, Store, record_key
from windtunnel.study.workload import FallBack, InterruptedAtEnd, RunRequest, Workload
from windtunnel.system.project import Project

log = logging.getLogger(__name__)
R = TypeVar("R", Trial, Profile)
T = TypeVar("T")


def new_sitting() -> str:
    """Return an id for the records' `sitting` field, which marks the times that one command measured."""
    return uuid4().hex[:12]


class TrialRunner:
    """Runs the variants of one plan. `reservation` comes from `lock_project`.

    With `fresh`, nothing stored is reused. `on_poll` is called while a run goes on, and can end it by raising. Times
    are compared only if they have the same `sitting`, so a command that makes several runners gives them all one.
    """

    def __init__(
        self,
        plan: Plan,
        workload: Workload,
        project: Project,
        reservation: Reservation,
        observers: Sequence[Observer] = (),
        fresh: bool = False,
        on_poll: Callable[[], None] = lambda: None,
        sitting: str | None = None,
    ) -> None:
        self.plan, self.workload, self.project = plan, workload, project
        self.store = Store(project)
        self.sitting = sitting or new_sitting()
        self._reservation, self._observers, self._fresh, self._on_poll = reservation, observers, fresh, on_poll
        self._work = self.store.root / "work"
        self._commit = git_commit(project)
        self._step_downs: dict[str, tuple[StepDown, ...]] = {}  # by the variant's name

    def stored_trial(self, variant: Variant, seed: int) -> Trial | None:
        stored = self._stored(self.store.trials, variant, seed)
        return stored and self.store.with_retimings(stored)

    def trial(self, variant: Variant, seed: int) -> Trial:
        if (stored := self.stored_trial(variant, seed)) is not None:
            for observer in self._observers:
                observer.trial_reused(stored)
            return stored
        identity = self._identity(self.store.trials, variant, seed)
        checkpoints = self.store.checkpoints(self._key(variant, seed), self.plan.params.measure.fresh)
        if self._fresh:
            shutil.rmtree(checkpoints, ignore_errors=True)
        for observer in self._observers:
            observer.trial_started(Trial.of(identity, seed, Measurement(status="failed", seconds=Seconds(total=0))))
        request = replace(self._request(variant, seed), checkpoints=checkpoints, on_event=self._tell_observers)
        interrupted = False
        try:
            with self._clearing_work_folder():
                try:
                    measurement = self._run(self.workload.run, request)
                except InterruptedAtEnd as interrupt:
                    measurement, interrupted = interrupt.measurement, True
                trial = Trial.of(identity, seed, measurement)
                self.store.trials.add(trial, self._work)
        except BaseException:
            for observer in self._observers:
                observer.trial_interrupted()
            raise
        if trial.status in COMPLETED:  # after a fault, the next try resumes from them
            shutil.rmtree(checkpoints, ignore_errors=True)
        for observer in self._observers:
            observer.trial_ended(trial)
        if interrupted:
            raise KeyboardInterrupt
        return trial

    def retime(self, variant: Variant, trial: Trial) -> Trial:
        """Time a stored trial again, and return it with this command's time added. If that fails, nothing is added."""
        epochs, started = epochs_to_retime(trial), _now()
        part = "it runs" if epochs is None else f"{epochs} of its {len(trial.epochs)} epochs run"
        text = "Re-timing %s, seed %d: %s again, as the machine's speed may have changed."
        log.info(text, variant.name, trial.seed, part)
        self._step_downs.setdefault(variant.name, _step_downs_of(trial))
        with self._clearing_work_folder():
            again = self._run(self.workload.run, replace(self._request(variant, trial.seed), first_epochs=epochs))
        retiming = retiming_from(trial, again, self.sitting, started)
        if retiming is None:
            text = "%s could not be re-timed, so its stored time is not compared. %s"
            log.warning(text, variant.name, again.error or "")
            return trial
        return self.store.add_retiming(trial, retiming)

    def stored_profile(self, variant: Variant) -> Profile | None:
        stored = self._stored(self.store.profiles, variant, None)
        if stored and stored.origin.sitting != self.sitting and variant.name in self._to_profile_again:
            return None
        return stored

    def profile(self, variant: Variant) -> Profile | None:
        """Return None if the workload can't profile this variant."""
        if not self.workload.can_profile(variant):
            return None
        if (stored := self.stored_profile(variant)) is not None:
            return stored
        log.info("Profiling %s", variant.name)
        identity = self._identity(self.store.profiles, variant, None)
        with self._clearing_work_folder():
            measurement = self._run(self.workload.profile, self._request(variant, self.plan.params.seed))
            if measurement is None:
                return None
            profile = Profile.of(identity, measurement)
            self.store.profiles.add(profile, self._work)
        return profile

    def warm_up(self, variant: Variant) -> None:
        """Start the variant untimed, to fill the system's file cache and a warm compile cache."""
        log.info("Warming up with %s (untimed)", variant.name)
        self.try_start(variant)  # a failure shows again in the trial, and is recorded there

    def try_start(self, variant: Variant) -> Ending:
        """Run the workload's warm-up and say how it ended. Nothing is stored."""
        return self.run_untimed(variant, self.workload.warm_up)

    def run_untimed(self, variant: Variant, run: Callable[[RunRequest], T]) -> T:
        """Call one of the workload's functions as a warm-up is called, and store nothing."""
        with self._clearing_work_folder():
            return self._run(run, self._request(variant, self.plan.params.seed))

    @cached_property
    def _to_profile_again(self) -> set[str]:
        """The variants whose profiled times the claims compare, unless one command has profiled them all."""
        claims = [claim for claim in self.plan.claims if claim.compares and claim.figure in TIMED_IN_PROFILES]
        names = {name for claim in claims for cell in claim.cells for name in cell}
        trained = [v for v in self.plan.variants if v.name in names and self.stored_trial(v, self.plan.params.seed)]
        profiles = [self._stored(self.store.profiles, variant, None) for variant in trained]
        sittings = {profile.origin.sitting if profile else self.sitting for profile in profiles}
        if len(sittings) <= 1:
            return set()
        return {variant.name for variant in trained}

    def _key(self, variant: Variant, seed: int | None) -> str:
        return record_key(variant, seed, self.workload.data_digest(variant, self.project), self.plan.machine)

    def _stored(self, table: RecordTable[R], variant: Variant, seed: int | None) -> R | None:
        """Return the newest record that this plan may reuse."""
        if self._fresh:
            return None
        label = self.plan.params.measure.fresh
        for record in table.measurements(self._key(variant, seed)):
            # A trial in which `auto` turned a switch off does not answer a user who asks for that switch outright.
            as_asked = all(step_down.key in variant.automatic for step_down in _step_downs_of(record))
            same_kind = isinstance(record, Profile) or record.timing_only == variant.timing_only
            if record.status in COMPLETED and as_asked and same_kind and label in (None, record.origin.fresh):
                return record
        return None

    def _identity(self, table: RecordTable[R], variant: Variant, seed: int | None) -> Identity:
        origin = Origin(
            started=_now(),
            sitting=self.sitting,
            study=self.plan.study,
            overrides=variant.changes,
            fresh=self.plan.params.measure.fresh,
            git_commit=self._commit,
            dvc_experiment=dvc_experiment(),
            image=container_image(),
            choice=variant.choice,
        )
        return Identity(
            id=table.next_id(self._key(variant, seed)),
            workload=self.plan.workload,
            variant=variant.name,
            config=variant.config,
            machine=self.plan.machine,
            data_digest=self.workload.data_digest(variant, self.project),
            code_digest=variant.code_digest,
            origin=origin,
        )

    def _request(self, variant: Variant, seed: int) -> RunRequest:
        """Describe a run that has no checkpoints, and that the observers do not hear of."""
        return RunRequest(self.plan, variant, seed, self.project, self._reservation, self._work, self._log_notice)

    def _run(self, run: Callable[[RunRequest], T], request: RunRequest) -> T:
        """Call the workload in an empty folder, and again without each switch that it falls back from."""
        name = request.variant.name
        while True:
            shutil.rmtree(self._work, ignore_errors=True)  # also what a killed command left
            self._work.mkdir(parents=True)
            earlier = self._step_downs.get(name, ())
            try:
                return run(replace(request, step_downs=earlier))
            except FallBack as fall_back:
                step_down = fall_back.step_down
                assert step_down not in earlier, f"the workload did not turn {step_down.key} off"
                log.warning("%s: `auto` turns %s off: %s.", name, step_down.key, step_down.reason)
                self._step_downs[name] = (*earlier, step_down)

    @contextmanager
    def _clearing_work_folder(self) -> Iterator[None]:
        try:
            yield
        finally:
            shutil.rmtree(self._work, ignore_errors=True)

    def _log_notice(self, event: Event | Sample) -> None:
        self._on_poll()
        if isinstance(event, Event) and event.notice:
            log.warning("%s", event.notice)

    def _tell_observers(self, event: Event | Sample) -> None:
        self._log_notice(event)
        for observer in self._observers:
            if isinstance(event, Sample):
                observer.sampled(event)
            elif event.epoch is not None:
                observer.epoch_ended(event.epoch)
            elif event.progress is not None:
                observer.progressed(event.progress)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _step_downs_of(record: Trial | Profile) -> tuple[StepDown, ...]:
    if isinstance(record, Profile):
        return record.step_downs
    return record.observed.step_downs if record.observed else ()
