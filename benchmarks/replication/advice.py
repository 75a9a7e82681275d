"""Reads each source's claims about speed as advice, and says in sentences and a chart which of it pays.

That is another question than whether a claim holds: advice can gain more than its source says, or less, and still pay.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal, NamedTuple

from replication import remarks
from replication.catalog import USUAL_ROUNDS
from replication.kept import Kept
from replication.verdicts import Verdict
from windtunnel.report import numbers as n
from windtunnel.report.axis import logarithmic
from windtunnel.report.blocks import Forest, Mark, Panel, Tone
from windtunnel.study.claims.findings import Reading

MARGIN = 0.05  # the least gain that counts: the tolerance of the claim that more workers gain nothing
Answer = Literal["pays", "does not pay", "unresolved", "too few rounds"]


class Advice(NamedTuple):
    study: str
    claim: str  # how its text starts
    action: str  # completes "It pays to ..."
    case: str  # follows the action. With {}, each of the claim's cases stands alone, named by its last level
    inverse: bool = False  # the gain is the inverse of the claim's ratio


class Source(NamedTuple):
    author: str  # how its studies' `source` starts
    heading: str
    scope: str  # what the verdicts are of
    advice: Sequence[Advice]
    remarks: Callable[[Sequence[Kept]], Iterable[str]] = lambda runs: ()  # they follow the scope


_LARGER, _FOUR = "raise the batch from 128 to 2,048", "use four GPUs"
_SECOND, _64 = "add a second GPU under DataParallel", "use batch 64 instead of 100"
_ALL_THREE = "The three switches make"
_NOKHWAL = {"resnet50": "ResNet-50", "vit": "ViT", "efficientnet": "EfficientNet"}
_WATKINS = {"watkins-resnet50-cifar10": "on CIFAR-10", "watkins-resnet50-folder": "on JPEG files"}
_MODELS = {
    "resnet18": "ResNet-18",
    "vgg16_bn": "VGG16-BN",
    "vgg19": "VGG19",
    "alexnet": "AlexNet",
    "squeezenet1_0": "SqueezeNet",
    "densenet121": "DenseNet",
}
SOURCES = (
    Source(
        "Nokhwal",
        "Nokhwal et al.: mixed precision, accumulation and pinned memory",
        "The baseline is PyTorch's default precision, which has TF32 in convolutions but not in ViT's matrix products, "
        "so ViT has the most to gain. The gains say nothing of accuracy, and accumulation takes fewer optimizer steps.",
        [
            Advice(f"nokhwal-{name}-cifar{classes}", _ALL_THREE, "turn all three on", f"for {model} on CIFAR-{classes}")
            for name, model in _NOKHWAL.items()
            for classes in (10, 100)
        ],
        remarks.on_full_training,
    ),
    Source(
        "Nicka",
        "Nicka: pinned memory, loader workers and the batch size",
        "The verdicts are of Windtunnel's loader, which copies CIFAR at 32 px and enlarges it on the GPU. A loader "
        "that enlarges each image with PIL has more to do and to copy, so it may gain more from pinning and workers.",
        [
            Advice("nicka-loader", "Without pinned memory, training takes", "pin memory", "on average over six models"),
            Advice("nicka-loader", "Without pinned memory, training VGG16-BN", "pin memory", "for VGG16-BN"),
            Advice("nicka-loader", "More workers", "use eight workers instead of four", "for {}"),
            Advice(
                "nicka-batch-size", "No other batch size trains", "train ResNet-18 at batch 128", "instead of {}", True
            ),
        ],
    ),
    Source(
        "Watkins",
        "Watkins: FP16, large batches and input threads",
        "The model is ResNet-50 at 224 px on one GPU. The baseline is strict float32, and the source used TensorFlow.",
        [
            *(
                Advice(study, "FP16 trains 1.5 to 2 times as fast,", "train in FP16", case)
                for study, case in _WATKINS.items()
            ),
            *(Advice(study, "Batch 256", "raise the batch from 64 to 256", case) for study, case in _WATKINS.items()),
            Advice("watkins-resnet50-folder", "Tuning the input", "use eight workers instead of one", "on JPEG files"),
        ],
        remarks.on_slow_workers,
    ),
    Source(
        "Iwano",
        "Iwano: larger batches and more GPUs",
        "Here a gain is the factor by which a profiler's figure falls, for an epoch of ResNet-152 at 32 px. It says "
        "nothing of accuracy. The source also claims figures for CPU and GPU memory. They are what one operator "
        "allocates in an epoch, not peaks.",
        [
            Advice("iwano-resnet152", f"{figure} {verb} with {change}", action, f"for {words}", inverse=True)
            for change, action in (("a larger", _LARGER), ("more", _FOUR))
            for figure, verb, words in (
                ("CPU time", "falls", "CPU time"),
                ("CUDA time", "falls", "CUDA time"),
                ("Kernel calls", "fall", "kernel calls"),
            )
        ],
        remarks.on_larger_batches,
    ),
    Source(
        "Rodriguez",
        "Rodriguez: a second GPU, and batches that are powers of two",
        "The model is VGG19 at 224 px.",
        [
            Advice("rodriguez-vgg19", "At batch 32", _SECOND, "at batch 32", inverse=True),
            Advice("rodriguez-vgg19", "At batch 64", _SECOND, "at batch 64", inverse=True),
            Advice("rodriguez-vgg19", "Batch 100 takes longer than 64, on one", _64, "on one GPU"),
            Advice("rodriguez-vgg19", "Batch 100 takes longer than 64, on two", _64, "on two GPUs"),
        ],
    ),
)
_OPENINGS: dict[Answer, str] = {
    "pays": "It **pays** to",
    "does not pay": "It **does not pay** to",
    "unresolved": "The intervals are too wide to say whether it pays to",
    "too few rounds": "There are too few rounds yet to say whether it pays to",
}
_TONES: dict[Answer, Tone] = {"pays": "good", "does not pay": "bad", "unresolved": "open", "too few rounds": "open"}


@dataclass(frozen=True)
class Gain:
    action: str
    case: str
    published: str
    estimate: float
    bounds: tuple[float, float] | None

    @property
    def answer(self) -> Answer:
        return _answer(self.bounds)


def _answer(bounds: tuple[float, float] | None) -> Answer:
    if bounds is None:
        return "too few rounds"
    low, high = bounds
    if low > 1 + MARGIN:
        return "pays"
    return "does not pay" if high <= 1 + MARGIN else "unresolved"


def is_too_wide(study: str, claim: str, reading: Reading) -> bool:
    """Whether the claim is read as advice, and this case's interval does not say whether that pays."""
    own = [one for source in SOURCES for one in source.advice if one.study == study and claim.startswith(one.claim)]
    return any(_answer(_together([reading], one.inverse)[1]) == "unresolved" for one in own)


