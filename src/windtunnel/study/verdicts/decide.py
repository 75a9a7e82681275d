"""The decisions. They need no more of a trial than a row of trials.csv holds."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from windtunnel.study.record import Trial
from windtunnel.study.verdicts.intervals import ALPHA, Differences
from windtunnel.study.verdicts.summary import AccuracyVerdict, Rules, TimeVerdict

MOST_ROUNDS = 1000
ROUNDING = 1e-12  # 0.89 - 0.9 is a drop of one point, although as floats it is a little more


@dataclass(frozen=True, slots=True)
class Run:
    variant: str
    seed: int | str
    seconds: float | None  # known, and above 0, when the status is ok
    accuracy: float | None
    status: str = "ok"
    eval_samples: int | None = None
    synthetic: bool = False

    @classmethod
    def of(cls, trial: Trial) -> "Run":
        synthetic = trial.config.data.name == "synthetic"
        measured = trial.seconds.total, trial.accuracy, trial.status, trial.eval_samples
        return cls(trial.variant, trial.seed, *measured, synthetic)


Rounds = dict[int | str, Run]  # one variant's runs, by seed


def by_variant(runs: Iterable[Run], names: Iterable[str] = ()) -> dict[str, Rounds]:
    table: dict[str, Rounds] = {name: {} for name in names}
    for run in runs:
        table.setdefault(run.variant, {})[run.seed] = run
    return table


def alpha_at(pairs: int, rules: Rules) -> float:
    """The error rate that a look at this many pairs may spend. Over all looks the shares add up to 1."""
    if not rules.sequential:
        return ALPHA
    return ALPHA * (0.1 if pairs <= 2 else 1.8 / (pairs * (pairs - 1)))


def time_tail(pairs: int, rules: Rules, comparisons: int) -> float:
    return alpha_at(pairs, rules) / 2 / max(comparisons, 1)


def time_verdict(gains: Differences, rules: Rules, comparisons: int) -> TimeVerdict:
    """`same` comes first: a difference that is certain, and certainly within the margin, is no winner."""
    low, high = gains.bounds(time_tail(gains.count, rules, 1))
    if max(-low, high) <= math.log1p(rules.margin) + ROUNDING:
        return "same"
    low, high = gains.bounds(time_tail(gains.count, rules, comparisons))
    return "faster" if low > 0 else "slower" if high < 0 else "unresolved"


def accuracy_verdict(changes: Differences, rules: Rules) -> AccuracyVerdict:
    low, high = changes.bounds(alpha_at(changes.count, rules))
    limit = -rules.accuracy_loss - ROUNDING
    return "kept" if low >= limit else "lost" if high < limit else "unresolved"


def least_spread(step: float, figures: int) -> float:
    """Accuracy moves in steps of one test image, so equal differences don't show that there is no spread.

    The least is that of adding or subtracting this many figures, each rounded to such steps.
    """
    return step * math.sqrt(figures / 12)


def more_rounds(sample: Differences, verdict: Callable[[Differences], str]) -> int | None:
    """How many more pairs would give a verdict, if the mean and the spread stayed as they are."""
    if sample.count < 2 or verdict(sample) != "unresolved":
        return None
    counts = range(sample.count + 1, sample.count + MOST_ROUNDS + 1)
    found = bisect_left(counts, True, key=lambda n: verdict(replace(sample, count=n)) != "unresolved")
    return found + 1 if found < len(counts) else None


@dataclass(frozen=True, slots=True)
class Paired:
    """One variant against another, round by round."""

    gains: Differences  # log of the other's seconds over this one's
    changes: Differences  # this one's accuracy minus the other's
    diverged: int
    diverged_alone: int  # in rounds that the other finished
    synthetic: bool

    @classmethod
    def of(cls, own: Rounds, other: Rounds) -> "Paired":
        gains, changes, coarsest = [], [], 0.0
        diverged, alone, synthetic = 0, 0, False
        for seed, run in own.items():
            match = other.get(seed)
            diverged += run.status == "diverged"
            synthetic |= run.synthetic or (match is not None and match.synthetic)
            if match is None or match.status != "ok":
                continue
            alone += run.status == "diverged"
            if run.status == "ok" and run.seconds and match.seconds:
                gains.append(math.log(match.seconds) - math.log(run.seconds))
                if run.accuracy is not None and match.accuracy is not None:
                    changes.append(run.accuracy - match.accuracy)
                    coarsest = max(coarsest, 1 / run.eval_samples if run.eval_samples else 0.0)
        least = 0.0 if own is other else least_spread(coarsest, figures=2)
        return cls(Differences.of(gains), Differences.of(changes, least), diverged, alone, synthetic)

    @property
    def accuracy_testable(self) -> bool:
        """Whether more rounds could still show that accuracy is kept."""
        unmeasured = self.gains.count > 0 and self.changes.count == 0
        return not (self.diverged or self.synthetic or unmeasured)

    def accuracy_verdict(self, rules: Rules) -> AccuracyVerdict:
        if self.diverged_alone:
            return "lost"
        verdict = accuracy_verdict(self.changes, rules)
        return "unresolved" if self.synthetic or (self.diverged and verdict == "kept") else verdict

    def settled(self, rules: Rules, comparisons: int) -> bool:
        if time_verdict(self.gains, rules, comparisons) == "unresolved":
            return False
        return not self.accuracy_testable or self.accuracy_verdict(rules) != "unresolved"
