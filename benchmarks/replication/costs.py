"""Estimates a variant's seconds from the kept trial that is most like it, so they hold for the GPU that ran that."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from replication.catalog import images_for, study
from replication.kept import Kept
from windtunnel.study.planning.variants import Entry

PROFILING_SECONDS = 5.0  # a guess at what a profile takes after its set-up
_MUST_MATCH = ("model.name", "data.image_size", "data.stream", "train.cuda_graph")
_SHOULD_MATCH = ("train.amp", "train.batch_size", "train.num_workers", "train.epochs", "train.accumulation")


class Cost(NamedTuple):
    fixed: float  # seconds of set-up, evaluation and exit
    training: float

    @property
    def trial(self) -> float:
        return self.fixed + self.training

    @property
    def profile(self) -> float:
        return self.fixed + PROFILING_SECONDS


class _Sample(NamedTuple):
    values: dict[str, Any]
    fixed: float
    images_per_second: float


class Costs:
    def __init__(self, kept: Iterable[Kept]) -> None:
        self._samples = [sample for one in kept for sample in _samples(one)]

    def of(self, entry: Entry) -> Cost | None:
        """Return None if no kept trial has this model on the same path."""
        values = entry.overrides
        alike = [one for one in self._samples if all(one.values[key] == values[key] for key in _MUST_MATCH)]
        if not alike:
            return None
        # The first of the keys counts most. A machine's first trial fills caches, so of equals the quickest is taken.
        best = max(alike, key=lambda one: ([one.values[key] == values[key] for key in _SHOULD_MATCH], -one.fixed))
        return Cost(best.fixed, values["train.epochs"] * images_for(entry) / best.images_per_second)


def _samples(kept: Kept) -> Iterator[_Sample]:
    entries = {entry.name: entry for entry in study(kept.study).entries}
    entries_at_scale = {entry.name: entry for entry in study(kept.study, kept.scale).entries}
    for row in kept.trials:
        if row.variant not in entries or not (row.seconds and row.images_per_second):
            continue
        entry = entries_at_scale.get(row.variant, entries[row.variant])
        values = entry.overrides | ({"train.epochs": 1} if kept.scale == "brief" else {})
        images = row.train_samples or min(kept.train_samples, key=lambda count: abs(count - images_for(entry)))
        training = values["train.epochs"] * images / row.images_per_second
        yield _Sample(values, row.seconds - training, row.images_per_second)
