"""The types of summary.json, which holds every figure that a report shows. An unknown figure is None, never 0.

Quality is in the `metric*` fields, and the code reads only those. If the metric is a classifier's accuracy, the public
`accuracy*` fields repeat them; otherwise those are empty. A summary that was stored before there were `metric*` fields
opens with them filled from its `accuracy*` fields.
"""

from typing import Any, Literal

from pydantic import model_validator

from windtunnel.config.metric import Metric
from windtunnel.config.resolved import Frozen

TimeVerdict = Literal["faster", "slower", "same", "unresolved"]
MetricVerdict = Literal["kept", "lost", "unresolved"]
FixedBatch = Literal["total", "process"]
OtherWork = Literal["model", "data", "test_set"]
NoteKind = Literal[
    "no_effect",  # a switch was on and can't have acted, or did not
    "chosen",  # what `auto` chose by measurement, and what that cost
    "stepped_down",  # `auto` fell back to training without a switch
    "recompiled",  # graph breaks or recompiles
    "optimisation",  # it trains differently from the reference, and not only faster
    "skipped_steps",  # by fp16's loss scaler
    "synthetic",  # timing only: the metric means nothing
    "resumed",  # some trials carried on from a checkpoint, so their times are left out
    "retimed",  # its speed-up uses a later command's estimate of a stored trial's time
    "views",  # its accuracy is with test-time augmentation
    "remark",  # what a trial said of itself, such as that it did not learn
    "failed",  # some trials did not finish
    "no_spread",  # every pair gave the same figure, so an interval has no width
    "gpu_shared",  # this kind and the three below are noise flags
    "thermal_throttling",
    "busy_host",
    "not_interleaved",  # some pairs were timed by different commands, and are left out of the speed-up
]


class Note(Frozen):
    kind: NoteKind
    text: str  # whole sentences, without the variant's name


class Interval(Frozen):
    estimate: float | None = None  # None without a pair
    low: float | None = None  # None with fewer than two pairs
    high: float | None = None


def accuracy_fields(metric: Metric | None, /, **metric_fields: Any) -> dict[str, Any]:
    """Return the `metric*` fields, and their `accuracy*` copies if the metric is accuracy."""
    if metric is None or not metric.is_accuracy:
        return metric_fields
    return metric_fields | {name.replace("metric", "accuracy"): value for name, value in metric_fields.items()}


def _filled_from_accuracy(fields: Any, *names: str) -> Any:
    """Fill each of these `metric*` fields that a stored record lacks from its `accuracy*` field."""
    if not isinstance(fields, dict):
        return fields
    old_names = {name: name.replace("metric", "accuracy") for name in names}
    return {name: fields[old] for name, old in old_names.items() if old in fields} | fields


class Rules(Frozen):
    """What the verdicts were judged by."""

    margin: float = 0.03  # `same` needs the speed-up between 1 / (1 + margin) and 1 + margin
    accuracy_loss: float | None = None  # the metric's tolerance, if that is an absolute loss of accuracy
    sequential: bool = False  # `repeats: auto`: the error rate is spread over the looks at the data
    metric: Metric | None = Metric.accuracy()  # None if times alone are judged

    @model_validator(mode="before")
    @classmethod
    def _match_metric_and_accuracy_loss(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if "metric" not in fields:
            loss = fields.get("accuracy_loss", Metric.accuracy().tolerance)
            return fields | {"metric": Metric.accuracy(loss), "accuracy_loss": loss}
        metric = fields["metric"]
        if isinstance(metric, Metric) and metric.is_accuracy and not metric.relative:
            return fields | {"accuracy_loss": metric.tolerance}
        return fields


class Comparison(Frozen):
    """One variant against another, over the rounds that both finished.

    Show the `*_bounds` beside the verdicts, which always follow from them. Where something else decides, such as a
    trial that diverged, the bounds have only the estimate.
    """

    name: str
    against: str
    pairs: int  # rounds that both finished without resuming, and in which one command timed both
    resumed_pairs: int = 0  # further rounds that both finished: they count for the metric alone
    # What is not the other's. Its time is then that of other work; with "test_set", the metric is not compared.
    differs_in: tuple[OtherWork, ...] = ()

    speedup: Interval  # the other's total time over this one's, with a 95% interval
    speedup_bounds: Interval
    time_verdict: TimeVerdict
    time_reason: str  # a sentence that derives the verdict from its bounds
    time_more_rounds: int | None = None  # that would settle `unresolved`, if mean and spread hold
    slowdown_ruled_out: bool = False  # it is shown to be at most the margin slower, even if the verdict is `unresolved`

    metric_change: Interval = Interval()  # this one's less the other's, whatever the goal, with a 95% interval
    metric_bounds: Interval = Interval()
    metric_verdict: MetricVerdict | None = None  # None without a metric
    metric_reason: str | None = None
    metric_more_rounds: int | None = None  # None too when it can't be told, or passes 1,000
    metric_base: float | None = None  # the other's mean over the pairs, of which a relative tolerance is a fraction
    metric_improved: bool = False  # it is `kept`, and shown to be better than the other's

    accuracy_change: Interval = Interval()
    accuracy_bounds: Interval = Interval()
    accuracy_verdict: MetricVerdict | None = None
    accuracy_reason: str | None = None
    accuracy_more_rounds: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: Any) -> Any:
        names = "metric_change", "metric_bounds", "metric_verdict", "metric_reason", "metric_more_rounds"
        return _filled_from_accuracy(fields, *names)

    @property
    def more_rounds(self) -> int | None:
        """Enough for each unresolved verdict that more rounds would settle."""
        return max(filter(None, (self.time_more_rounds, self.metric_more_rounds)), default=None)


