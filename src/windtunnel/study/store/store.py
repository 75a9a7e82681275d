"""The store, in .windtunnel/store, which holds every measured trial and profile. MLflow and the report are views of it.

Each record has a folder, which appears whole and is never overwritten. Its name is a key and a number: the key says
what was measured, and the number counts how often. `studies` stores the reported studies beside them.
"""

import hashlib
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from windtunnel.config.choice import Attempt
from windtunnel.config.machine import Machine
from windtunnel.launch.job import TRACE
from windtunnel.study.planning.plan import Variant
from windtunnel.study.store.records import Profile, Record, Retiming, Trial
from windtunnel.system.files import write_atomically
from windtunnel.system.hashing import hash_json
from windtunnel.system.project import Project

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)
RETIMINGS = "retimings.json"
SAMPLES = "samples.jsonl"  # a trial's sensor readings, one `Sample` a line
_RETIMINGS_JSON = TypeAdapter(tuple[Retiming, ...])


def record_key(variant: Variant, seed: int | None, data_digest: str, machine: Machine) -> str:
    """Hash everything that decides a measurement. A stored record with the same key can be reused."""
    config = variant.config.key_fields()
    parts = [variant.name, config, seed, variant.code_digest, data_digest, machine.model_dump(mode="json")]
    return hash_json(parts)[:20]


class RecordTable(Generic[R]):
    """The records of one kind. A record's folder also holds its log, and its weights or trace."""

    def __init__(self, root: Path, kind: type[R], filename: str) -> None:
        self.root, self.kind, self.filename = root, kind, filename

    def folder(self, record_id: str) -> Path:
        return self.root / record_id

    def next_id(self, key: str) -> str:
        """Return the id of this key's next measurement. Call it inside `lock_project`."""
        return f"{key}-{max(self._numbers[key], default=0) + 1}"

    def add(self, record: R, files: Path) -> None:
        """Move the folder `files`, on the store's file system, into the store with the record in it.

        Its subfolders are a run's scratch space, and are deleted.
        """
        write_atomically(files / self.filename, record.model_dump_json(indent=1))
        for path in list(files.iterdir()):
            if path.is_symlink():
                path.unlink()
            elif path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                with path.open("rb") as opened:  # or a power cut could leave a record whose weights are zeros
                    os.fsync(opened.fileno())
        self.root.mkdir(parents=True, exist_ok=True)
        files.rename(self.folder(record.id))
        key, _, number = record.id.rpartition("-")
        self._numbers[key].add(int(number))

    def measurements(self, key: str) -> Iterator[R]:
        """Yield the readable records with this key, newest first."""
        return self._read(self.folder(f"{key}-{number}") for number in sorted(self._numbers[key], reverse=True))

    def all(self) -> Iterator[R]:
        return self._read(iter(sorted(self.root.glob("*-*"))))

    @cached_property
    def _numbers(self) -> dict[str, set[int]]:
        """The measurement numbers of each key, read from disk once. There may be gaps, where a user deleted one."""
        numbers = defaultdict(set)
        for folder in self.root.glob("*-*"):
            key, _, number = folder.name.rpartition("-")
            if number.isdecimal():
                numbers[key].add(int(number))
        return numbers

    def _read(self, folders: Iterator[Path]) -> Iterator[R]:
        for folder in folders:
            try:
                yield self.kind.model_validate_json((folder / self.filename).read_bytes())
            except (OSError, ValidationError):
                warn_of_damage(folder)


@cache  # a run reads a record several times
def warn_of_damage(folder: Path) -> None:
    log.warning("%s is damaged or from a later release: it is left alone and not used.", folder)


class AttemptTable:
    """What `auto` has measured. A key can have both a finished launch and one that was ended during its set-up."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def get(self, key: str, ended: bool) -> Attempt | None:
        try:
            return Attempt.model_validate_json(self._path(key, ended).read_bytes())
        except (OSError, ValidationError):
            return None

    def put(self, attempt: Attempt) -> None:
        assert attempt.key is not None
        write_atomically(self._path(attempt.key, attempt.ended_after is not None), attempt.model_dump_json(indent=1))

    def _path(self, key: str, ended: bool) -> Path:
        return self.root / (f"{key}.ended.json" if ended else f"{key}.json")


class Store:
    def __init__(self, project: Project) -> None:
        self.root = project.state / "store"
        self.trials = RecordTable(self.root / "trials", Trial, "trial.json")
        self.profiles = RecordTable(self.root / "profiles", Profile, "profile.json")
        self.attempts = AttemptTable(self.root / "auto")

    def with_retimings(self, trial: Trial) -> Trial:
        """Add the re-timings that were made since the trial was stored."""
        path = self.trials.folder(trial.id) / RETIMINGS
        try:
            return trial.model_copy(update={"retimings": _RETIMINGS_JSON.validate_json(path.read_bytes())})
        except (OSError, ValidationError):  # without them, a study re-times the trial again
            return trial

    def add_retiming(self, trial: Trial, retiming: Retiming) -> Trial:
        retimings = (*self.with_retimings(trial).retimings, retiming)
        write_atomically(self.trials.folder(trial.id) / RETIMINGS, _RETIMINGS_JSON.dump_json(retimings, indent=1))
        return trial.model_copy(update={"retimings": retimings})

    def checkpoints(self, key: str, label: str | None) -> Path:
        """Return the folder for an unfinished trial's checkpoints. Each measure.fresh label has its own."""
        suffix = "" if label is None else "-" + hashlib.sha256(label.encode(errors="replace")).hexdigest()[:8]
        return self.root / "checkpoints" / (key + suffix)

    def remeasured_ids(self) -> list[str]:
        """List what can change the records that one plan gets: repeated measurements, and failed profiles."""
        trials, profiles = (sorted(table.root.glob("*-*")) for table in (self.trials, self.profiles))
        repeats = [folder for folder in (*trials, *profiles) if not folder.name.endswith("-1")]
        failed = [folder for folder in profiles if not (folder / TRACE).exists()]
        return [folder.name for folder in repeats + failed]
