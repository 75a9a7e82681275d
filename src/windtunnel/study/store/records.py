"""The stored records: a trial and a profile. Unknown is None, never 0.

A record is an `Identity`, which the trial runner fills in, together with what the workload measured.
"""

from typing import Any, Literal, Self

from pydantic import model_validator

from windtunnel.config.choice import Choice
from windtunnel.config.machine import Machine
from windtunnel.config.metric import Metric
from windtunnel.config.outcome import Confusion, Epoch, Observed, Status, StepDown, StepProfile
from windtunnel.config.resolved import CLASSIFIER, Configured, Frozen
from windtunnel.config.script_outcome import ScriptOutcome

Noise = Literal["gpu_shared", "thermal_throttling", "busy_host"]
Bottleneck = Literal["data", "copies", "compute", "communication", "launch"]
# These say something about the config. The other statuses may be bad luck, so such a trial is tried again.
COMPLETED: tuple[Status, ...] = ("ok", "diverged")


class Seconds(Frozen):
    total: float  # from launch to exit: setup + train + eval + finish
    setup: float | None = None  # from launch to the first timed step: imports, data, warm-up, compilation
    train: float | None = None
    eval: float | None = None
    finish: float | None = None  # the rest: bookkeeping between epochs, saving the weights, exiting
    compile: float | None = None  # the part of setup spent in torch.compile
    checkpoints: float | None = None  # the part of finish spent in writing them


class GpuUse(Frozen):
    """NVML's view of the trial's cards during training and evaluation, without set-up."""

    memory_bytes: int | None  # the fullest card's peak, with the CUDA context
    memory_percent: float | None
    utilization_percent: float | None
    power_watts: float | None  # summed over the cards


class Origin(Frozen):
    """When and from what a record was measured. None of it decides whether it is reused."""

    started: str  # ISO 8601, UTC
    sitting: str  # shared by the records that one command measured, which were therefore interleaved
    study: str
    overrides: dict[str, str]  # the variant's `Variant.changes`
    fresh: str | None = None  # the value of measure.fresh
    git_commit: str | None = None
    dvc_experiment: str | None = None
    image: str | None = None  # the container's
    choice: Choice | None = None  # how `auto` chose some of the config's switches by measurement


class Retiming(Frozen):
    """A later command's time for a stored trial: estimated from its first epochs, or measured if it has none."""

    sitting: str
    started: str  # ISO 8601, UTC
    epochs: int  # that ran again; 0 for a trial without epochs, which ran whole
    seconds: Seconds  # of the whole trial
    images_per_second: float | None
    noise: tuple[Noise, ...] = ()


class Identity(Configured):
    """What was measured, and where and when."""

    format: Literal[1] = 1
    id: str  # the key's hash, a dash and the measurement number: its folder in the store
    workload: str = CLASSIFIER
    variant: str
    machine: Machine
    data_digest: str
    code_digest: str
    origin: Origin


class Ending(Frozen):
    """How a run ended."""

    status: Status
    error: str | None = None  # cause and remedy, unless the status is ok
    noise: tuple[Noise, ...] = ()


class Record(Ending, Identity):
    """What a trial and a profile have in common."""


class Measurement(Ending):
    """What a workload reports about one trial. Only the status and the total time are required."""

    metric: float | None = None  # the classifier's is its accuracy. `Trial.value_of` gives a study's metric
    observed: Observed | None = None
    accuracy: float | None = None
    macro_f1: float | None = None
    eval_samples: int | None = None
    samples_seen: int | None = None
    optimizer_steps: int | None = None  # with those that fp16 skipped
    images_per_second: float | None = None  # steady: samples_seen / seconds.train
    seconds: Seconds
    peak_gpu_bytes: int | None = None  # the fullest rank's. docs/measurement.md says what each workload counts
    energy_joules: float | None = None  # of its cards, from launch to exit
    gpu: GpuUse | None = None
    epochs: tuple[Epoch, ...] = ()
    weights_sha256: str | None = None
    peak_gpu_bytes_by_device: tuple[int, ...] = ()  # each rank's, or each card's under DataParallel
    resumed: int = 0  # how often it carried on from a checkpoint. If it did, its time is no clean measurement
    remarks: tuple[str, ...] = ()  # about a trial that finished, such as that it did not learn; each with a remedy
    single_view_accuracy: float | None = None  # where data.test_views is above 1
    balanced_accuracy: float | None = None  # the mean of the classes' recalls
    not_learned: bool = False  # it finished, and scored no better than guessing
    script: ScriptOutcome | None = None  # only for a user's command
    confusion: Confusion | None = None


class Trial(Measurement, Record):
    seed: int
    retimings: tuple[Retiming, ...] = ()  # oldest first. The store keeps them beside the record, which never changes

    @classmethod
    def of(cls, identity: Identity, seed: int, measurement: Measurement) -> Self:
        return cls(**dict(identity), seed=seed, **dict(measurement))

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: Any) -> Any:
        """An older record has its metric only under `accuracy`, and says only in a remark that it did not learn."""
        if not isinstance(fields, dict):
            return fields
        not_learned = "It did not learn" in str(fields.get("remarks"))
        return {"metric": fields.get("accuracy"), "not_learned": not_learned} | fields

    @property
    def eval_loss(self) -> float | None:
        """The mean cross-entropy of the last evaluation."""
        return self.epochs[-1].eval_loss if self.status == "ok" and self.epochs else None

    @property
    def balanced_samples(self) -> int | None:
        """The classes times the images of the rarest. One such image moves balanced accuracy by the inverse of this."""
        images = [count for count in self.confusion.images if count] if self.confusion else []
        return len(images) * min(images) if images else None

    def value_of(self, metric: Metric | None) -> float | None:
        """Return None if the record lacks it. The metric is no part of a trial's key, so one record serves them all."""
        return None if metric is None else getattr(self, metric.field)

    def samples_behind(self, metric: Metric | None) -> int | None:
        """The inverse of the largest step by which one evaluation image moves the metric."""
        if metric and metric.weighs_classes_alike:
            return self.balanced_samples or self.eval_samples
        return self.eval_samples

    @property
    def steps_per_second(self) -> float | None:
        """A script's steady rate. It comes from `seconds`, so that it follows a re-timing."""
        training = self.script.training if self.script else None
        if training and training.steps and self.seconds.train:
            return training.steps / self.seconds.train
        return training.steps_per_second if training and not self.retimings else None

    @property
    def sittings(self) -> tuple[str, ...]:
        """The sitting that ran it, then those that re-timed it."""
        return self.origin.sitting, *(retiming.sitting for retiming in self.retimings)

    @property
    def timing_only(self) -> bool:
        """The `Variant.timing_only` of the variant that was trained, for readers that have no plan."""
        return self.origin.overrides.get("measure.timing_only") == "true" or self.config.timing_only


class Diagnosis(Frozen):
    bottleneck: Bottleneck | None  # None where the profiler saw no kernels
    explanation: str  # one sentence
    try_next: str | None  # KEY=VALUE, as `-S` takes it
    flops_per_second: float | None
    peak_share: float | None  # of the card's dense peak in the precision used; None for an unlisted card
    ceiling_share: float


class ProfileMeasurement(Ending):
    """What a workload reports about one profiled run."""

    step: StepProfile | None = None
    diagnosis: Diagnosis | None = None
    step_downs: tuple[StepDown, ...] = ()


class Profile(ProfileMeasurement, Record):
    trace: str | None = None  # in a results folder: the Perfetto trace's path under it

    @classmethod
    def of(cls, identity: Identity, measurement: ProfileMeasurement) -> Self:
        return cls(**dict(identity), **dict(measurement))