class MeanSeconds(Frozen):
    total: float | None = None  # setup + train + eval + finish
    setup: float | None = None
    train: float | None = None
    eval: float | None = None
    finish: float | None = None
    compile: float | None = None  # a part of setup


class Means(Frozen):
    """Over a variant's finished trials. Resumed ones are in no time, rate, utilisation, power, energy or cost."""

    seconds: MeanSeconds = MeanSeconds()
    images_per_second: float | None = None  # steady: training alone
    steps_per_second: float | None = None  # the same for a script, in backward passes
    metric: float | None = None
    accuracy: float | None = None
    macro_f1: float | None = None
    peak_gpu_bytes: float | None = None
    gpu_memory_percent: float | None = None  # NVML's, with the CUDA context
    gpu_utilization_percent: float | None = None
    gpu_power_watts: float | None = None
    energy_joules: float | None = None
    cost: float | None = None  # of one trial, in the price's currency; None without a price or a GPU
    skipped_steps: float | None = None  # fp16 only
    loss_scale: float | None = None  # fp16 only: at the end of the run
    quantisation_error: float | None = None  # mixed precision only
    loss_ratio: float | None = None  # mixed precision only: float32 loss over mixed-precision loss
    gpu_memory_bytes: float | None = None  # NVML's, as gpu_memory_percent
    peak_gpu_bytes_by_device: tuple[float, ...] = ()
    balanced_accuracy: float | None = None
    eval_loss: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: Any) -> Any:
        return _filled_from_accuracy(fields, "metric")


class Target(Frozen):
    """Reaching the target accuracy. The means are None unless every trial reached it."""

    reached: int  # trials that did
    missed: int  # trials that did not, with those that did not finish
    epochs: float | None
    seconds: float | None  # from launch to the end of the first evaluation that reached it
    energy_joules: float | None
    cost: float | None


class Payback(Frozen):
    """When a longer set-up, such as a compile, is repaid by shorter epochs."""

    against: str  # the variant that differs only in not compiling, if there is one, else the reference
    extra_seconds: float  # spent outside the epochs
    saved_seconds_per_epoch: float
    epochs: int | None  # the shortest run in which it pays; None if its epochs are no shorter
    certain: bool  # whether the 95% interval of the saving per epoch excludes zero


class VariantSummary(Comparison):
    """A variant against the reference. The reference is compared with itself."""

    trials: int  # whatever their status
    finished: int  # with the status ok
    failures: dict[str, int] = {}  # the others, by status
    resumed: int = 0  # of the finished ones
    not_learned: int = 0  # of the finished ones
    means: Means = Means()
    steady_speedup: Interval = Interval()  # its steady rate over the reference's, with a 95% interval
    target: Target | None = None  # None without a target accuracy
    payback: Payback | None = None  # None unless its set-up is longer
    notes: tuple[Note, ...] = ()
    noise: tuple[Note, ...] = ()  # reasons to doubt its timings


class Level(Frozen):
    factor: str  # a key of the grid, or "variant"
    level: str
    base: str  # the factor's first level, which `level` is compared with


class Effect(Frozen):
    """With one level, a main effect: that change, averaged over the other factors.

    With two, an interaction: what both changes give together, over what they give apart. 1 (and 0 for
    the metric) means that they are independent; `faster`, that they help each other.
    """

    levels: tuple[Level, ...]
    rounds: int  # in which all its cells finished
    cells: int  # variants that it uses
    cells_left_out: int  # because they, or their counterparts, never finished without resuming
    speedup: Interval  # 95%
    speedup_bounds: Interval  # what decided time_verdict: allows for the number of effects
    time_verdict: TimeVerdict
    metric_change: Interval = Interval()  # 95%
    accuracy_change: Interval = Interval()

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: Any) -> Any:
        return _filled_from_accuracy(fields, "metric_change")

    @property
    def measured(self) -> bool:
        """If not, no round has the variants to compare."""
        return self.speedup.estimate is not None or self.metric_change.estimate is not None


class Scaling(Frozen):
    """A variant against its counterpart on the fewest GPUs. The intervals are 95%, and decide no verdict."""

    name: str
    against: str
    fixed: FixedBatch  # the batch that both have: the total, or that of each GPU
    devices: int  # GPUs on all nodes, or a CPU's processes
    against_devices: int
    pairs: int
    speedup: Interval  # from start to finish
    efficiency: Interval  # the speed-up over devices / against_devices
    steady_speedup: Interval  # in training alone
    steady_efficiency: Interval
    also_changed: tuple[str, ...] = ()  # keys that `auto` set otherwise


class Summary(Frozen):
    format: Literal[1] = 1
    reference: str
    metric: Metric | None  # that of the rules
    variants: tuple[VariantSummary, ...]  # in the study's order, with the reference
    best: str | None = None  # see `winner.best_variant`
    rules: Rules = Rules()
    comparisons: int = 0  # how many `faster` and `slower` allow for
    target_accuracy: float | None = None
    price_per_gpu_hour: float | None = None
    rungs: tuple[Comparison, ...] = ()  # in a ladder: each variant against the one before
    main_effects: tuple[Effect, ...] = ()  # in a grid
    interactions: tuple[Effect, ...] = ()  # in a grid: of each two factors
    scaling: tuple[Scaling, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _take_metric_from_rules(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "metric" not in fields:
            return fields | {"metric": Rules.model_validate(fields.get("rules", {})).metric}
        return fields

    def variant(self, name: str) -> VariantSummary:
        return next(variant for variant in self.variants if variant.name == name)
