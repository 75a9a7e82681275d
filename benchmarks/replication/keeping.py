"""Writes a run's record to docs/published/, unless the one that is there says more."""

import logging
from collections.abc import Iterator
from pathlib import Path

from replication.catalog import study
from replication.kept import Kept, kept_file, record_of
from replication.verdicts import tested_by
from replication.work import Progress, Work
from windtunnel.report import numbers as n
from windtunnel.study.claims.findings import Cell
from windtunnel.system.errors import BadInput
from windtunnel.system.files import write_atomically

log = logging.getLogger("windtunnel.published")


class NotKept(BadInput):
    """The run would replace a record that says more."""


def keep(folder: Path, docs: Path) -> None:
    new = record_of(folder)
    file = kept_file(docs, new.study, new.scale)
    old = Kept.model_validate_json(file.read_bytes()) if file.exists() else None
    if old and (loss := next(_losses(old, new), None)):
        raise NotKept(
            f"{file} was not replaced, because the new run {loss}. The new results are in {folder}. "
            f"To keep them all the same, delete that file and run `python benchmarks/published.py keep {folder}`, "
            "or give that command another --docs."
        )
    write_atomically(file, new.model_dump_json() + "\n")
    if old and old.machine != new.machine and not _carries_on(old, new):
        log.warning("%s held results of %s from another machine. This run has replaced them.", file, old.measured)


def _losses(old: Kept, new: Kept) -> Iterator[str]:
    """Fewer rounds are no loss, or a run that is kept after each round could never start to replace a record."""
    if old.machine.gpus and not new.machine.gpus:
        yield "was on a CPU"
    if new.sliced and not old.sliced:
        yield "had only a slice of the data"
    if new.made_up and not old.made_up:
        yield "had made-up images"
    if old.of_todays_size and not new.of_todays_size:
        yield "is not of the size that the study has now"
    if _carries_on(old, new):  # further rounds may take back a refutation
        return
    before, now = _cases(old), _cases(new)
    if lost := sorted({text for text, _ in before - now}):
        yield f'tests less of {n.counted(len(lost), "claim")} ("{lost[0]}"{" and others" * (len(lost) > 1)})'
    if now == before:  # the page and the estimates also read variants that no claim needs
        first_round = Work(study(old.study, old.scale), max(1, len(old.machine.gpus))).remaining(Progress())[0]
        if missing := [name for name in first_round.trials if name in _trained(old) - _trained(new)]:
            yield f"has no trial of {n.listed([f'`{name}`' for name in missing])}"


def _carries_on(old: Kept, new: Kept) -> bool:
    return len(new.trials) > len(old.trials) and all(row in new.trials for row in old.trials)


def _cases(kept: Kept) -> set[tuple[str, Cell]]:
    readings = ((finding.claim.text, reading) for finding in tested_by(kept) for reading in finding.readings)
    return {(text, cell) for text, one in readings if one.outcome != "not testable here" for cell in one.cells}


def _trained(kept: Kept) -> set[str]:
    return {row.variant for row in kept.trials if row.status == "ok"}
