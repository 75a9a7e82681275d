"""The seam between the instrument and what it measures.

A workload plans a variant, identifies it for the store, runs a trial of it and describes it. The instrument does the
rest: rounds, reuse, verdicts, the report and tracking. All of this happens in the parent process, which never imports
torch. `workloads/classifier/workload.py` is a full example, and `tests/toy_workload.py` is the smallest one.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import JsonValue

from windtunnel.config.machine import Machine
from windtunnel.config.metric import Metric
from windtunnel.config.outcome import StepDown
from windtunnel.config.params import Params
from windtunnel.launch.job import Event
from windtunnel.launch.reservation import Reservation
from windtunnel.measure.sample import Sample
from windtunnel.study.planning.plan import NotRun, Plan, Variant
from windtunnel.study.store.records import Ending, Measurement, ProfileMeasurement, Trial
from windtunnel.study.verdicts.hooks import VerdictHooks
from windtunnel.system.project import Project


@dataclass(frozen=True)
class VariantRequest:
    """One variant of a study, before `auto` is resolved."""

    name: str
    params: Params  # with the variant's overrides
    own_params: Params  # without them
    machine: Machine
    project: Project
    about_gpus: bool = False  # the study's question is about GPUs, so a CPU's processes are no substitute
    error_prefix: str = ""  # names the variant, where a mistake may come from its overrides


@dataclass(frozen=True)
class RunRequest:
    """One run of a variant."""

    plan: Plan
    variant: Variant
    seed: int
    project: Project
    reservation: Reservation  # take GPUs and nodes through it before launching anything
    folder: Path  # empty; the files that the run leaves directly in it are stored with its record, and subfolders not
    on_event: Callable[[Event | Sample], None]  # for progress, epochs and sensor readings
    # Outlives an interrupted trial, so that the next try can resume. None in a warm-up, a profile or a re-timing.
    checkpoints: Path | None = None
    first_epochs: int | None = None  # a re-timing runs only these, if the stored trial reported epochs
    step_downs: tuple[StepDown, ...] = ()  # switches that `auto` chose and that must now be off


class FallBack(Exception):
    """A run raises this when a switch that `auto` chose does not work. It is then started again without the switch."""

    def __init__(self, step_down: StepDown) -> None:
        super().__init__(step_down.reason)
        self.step_down = step_down


class InterruptedAtEnd(KeyboardInterrupt):
    """A run raises this if Ctrl-C came and it finished all the same. The trial is stored, and then the study stops."""

    def __init__(self, measurement: Measurement) -> None:
        super().__init__()
        self.measurement = measurement


class Estimate(NamedTuple):
    """How long a variant may take, for the console."""

    trial_seconds: float | None = None
    start_seconds: float = 0.0  # of a warm-up or a profile
    basis: str = ""  # what the estimate comes from, as in "stored trials"


class Workload(VerdictHooks, Protocol):
    """Subclass this, and give `name`, `metric`, `plan_variant` and `run`. The other members have defaults.

    Each stage of a command makes its own instance, so an instance may remember what it has looked up.
    """

    name: str

    def metric(self, params: Params) -> Metric | None:
        """The quality that a speed-up must keep, or None if only time is judged."""

    def plan_variant(self, request: VariantRequest) -> Variant | NotRun:
        """Resolve the config and digest the code. Raise BadInput for any mistake that shows without a run."""

    def run(self, request: RunRequest) -> Measurement:
        """Run one trial. A trial that fails is a measurement with that status, not an exception."""

    def complete_plan(self, plan: Plan, project: Project) -> Plan:
        """Add what concerns the whole study, such as notices."""
        return plan

    def downloads(self, plan: Plan) -> JsonValue:
        """List what the plan needs from outside. DVC calls `download` again when this changes."""
        return None

    def download(self, needed: JsonValue, project: Project) -> JsonValue:
        """Fetch what `downloads` listed, and describe it. DVC runs the later stages again when that changes."""
        return None

    def download_for_cluster(self, plan: Plan, project: Project) -> None:
        """Fetch, on a login node, all that a job without a network may need."""
        self.download(self.downloads(plan), project)

    def choose(self, plan: Plan, project: Project, reservation: Reservation) -> Plan:
        """Settle the variants' `measured` keys, before the trials. The same plan must always get the same answer."""
        return plan

    def as_trained(self, plan: Plan, trials: Sequence[Trial]) -> Plan:
        """Return what `choose` gave, from the plan's trials alone. The stages after training call it."""
        return plan

    def data_digest(self, variant: Variant, project: Project) -> str:
        """Identify the inputs. With the config, the code digest, the seed and the machine, this is a trial's key."""
        return ""

    def gives_up_on(self, first_trial: Trial) -> bool:
        """Whether a variant's first trial went so wrong that its later rounds would only waste time."""
        return False

    def warm_up_key(self, variant: Variant, plan: Plan, failing: bool) -> Hashable | None:
        """Variants with equal keys share one untimed warm-up. None means that this variant needs none."""
        return None

    def warm_up(self, request: RunRequest) -> Ending:
        """Run as much as it takes to fill the caches that a trial reads. Nothing is stored."""
        return self.run(request)

    def can_profile(self, variant: Variant) -> bool:
        """Whether to call `profile` at all."""
        return False

    def profile(self, request: RunRequest) -> ProfileMeasurement | None:
        """Say where a step's time goes, or return None if the run showed that there is nothing to profile."""
        return None

    def estimate(self, variants: Sequence[Variant], machine: Machine, stored: Iterable[Trial]) -> dict[str, Estimate]:
        """By the variants' names. `stored` are the project's trials of this workload."""
        return {variant.name: Estimate() for variant in variants}

    def describe(self, variant: Variant) -> str:
        """A few words on the size of the run, for the plan on the console."""
        return ""
