"""The table of the claims that no kept run could test, each with what it needs and the command that would settle it."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from replication.catalog import gpus_for, reads_folder, study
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
            groups[verdict.source.split()[0].rstrip(","), _need(verdict), _options(verdict)].append(verdict)
    for (author, need, options), own in groups.items():
        studies = dict.fromkeys(verdict.study for verdict in own)
        yield [
            f"{author}: {_claims(own)}",
            need,
            n.UNKNOWN if options is None else f"`{' '.join([*studies, *options])}`",
        ]


def _need(verdict: Verdict) -> str:
    if verdict.claim.untestable:
        return verdict.claim.untestable
    largest = max(_entries(verdict), key=gpus_for)
    if (nodes := largest.overrides["launch.nodes"]) > 1:
        return f"{nodes} nodes of {gpus_for(largest) // nodes} GPUs."
    if gpus_for(largest) > 1:
        return f"{gpus_for(largest)} GPUs."
    return "The full scale, on one GPU." if verdict.claim.figure in SCORES else "One GPU."


def _entries(verdict: Verdict) -> list[Entry]:
    return [entry for entry in study(verdict.study).entries if entry.name in verdict.claim.variants]


def _claims(verdicts: Sequence[Verdict]) -> str:
    if all(verdict.claim.figure in SCORES for verdict in verdicts):
        return f"{n.counted(len(verdicts), 'claim')} about accuracy."
    texts = [verdict.claim.text for verdict in verdicts]
    if len(texts) == len(set(texts)) <= MOST_TEXTS:
        return " ".join(texts)
    return f'{len(texts)} claims, such as "{texts[0]}"'


def _options(verdict: Verdict) -> tuple[str, ...] | None:
    """Return what the command needs after the study's name, or None if no command settles the claim."""
    options = ["--folder PATH"] if reads_folder(study(verdict.study)) else []
    if reason := verdict.claim.untestable:
        return (*options, "--again --out FOLDER --docs FOLDER") if "Run the study" in reason else None
    if _needs_full_scale(verdict):
        options += ["--scale full", *_only(verdict.study)]
    if (nodes := max(entry.overrides["launch.nodes"] for entry in _entries(verdict))) > 1:
        options.append(f"-S launch.nodes={nodes}")
    return tuple(options)


def _only(name: str) -> list[str]:
    """The full scale trains every variant, so leave out a grid's levels that none of the study's claims reads."""
    whole = study(name)
    needed = [set(variant.split()) for claim in whole.claims for variant in claim.variants]
    words = set.intersection(*needed) - set.intersection(*(set(entry.name.split()) for entry in whole.entries))
    return [f"--only {shlex.quote(' '.join(sorted(words)))}"] if words else []


def _needs_full_scale(verdict: Verdict) -> bool:
    in_brief = {entry.name for entry in study(verdict.study, "brief").entries}
    return verdict.claim.figure in SCORES or not in_brief.issuperset(verdict.claim.variants)
