"""Student's t on one difference per round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from windtunnel.study.verdicts.summary import Interval

ALPHA = 0.05
LARGEST_LOG = 700.0  # two pairs can give bounds whose exponential would overflow


@cache
def _critical(freedom: int, tail: float) -> float:
    from scipy.special import stdtrit  # a third of a second, which only judging should pay

    return -float(stdtrit(freedom, tail))


@dataclass(slots=True)
class Differences:
    count: int
    mean: float
    spread: float  # the standard deviation

    @classmethod
    def of(cls, values: Sequence[float], least_spread: float = 0.0) -> "Differences":
        count = len(values)
        mean = math.fsum(values) / count if values else 0.0
        spread = math.dist(values, [mean] * count) / math.sqrt(count - 1) if count > 1 else 0.0
        return cls(count, mean, max(spread, least_spread))

    def bounds(self, tail: float) -> tuple[float, float]:
        """Each bound is wrong with probability `tail`. Fewer than two rounds rule nothing out."""
        if self.count < 2:
            return -math.inf, math.inf
        reach = _critical(self.count - 1, tail) * self.spread / math.sqrt(self.count)
        return self.mean - reach, self.mean + reach

    def interval(self, tail: float = ALPHA / 2) -> Interval:
        if self.count < 2:
            return Interval(estimate=self.mean if self.count else None)
        low, high = self.bounds(tail)
        return Interval(estimate=self.mean, low=low, high=high)

    def ratio(self, tail: float = ALPHA / 2) -> Interval:
        """The interval of differences of logarithms, as a ratio."""
        logs = self.interval(tail).model_dump(exclude_none=True)
        return Interval(**{key: math.exp(min(value, LARGEST_LOG)) for key, value in logs.items()})
