"""Pairs trials round by round, and decides the verdicts on time and on the metric.

The decisions need no more of a trial than a row of trials.csv holds, which is a `Run`. So a study, `repeats: auto` and
`windtunnel judge` all decide here. docs/statistics.md explains the method.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TypeVar

from windtunnel.config.metric import Metric
from windtunnel.config.resolved import Work
from windtunnel.study.store.records import Trial
from windtunnel.study.verdicts.intervals import ALPHA, Differences, Gains
from windtunnel.study.verdicts.sittings import common_sitting
from windtunnel.study.verdicts.summary import MetricVerdict, OtherWork, Rules, TimeVerdict

D = TypeVar("D", bound=Differences)
MOST_ROUNDS = 1000
MOST_UNTIMED = 3  # pairs, without one that has a time: more rounds would give none either
LEAST_GAIN = 0.1  # of the metric's tolerance. A smaller gain can be certain, and is still not worth calling better
UNKNOWN_WORK = Work()
ROUNDING = 1e-12  # relative. 0.89 - 0.9 is a drop of one point, although as floats it is a little more


@dataclass(slots=True)  # not frozen, which takes several times as long to make
class Run:
    """What the verdicts need to know of one trial."""

    variant: str
    seed: int | str
    seconds: float | None  # known, and above 0, when the status is ok and it was not resumed
    metric: float | None
    status: str = "ok"
    eval_samples: int | None = None  # as in `Trial.samples_behind`
    timing_only: bool = False
    resumed: bool = False
    not_learned: bool = False
    work: Work = UNKNOWN_WORK
    sitting: str = ""  # the command that ran it; empty in a table that does not say
    retimed: tuple[tuple[str, float], ...] = ()  # each later sitting that re-timed it, and its estimate of the seconds

    @classmethod
    def of(cls, trial: Trial, timing_only: bool, metric: Metric | None) -> "Run":
        return cls(
            variant=trial.variant,
            seed=trial.seed,
            seconds=trial.seconds.total,
            metric=trial.value_of(metric),
            status=trial.status,
            eval_samples=trial.samples_behind(metric),
            timing_only=timing_only,
            resumed=trial.resumed > 0,
            not_learned=trial.not_learned and not timing_only,
            work=trial.work,
            sitting=trial.origin.sitting,
            retimed=tuple((retiming.sitting, retiming.seconds.total) for retiming in trial.retimings),
        )

    @property
    def time(self) -> float | None:
        """Its seconds, if they are a measurement."""
        return self.seconds if self.status == "ok" and not self.resumed else None


Rounds = dict[int | str, Run]  # one variant's runs, by seed


def log_times(runs: Sequence[Run]) -> list[float] | None:
    """Return the logarithms of the times that one sitting found for these runs, or None if none timed them all."""
    measured = [seconds for run in runs if (seconds := run.time)]
    if len(measured) < len(runs):
        return None
    if len({run.sitting for run in runs}) == 1:
        return [math.log(seconds) for seconds in measured]
    times = [dict([(run.sitting, seconds), *run.retimed]) for run, seconds in zip(runs, measured, strict=True)]
    sitting = common_sitting([list(own) for own in times])
    return None if sitting is None else [math.log(own[sitting]) for own in times]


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


def winner_tail(pairs: int, rules: Rules, comparisons: int) -> float:
    """The error rate of the bound that `faster` or `slower` needs.

    It is at most 1%, even for one comparison, because skewed noise puts nearly all errors on one side.
    """
    return min(time_tail(pairs, rules, comparisons), alpha_at(pairs, rules) / 5)


def time_verdict(gains: Gains, rules: Rules, comparisons: int) -> TimeVerdict:
    """`same` comes first: a difference that is certain, and certainly within the margin, is no winner."""
    low, high = gains.bounds(time_tail(gains.count, rules, 1))
    if max(-low, high) <= math.log1p(rules.margin) + ROUNDING:
        return "same"
    if low <= 0 <= high:  # wider bounds would hold 0 too
        return "unresolved"
    low, high = gains.bounds(winner_tail(gains.count, rules, comparisons))
    if low > 0:
        return "faster"
    return "slower" if high < 0 else "unresolved"


def slowdown_ruled_out(gains: Gains, rules: Rules, comparisons: int) -> bool:
    """Whether it is at most the margin slower. That can be known while `faster` and `same` are both still possible."""
    verdict = time_verdict(gains, rules, comparisons)
    if verdict != "unresolved":
        return verdict != "slower"
    low, _ = gains.bounds(winner_tail(gains.count, rules, comparisons))
    return -low <= math.log1p(rules.margin) + ROUNDING


def least_spread(step: float, figures: int) -> float:
    """Accuracy moves in steps of one test image, so equal differences don't show that there is no spread.

    The least is that of adding or subtracting this many figures, each rounded to such steps.
    """
    return step * math.sqrt(figures / 12)


def metric_step(metric: Metric | None, eval_samples: float | None) -> float:
    """Return what one test sample adds to the metric, or 0 if the metric does not count samples."""
    if metric is None or not metric.percent or not eval_samples:
        return 0.0
    return 1 / eval_samples


def more_rounds(sample: D, verdict: Callable[[D], str]) -> int | None:
    """How many more pairs would give a verdict, if the mean and the spread stayed as they are."""
    if sample.count < 2 or verdict(sample) != "unresolved":
        return None
    counts = range(sample.count + 1, sample.count + MOST_ROUNDS + 1)
    found = bisect_left(counts, True, key=lambda n: verdict(replace(sample, count=n)) != "unresolved")
    return found + 1 if found < len(counts) else None


def differ(one: str, other: str) -> bool:
    """Whether two labels of work are both known, and are not the same."""
    return bool(one and other and one != other)


def other_work(own: Rounds, other: Rounds) -> tuple[OtherWork, ...]:
    found = {(run.work, other[seed].work) for seed, run in own.items() if seed in other}
    kinds: tuple[OtherWork, ...] = ("model", "data", "test_set")
    return tuple(kind for place, kind in enumerate(kinds) if any(differ(a[place], b[place]) for a, b in found))


@dataclass(slots=True)
class Paired:
    """One variant against another, round by round."""

    gains: Gains  # log of the other's seconds over this one's
    changes: Differences  # this one's metric less the other's
    base: float | None  # the other's mean of the metric, over the same pairs
    resumed: int  # pairs that give no gain
    not_retimed: int  # pairs that give none because no one sitting timed both
    broken: int  # its trials that diverged or did not learn
    broken_alone: int  # in rounds in which the other finished and learned
    timing_only: bool
    other_test_set: bool

    @classmethod
    def of(cls, own: Rounds, other: Rounds, metric: Metric | None) -> "Paired":
        own_times, other_times, changes, bases = [], [], [], []
        fewest_samples = math.inf
        resumed = not_retimed = broken = alone = 0
        timing_only = apart = False
        for seed, run in own.items():
            match = other.get(seed)
            if run.not_learned or run.status == "diverged":
                broken += 1
                alone += match is not None and match.status == "ok" and not match.not_learned
            if run.timing_only or (match is not None and match.timing_only):
                timing_only = True
            if match is None or match.status != "ok":
                continue
            if run.work is not match.work and differ(run.work.test_set, match.work.test_set):
                apart = True
            if run.status != "ok":
                continue
            if run.resumed or match.resumed:
                resumed += 1
            elif times := log_times((run, match)):
                own_times.append(times[0])
                other_times.append(times[1])
            elif run.seconds and match.seconds:
                not_retimed += 1
            if run.metric is not None and match.metric is not None:
                changes.append(run.metric - match.metric)
                bases.append(match.metric)
                if run.eval_samples and run.eval_samples < fewest_samples:
                    fewest_samples = run.eval_samples
        if apart or metric is None:
            changes, bases, alone = [], [], 0
        least = 0.0 if own is other else least_spread(metric_step(metric, fewest_samples), figures=2)
        return cls(
            gains=Gains.between(own_times, other_times),
            changes=Differences.of(changes, least),
            base=fmean(bases) if bases else None,
            resumed=resumed,
            not_retimed=not_retimed,
            broken=broken,
            broken_alone=alone,
            timing_only=timing_only,
            other_test_set=apart,
        )

    @property
    def metric_testable(self) -> bool:
        """Whether more rounds could still show that the metric is kept."""
        return not (self.broken or self.timing_only or self.other_test_set or self.unmeasured)

    @property
    def unmeasured(self) -> bool:
        """Whether rounds were finished by both, and none of them has the metric on both sides."""
        return self.gains.count + self.resumed + self.not_retimed > 0 and self.changes.count == 0

    def test_metric(self, changes: Differences, metric: Metric, rules: Rules) -> MetricVerdict:
        """Test changes of the metric against its tolerance. This is the one place where its direction decides."""
        worst, best = sorted(metric.sign * bound for bound in changes.bounds(alpha_at(changes.count, rules)))
        base = self.base or 0.0
        tolerance = metric.absolute_tolerance(base)
        limit = -tolerance - ROUNDING * (abs(base) + tolerance)
        if worst >= limit:
            return "kept"
        return "lost" if best < limit else "unresolved"

    def metric_verdict(self, rules: Rules) -> MetricVerdict | None:
        """Give the test's verdict, unless trials that diverged, did not learn or were timing only overrule it."""
        if rules.metric is None:
            return None
        if self.broken_alone:
            return "lost"
        verdict = self.test_metric(self.changes, rules.metric, rules)
        if self.timing_only or (self.broken and verdict == "kept"):
            return "unresolved"
        return verdict

    def metric_improved(self, rules: Rules, comparisons: int) -> bool:
        """Whether the metric is shown to be better than the other's, allowing for this many comparisons."""
        if rules.metric is None or self.metric_verdict(rules) != "kept":
            return False
        bounds, base = self.changes.bounds(time_tail(self.changes.count, rules, comparisons)), self.base or 0.0
        least = LEAST_GAIN * rules.metric.absolute_tolerance(base) + ROUNDING * abs(base)
        return min(rules.metric.sign * bound for bound in bounds) > least

    def settled(self, rules: Rules, comparisons: int, fail_on: Collection[str] = ()) -> bool:
        """Whether another round could add no verdict. For a gate, only one that could change its answer counts."""
        timeable = self.gains.count > 0 or self.resumed + self.not_retimed < MOST_UNTIMED
        verdicts = {  # by the verdict that would fail a gate
            "slower": time_verdict(self.gains, rules, comparisons) if timeable else None,
            "lost": self.metric_verdict(rules) if self.metric_testable else None,
        }
        if any(verdicts.get(bad) == bad for bad in fail_on):
            return True
        unresolved = {bad for bad, verdict in verdicts.items() if verdict == "unresolved"}
        if not fail_on or "unresolved" in fail_on:
            return not unresolved
        if slowdown_ruled_out(self.gains, rules, comparisons):
            unresolved.discard("slower")
        return unresolved.isdisjoint(fail_on)
