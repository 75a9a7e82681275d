"""The table of the claims that no kept run could test, each with what it needs and the command that would settle it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from replication.catalog import gpus_for, study
from replication.verdicts import Verdict
from windtunnel.report import numbers as n
from windtunnel.study.claims.claim import SCORES
from windtunnel.study.planning.variants import Entry

COLUMNS = ("claims", "what they need", "`python benchmarks/published.py run` with")
MOST_TEXTS = 2  # more claims than this are only counted


def rows(verdicts: Sequence[Verdict]) -> Iterator[list[str]]:
    groups = defaultdict(list)
    for verdict in verdicts:
        if not verdict.tested:
            groups[verdict.source.split()[0].rstrip(","), _need(verdict)].append(verdict)
    for (author, need), own in groups.items():
        yield [f"{author}: {_claims(own)}", need, _arguments(own)]


def _need(verdict: Verdict) -> str:
    if verdict.claim.untestable:
        return verdict.claim.untestable
    if (gpus := max(map(gpus_for, _entries(verdict)))) > 1:
        return f"{gpus} GPUs."
    return "The full scale, on one GPU." if verdict.claim.figure in SCORES else "One GPU. Not measured yet."


def _entries(verdict: Verdict) -> list[Entry]:
    return [entry for entry in study(verdict.study).entries if entry.name in verdict.claim.variants]


def _claims(verdicts: Sequence[Verdict]) -> str:
    if all(verdict.claim.figure in SCORES for verdict in verdicts):
        return f"{n.counted(len(verdicts), 'claim')} about accuracy."
    first, *others = dict.fromkeys(verdict.claim.text for verdict in verdicts)
    if len(others) < MOST_TEXTS:
        return " ".join([first, *others])
    return f'{len(verdicts)} claims, such as "{first}"'


def _arguments(verdicts: Sequence[Verdict]) -> str:
    words = list(dict.fromkeys(verdict.study for verdict in verdicts))
    if reason := verdicts[0].claim.untestable:
        return f"`{' '.join(words)}`" if "Run the study" in reason else n.UNKNOWN
    if any(map(_needs_full_scale, verdicts)):
        words.append("--scale full")
    if (nodes := max(entry.overrides["launch.nodes"] for verdict in verdicts for entry in _entries(verdict))) > 1:
        words.append(f"-S launch.nodes={nodes}")
    return f"`{' '.join(words)}`"


def _needs_full_scale(verdict: Verdict) -> bool:
    in_brief = {entry.name for entry in study(verdict.study, "brief").entries}
    return verdict.claim.figure in SCORES or not in_brief.issuperset(verdict.claim.variants)
