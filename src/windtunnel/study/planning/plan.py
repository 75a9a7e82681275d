"""A study with every `auto` resolved. It holds no absolute path and no date, so DVC can cache on it.

Planning measures nothing. What `auto` chooses by measurement enters a copy of the plan, just before the trials.
"""

from typing import Any, Literal

from pydantic import Field, model_validator

from windtunnel.config.choice import Choice
from windtunnel.config.machine import Machine
from windtunnel.config.metric import Metric
from windtunnel.config.outcome import Status
from windtunnel.config.params import Params
from windtunnel.config.resolved import CLASSIFIER, Configured, DataSource, Frozen, format_value
from windtunnel.study.claims.claim import Claim


class Variant(Configured):
    """A workload gives the config, the digest and the notices. The planner adds how the variant was asked for."""

    name: str
    code_digest: str  # of all the code that can change a trial's result, the user's included
    notices: tuple[str, ...] = ()  # switches that can have no effect, each with its remedy
    automatic: tuple[str, ...] = ()  # keys that `auto` decided
    measured: tuple[str, ...] = ()  # those of them whose values in the config can change in `Workload.choose`
    choice: Choice | None = None  # what that found
    changes: dict[str, str] = {}  # its parameters that differ from Windtunnel's defaults, spelled as for `-S`
    apply: dict[str, str] = {}  # what `-S` must set for this params.yaml to train it
    cell: dict[str, str] = {}  # in a grid: its level of each factor; the named variants are factor "variant"
    against: str | None = None  # its own group's reference, in a study that compares within groups
    # The rest is what the classifier knows before it trains. Other workloads leave the defaults.
    train_samples: int = 0
    steps: int = 0  # of the whole run
    has_batch_norm: bool = False
    flops_per_image: int | None = None  # forward and backward
    layers: int | None = None
    eval_samples: int | None = None
    stand_ins: tuple[Literal["weights", "images"], ...] = ()  # what measure.timing_only replaced by random ones
    sliced: bool = False  # data.path holds only a part of a published data set
    same_as_auto: tuple[str, ...] = ()  # keys for which a profile must not suggest `auto`, as it would change nothing

    @property
    def timing_only(self) -> bool:
        """The metric means nothing exactly when random weights or images stood in, or the data is synthetic.

        Setting measure.timing_only is not enough: where it replaces nothing, the run is an ordinary one.
        """
        return bool(self.stand_ins) or self.config.timing_only


class NotRun(Frozen):
    """A variant that this machine is too small for."""

    name: str
    cell: dict[str, str] = {}  # the planner adds it
    reason: str  # as in "needs 4 GPUs"


def copy_key(source: DataSource) -> str:
    """One path can give several data sets."""
    return format_value(tuple(source))


class Plan(Frozen):
    format: Literal[1] = 1
    workload: str = CLASSIFIER
    study: str
    question: str
    metric: Metric | None  # None: only time is judged
    reference: str
    own: str | None  # the variant that trains exactly params.yaml, if there is one
    ladder: bool  # each variant builds on the one before
    variants: tuple[Variant, ...]
    params: Params
    machine: Machine
    copies: dict[str, str] = {}  # the digest of each data set that is read from data.path
    notices: tuple[str, ...] = ()  # about the whole study; the console and the report show them
    not_run: tuple[NotRun, ...] = ()
    scale: str | None = None  # None for a study that has only one
    within: tuple[str, ...] = ()  # only variants with the same levels of these factors are compared
    tolerates: tuple[Status, ...] = ()  # endings that are findings, and don't fail the run
    source: str | None = None
    notes: tuple[str, ...] = ()  # where the study fills in for its source, or departs from it
    about_gpus: bool = False
    claims: tuple[Claim, ...] = ()
    unwritten_keys: tuple[str, ...] = ()  # that params.yaml lacks, as one from an earlier release does
    fail_on: tuple[str, ...] = Field(default=(), exclude=True)  # `repeats: auto` adds rounds only for these verdicts

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: Any) -> Any:
        """An older plan names no metric. It is the classifier's, so it judges accuracy."""
        if not isinstance(fields, dict) or "metric" in fields or "params" not in fields:
            return fields
        return fields | {"metric": Metric.accuracy(Params.model_validate(fields["params"]).verdict.accuracy_loss)}

    def settings_for(self, variant: Variant) -> dict[str, str]:
        """What `-S` must set to train only this variant. DVC takes a key that the file lacks only with `++`."""
        settings = {"study": "single"} | variant.apply
        return {f"++{key}" if key in self.unwritten_keys else key: value for key, value in settings.items()}

    @property
    def timing_only(self) -> bool:
        return any(variant.timing_only for variant in self.variants)

    def variant(self, name: str) -> Variant:
        return next(variant for variant in self.variants if variant.name == name)

    def groups(self) -> list["Plan"]:
        """A plan for each set of variants that share a reference."""
        members: dict[str, list[Variant]] = {self.reference: []}
        for variant in self.variants:
            members.setdefault(variant.against or self.reference, []).append(variant)
        return [self.model_copy(update={"reference": name, "variants": tuple(own)}) for name, own in members.items()]
