"""A claim as the plan holds it: which variants it is about, and which values would bear it out."""

import math
from typing import Literal, get_args

from windtunnel.config.metric import Metric
from windtunnel.config.resolved import Frozen

TrialFigure = Literal[
    "metric", "accuracy", "macro_f1", "seconds", "train_seconds", "images_per_second", "peak_gpu_bytes"
]
ProfileFigure = Literal[
    "cpu_seconds", "cuda_seconds", "kernel_calls", "operator_cpu_bytes", "operator_gpu_bytes", "ceiling_share"
]
Figure = TrialFigure | ProfileFigure
SCORES = ("metric", "accuracy", "macro_f1")  # compared by their difference; the others by their ratio
TIMED_IN_TRIALS = ("seconds", "train_seconds", "images_per_second")
TIMED_IN_PROFILES = ("cpu_seconds", "cuda_seconds")  # ceiling_share is a ratio of two times of one profile


class Claim(Frozen):
    text: str
    published: str  # the source's figure, as it is shown
    untestable: str | None = None  # why no run can test it; it then has nothing below
    figure: Figure | None = None
    cells: tuple[tuple[str, str | None], ...] = ()  # each variant, and the one that it is set against
    over: Literal["each", "mean"] = "each"
    at_least: float | None = None
    at_most: float | None = None
    tolerance: float = 0.0  # added to a score's limits; a share of any other figure's
    metric: Metric | None = None  # in a finding about the figure `metric`: the study's

    @property
    def in_percent(self) -> bool:
        """Whether its figure is a score from 0 to 1, which is written as a percentage."""
        if self.figure == "metric":
            return self.metric is not None and self.metric.percent
        return self.figure in SCORES

    @property
    def compares(self) -> bool:
        return any(against is not None for _, against in self.cells)

    @property
    def variants(self) -> list[str]:
        return list(dict.fromkeys(name for cell in self.cells for name in cell if name is not None))

    @property
    def from_profiles(self) -> bool:
        return self.figure in get_args(ProfileFigure)

    @property
    def limits(self) -> tuple[float, float]:
        """With the tolerance."""
        low = -math.inf if self.at_least is None else self.at_least
        high = math.inf if self.at_most is None else self.at_most
        if self.figure in SCORES:
            return low - self.tolerance, high + self.tolerance
        return low / (1 + self.tolerance), high * (1 + self.tolerance)
