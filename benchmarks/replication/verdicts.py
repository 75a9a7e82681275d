"""Matches each claim of the published studies with the kept finding that says most about it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from replication.catalog import published, study
from replication.kept import Kept
from windtunnel.study.claims.claim import TIMED_IN_TRIALS, Claim
from windtunnel.study.claims.evidence import FEWEST_BATCHES
from windtunnel.study.claims.findings import Finding


@dataclass(frozen=True)
class Tested:
    finding: Finding
    kept: Kept

    @property
    def rounds(self) -> int:
        """The most that a variant of the claim has. A count of profiles' pairs is no count of rounds."""
        claim, trials = self.finding.claim, self.kept.trials
        if claim.from_profiles:
            return max(1, *(self.kept.profiled.count(name) for name in claim.variants))
        return max((reading.samples for reading in self.finding.readings), default=len({row.seed for row in trials}))


@dataclass(frozen=True)
class Verdict:
    study: str
    source: str
    claim: Claim
    tested: Tested | None  # None if no kept run could test it

    @property
    def outcome(self) -> str | None:
        return self.tested.finding.outcome if self.tested else None


def verdicts(kept: Sequence[Kept]) -> list[Verdict]:
    return [
        Verdict(name, str(whole.source), claim, _best(claim, [one for one in kept if one.study == name]))
        for name, whole in published().items()
        for claim in whole.claims
    ]


def tested_by(kept: Kept) -> Iterator[Finding]:
    """Yield the findings that count today: their claim is unedited, and their run had the batches that it needs."""
    short = _too_short(kept)
    for finding in kept.findings:
        claim = finding.claim
        if claim not in published()[kept.study].claims or finding.outcome == "not testable here":
            continue
        if claim.figure not in TIMED_IN_TRIALS or short.isdisjoint(claim.variants):
            yield finding
            continue
        # As in a new run, a case with enough batches can still refute the claim.
        readings = tuple(one for one in finding.readings if all(map(short.isdisjoint, one.cells)))
        if any(reading.outcome == "does not hold here" for reading in readings):
            yield finding.model_copy(update={"readings": readings})


def _too_short(kept: Kept) -> set[str]:
    """Name the variants of a shortened run that trained on fewer than FEWEST_BATCHES."""
    if kept.scale == "full" and not kept.sliced:
        return set()
    entries = {entry.name: entry for scale in ("full", kept.scale) for entry in study(kept.study, scale).entries}
    short = set()
    for row in (row for row in kept.trials if row.variant in entries):
        values = entries[row.variant].overrides
        ranks = values["launch.processes"] * values["launch.nodes"] if values["train.batch_scope"] == "process" else 1
        passes, images = values["train.accumulation"], row.train_samples or min(kept.train_samples)
        steps = values["train.epochs"] * math.ceil(images / (values["train.batch_size"] * ranks * passes))
        if steps * passes < FEWEST_BATCHES:
            short.add(row.variant)
    return short


def _best(claim: Claim, runs: Sequence[Kept]) -> Tested | None:
    """Prefer a verdict to none, and then the full scale."""
    found = [Tested(finding, kept) for kept in runs for finding in tested_by(kept) if finding.claim == claim]

    def rank(one: Tested) -> tuple[bool, int, bool]:
        is_open = one.finding.outcome == "unresolved"
        return is_open, -one.rounds if is_open else 0, one.kept.scale != "full"

    return min(found, key=rank, default=None)
