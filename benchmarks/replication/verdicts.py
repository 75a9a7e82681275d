"""Matches each claim of the published studies with the kept finding that says most about it."""

from collections.abc import Sequence
from dataclasses import dataclass

from replication.catalog import published
from replication.kept import Kept
from windtunnel.study.claims.claim import Claim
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


def tested_by(kept: Kept) -> list[Finding]:
    """Return the findings that the run could test, and whose claims have not been edited since."""
    claims = published()[kept.study].claims
    return [one for one in kept.findings if one.claim in claims and one.outcome != "not testable here"]


def _best(claim: Claim, runs: Sequence[Kept]) -> Tested | None:
    """Prefer a verdict to none, and then the full scale."""
    found = [Tested(finding, kept) for kept in runs for finding in tested_by(kept) if finding.claim == claim]

    def rank(one: Tested) -> tuple[bool, int, bool]:
        is_open = one.finding.outcome == "unresolved"
        return is_open, -one.rounds if is_open else 0, one.kept.scale != "full"

    return min(found, key=rank, default=None)
