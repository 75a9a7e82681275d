"""What the classifier adds to a study's results: its metric, notes, columns of trials.csv, and related variants.

Two variants belong together if they differ only in compiling, which gives the epochs after which compiling pays, or
only in their number of GPUs, which gives the scaling efficiency.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction

from windtunnel.config.metric import Metric
from windtunnel.config.params import VerdictParams
from windtunnel.config.resolved import Config
from windtunnel.study.planning.plan import Plan, Variant
from windtunnel.study.store.records import Trial
from windtunnel.study.verdicts.comparability import width
from windtunnel.study.verdicts.hooks import Columns, ScalingPair, VerdictHooks
from windtunnel.study.verdicts.options import read_tolerance
from windtunnel.study.verdicts.summary import FixedBatch, Note
from windtunnel.study.verdicts.tables.trials_csv import resource_columns
from windtunnel.system.errors import BadInput
from windtunnel.workloads.classifier.notes import variant_notes

# What `auto` moves along with the batch or the number of GPUs.
SPEED_FOLLOWERS = ("train.compile", "train.cuda_graph", "train.fused_kernels", "train.cudnn_benchmark")
FOLLOWERS = ("optim.lr", "train.num_workers", *SPEED_FOLLOWERS)
LAUNCH = ("launch.processes", "launch.nodes", "launch.data_parallel")


def metric_of(verdict: VerdictParams) -> Metric:
    metric = Metric.of_score(verdict.metric, verdict.accuracy_loss)
    if verdict.tolerance is None:
        return metric
    amount, relative = read_tolerance(verdict.tolerance, "verdict.tolerance")
    if metric.percent and amount >= 1:
        raise BadInput(
            f"verdict.tolerance is {verdict.tolerance}, which would let {metric.name} fall to nothing. "
            "For one point write 0.01."
        )
    return metric.model_copy(update={"tolerance": amount, "relative": relative})


def tolerance_notices(verdict: VerdictParams) -> Iterator[str]:
    is_unused = verdict.tolerance is not None or verdict.metric == "eval_loss"
    if is_unused and verdict.accuracy_loss != VerdictParams().accuracy_loss:
        metric = metric_of(verdict)
        yield (
            f"verdict.accuracy_loss has no effect: {metric.name} may worsen by {metric.format_tolerance()}. "
            "verdict.tolerance sets that."
        )


class ClassifierVerdicts(VerdictHooks):
    def notes(self, variant: Variant, reference: Variant, trials: Sequence[Trial]) -> list[Note]:
        return variant_notes(variant, reference, trials)

    def payback_references(self, variants: Sequence[Variant]) -> dict[str, str]:
        compiled, eager = {}, {}
        for variant in variants:
            config = variant.config_as(Config)
            rest = config.model_dump_json(exclude={"train": {"compile", "compile_cache"}})
            if config.train.compile:
                compiled[variant.name] = rest
            else:
                eager[rest] = variant.name
        return {name: eager[rest] for name, rest in compiled.items() if rest in eager}

    def scaling_pairs(self, variants: Sequence[Variant]) -> Iterator[ScalingPair]:
        if len({width(variant.launch) for variant in variants}) < 2:
            return
        rest = {v.name: apart_from(v, *LAUNCH, "train.batch_size", "train.batch_scope") for v in variants}
        kinds: tuple[FixedBatch, ...] = ("total", "process")
        for fixed in kinds:
            families: dict[tuple[str, Fraction], list[Variant]] = {}
            for variant in variants:
                batch = _batch(variant.config_as(Config), fixed)
                families.setdefault((rest[variant.name], batch), []).append(variant)
            for family in families.values():
                yield from _pairs_in_family(family, fixed)

    def trial_columns(self, plan: Plan) -> Columns:
        return {
            "accuracy": lambda t: t.accuracy,
            "macro_f1": lambda t: t.macro_f1,
            "eval_samples": lambda t: t.eval_samples,
            "images_per_second": lambda t: t.images_per_second,
            "setup_seconds": lambda t: t.seconds.setup,
            "train_seconds": lambda t: t.seconds.train,
            "eval_seconds": lambda t: t.seconds.eval,
            "compile_seconds": lambda t: t.seconds.compile,
            **resource_columns(plan),
            "effective_batch": lambda t: t.effective_batch,
            "data": lambda t: t.config_as(Config).data.name,
            "balanced_accuracy": lambda t: t.balanced_accuracy,
            "eval_loss": lambda t: t.eval_loss,
            "balanced_samples": lambda t: t.balanced_samples,
        }


def apart_from(variant: Variant, *keys: str) -> str:
    """Return a label that is equal for variants that differ only in these keys and in what `auto` moves with them."""
    free = {*keys, *(key for key in FOLLOWERS if key in variant.automatic)}
    if "train.compile" in free:
        free.add("train.compile_cache")
    return repr({key: None if key in free else value for key, value in variant.settings.items()})


def _pairs_in_family(family: Sequence[Variant], fixed: FixedBatch) -> Iterator[ScalingPair]:
    """Pair each variant with the one on the fewest GPUs. They differ in nothing else but what `auto` chose."""
    for variant in family:
        if base := _base(variant, family):
            own, other = variant.settings, base.settings
            yield ScalingPair(variant, base, fixed, tuple(key for key in FOLLOWERS if own[key] != other[key]))


def _batch(config: Config, fixed: FixedBatch) -> Fraction:
    total = config.process_batch * config.launch.ranks
    return Fraction(total, 1 if fixed == "total" else width(config.launch))


def _base(variant: Variant, family: Sequence[Variant]) -> Variant | None:
    """DataParallel and DDP share a base only on one GPU."""
    own, own_scope = variant.launch, variant.config_as(Config).train.batch_scope
    fewer = [
        other
        for other in family
        if width(launch := other.launch) < width(own)
        and (width(launch) == 1 or bool(launch.data_parallel) == bool(own.data_parallel))
    ]

    def distance(other: Variant) -> tuple[int, bool, bool]:
        launch, scope = other.launch, other.config_as(Config).train.batch_scope
        return width(launch), bool(launch.data_parallel) != bool(own.data_parallel), scope != own_scope

    return min(fewer, key=distance, default=None)
