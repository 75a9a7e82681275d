"""Decides what each round of a published study runs, and which of that is still to do.

At brief scale a round runs only what the claims read. A claim gets further rounds while it is unresolved, or while
its interval does not say whether its advice pays.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from replication.advice import is_too_wide
from replication.catalog import MOST_ROUNDS, USUAL_ROUNDS, gpus_for
from windtunnel.study.claims.claim import SCORES, Claim
from windtunnel.study.claims.findings import Finding
from windtunnel.study.planning.variants import Entry, Study


@dataclass(frozen=True)
class Progress:
    """What has been measured."""

    trials: frozenset[tuple[str, int]] = frozenset()  # variant and seed
    profiles: Counter[str] = field(default_factory=Counter)
    findings: Sequence[Finding] = ()


@dataclass(frozen=True)
class Round:
    number: int
    seed: int
    trials: list[str]  # the variants' names
    profiles: list[str]


@dataclass(frozen=True)
class Work:
    study: Study
    gpus: int
    only: Sequence[str] = ()  # words that a variant's name must have; any one of these will do
    repeats: int | None = None  # None allows further rounds
    first_seed: int = 0
    may_profile: bool = True

    @property
    def selected(self) -> list[Entry]:
        """The variants that `only` leaves, and that this machine has the GPUs for."""
        runnable = [entry for entry in self.study.entries if gpus_for(entry) <= self.gpus]
        wanted = [set(words.split()) for words in self.only] or [set()]
        return [entry for entry in runnable if any(words <= set(entry.name.split()) for words in wanted)]

    @property
    def claims(self) -> list[Claim]:
        """The claims that the selected variants can test, or refute by some of their cases, with those cases."""
        names = {None, *(entry.name for entry in self.selected)}
        claims = []
        for claim in self.study.claims:
            is_ratio = claim.compares and claim.figure not in SCORES
            if not (is_ratio or self.study.scale == "full") or (claim.from_profiles and not self.may_profile):
                continue
            cells = tuple(cell for cell in claim.cells if names.issuperset(cell))
            if cells and (cells == claim.cells or claim.over == "each"):
                claims.append(claim.model_copy(update={"cells": cells}))
        return claims

    @property
    def usual_rounds(self) -> int:
        return self.repeats or self.study.run.get("repeats", USUAL_ROUNDS)

    @property
    def may_add_rounds(self) -> bool:
        return self.repeats is None and self.study.scale == "brief" and self.usual_rounds > 1

    def remaining(self, progress: Progress) -> list[Round]:
        """List the rounds with something left to do. Further rounds show once the usual ones are done."""
        usual, claims = self.usual_rounds, self.claims
        rounds = [self._undone(number, claims, progress) for number in range(usual)]
        if self.may_add_rounds and not any(one.trials or one.profiles for one in rounds):
            unresolved = _unresolved(self.study.name, claims, progress.findings)
            rounds += [self._undone(number, unresolved, progress) for number in range(usual, MOST_ROUNDS) if unresolved]
        return [one for one in rounds if one.trials or one.profiles]

    def _undone(self, number: int, claims: Sequence[Claim], progress: Progress) -> Round:
        """A variant is profiled after its first trial. Only the share of the ceiling is read anew in each round."""
        first, seed = number == 0, self.first_seed + number
        trials = _variants(claim for claim in claims if first or not claim.from_profiles)
        profiles = _variants(c for c in claims if c.from_profiles and (first or c.figure == "ceiling_share"))
        names = [entry.name for entry in self.selected]
        if self.study.scale == "full" or not claims:
            trials = set(names)
            if first and self.may_profile and self.study.run.get("measure.profile", True):
                profiles = set(names)
        return Round(
            number,
            seed,
            [name for name in names if name in trials and (name, seed) not in progress.trials],
            [name for name in names if name in profiles and progress.profiles[name] <= number],
        )


def _variants(claims: Iterable[Claim]) -> set[str]:
    return {name for claim in claims for name in claim.variants}


def _unresolved(study: str, claims: Sequence[Claim], findings: Sequence[Finding]) -> list[Claim]:
    """Return the claims that need further rounds, each with only its open cases."""
    texts, found = {claim.text: claim for claim in claims}, []
    for finding in findings:
        if (claim := texts.get(finding.claim.text)) is None:
            continue
        readings = [one for one in finding.readings if one.outcome != "not testable here"]
        undecided = [one for one in readings if finding.outcome == one.outcome == "unresolved"]
        too_wide = [one for one in readings if is_too_wide(study, claim.text, one)]
        if open_cases := {cell for one in (*undecided, *too_wide) for cell in one.cells}:
            found.append(claim.model_copy(update={"cells": tuple(c for c in claim.cells if c in open_cases)}))
    return found