def verdict_for(advice: Advice, verdicts: Sequence[Verdict]) -> Verdict:
    (found,) = (one for one in verdicts if one.study == advice.study and one.claim.text.startswith(advice.claim))
    return found


def gains(source: Source, verdicts: Sequence[Verdict]) -> Iterator[Gain]:
    for advice in source.advice:
        verdict = verdict_for(advice, verdicts)
        readings = verdict.tested.finding.readings if verdict.tested else ()
        cases = defaultdict(list)
        for reading in readings:
            if reading.outcome != "not testable here":
                level = reading.cells[0][0].rpartition("=")[2]
                cases[advice.case.format(_MODELS.get(level, level))].append(reading)
        for case, own in cases.items():
            estimate, bounds = _together(own, advice.inverse)
            if _answer(bounds) == "unresolved" and any(reading.samples < USUAL_ROUNDS for reading in own):
                bounds = None  # those of two rounds can be a thousand times apart
            yield Gain(advice.action, case, verdict.claim.published, estimate, bounds)


def _together(readings: Sequence[Reading], inverse: bool) -> tuple[float, tuple[float, float] | None]:
    """Return the mean gain, and bounds that hold every reading's."""
    power = -1 if inverse else 1
    estimate = geometric_mean((reading.value.estimate or 1.0) ** power for reading in readings)
    ends = [end**power for reading in readings for end in (reading.value.low, reading.value.high) if end]
    return estimate, (min(ends), max(ends)) if len(ends) == 2 * len(readings) else None


def sentences(found: Sequence[Gain]) -> Iterator[str]:
    """Yield one for each action with a verdict, and one for each reason why others have none."""
    if not found:
        yield "No gain has been measured yet."
    for answer, opening in _OPENINGS.items():
        is_verdict = answer in ("pays", "does not pay")
        actions = defaultdict(list)
        for gain in found:
            if gain.answer == answer:
                actions[gain.action].append(gain.case + _figures(gain))
        clauses = [f"{action} {_listed(own, 'and' if answer == 'pays' else 'or')}" for action, own in actions.items()]
        if is_verdict:
            yield from (f"{opening} {clause}." for clause in clauses)
        elif clauses:
            yield f"{opening} {', or to '.join(clauses)}."


def _figures(gain: Gain) -> str:
    """An estimate without a verdict would read as one, so an open gain gives only its interval."""
    if gain.bounds is None:
        return ""
    shown = gain.bounds if gain.answer == "unresolved" else (gain.estimate,)
    return f" ({' to '.join(map(n.times, shown))})"


def _listed(cases: Sequence[str], conjunction: str) -> str:
    """Write the words that open all the cases once, as in "for A, B and C"."""
    for opening in ("for ", "instead of "):
        if all(case.startswith(opening) for case in cases):
            cases = [cases[0], *(case.removeprefix(opening) for case in cases[1:])]
    return f" {conjunction} ".join(filter(None, [", ".join(cases[:-1]), cases[-1]]))


def chart(source: Source, found: Sequence[Gain]) -> Forest:
    estimates = [gain.estimate for gain in found]
    # A bound from few rounds can be far away. It gets an arrow, so that it does not squeeze the rest.
    ends = [min(max(end, min(estimates) / 2), 2 * max(estimates)) for gain in found for end in gain.bounds or ()]
    axis = logarithmic([0.9, 1.1, *estimates, *ends], lambda tick: f"{tick:g}×")
    band = (1 / (1 + MARGIN), 1 + MARGIN)
    return Forest(
        name=source.author.lower(),
        title=source.heading,
        caption=f"A line is a 95% interval, or for counts their range. The band is within {n.setting(MARGIN)}% of 1×.",
        heading="advice",
        rows=[(f"{g.action[0].upper()}{g.action[1:]} {g.case}", f"published: {g.published}") for g in found],
        panels=[Panel("measured gain", axis, 1.0, band, [_mark(gain) for gain in found])],
    )


def _mark(gain: Gain) -> Mark:
    detail = n.span(gain.bounds, n.times) if gain.bounds else "no interval"
    return Mark(n.times(gain.estimate), detail, gain.answer, _TONES[gain.answer], gain.estimate, gain.bounds)
