"""Merges another machine's store, or a results folder, into this project's store, for `windtunnel sync --from`.

A record that is here already only gains the files that it lacks. A different record with the same id gets the next
measurement number. Whatever is damaged is skipped with a warning, and nothing is overwritten.
"""

import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from windtunnel.launch.job import TRACE, WEIGHTS
from windtunnel.launch.torchrun import LOG
from windtunnel.study.results.folder import read_results
from windtunnel.study.results.own_files import TRIAL_FILES, our_files
from windtunnel.study.running.project_lock import lock_project
from windtunnel.study.store.records import Profile, Trial
from windtunnel.study.store.store import RETIMINGS, SAMPLES, RecordTable, Store
from windtunnel.study.store.studies import KEPT_FILES, Study, add_study, stored_studies, studies_folder, study_id
from windtunnel.system.errors import BadInput
from windtunnel.system.hashing import hash_file
from windtunnel.system.project import Project
from windtunnel.system.redaction import copy_hiding

log = logging.getLogger(__name__)
R = TypeVar("R", Trial, Profile)
K = TypeVar("K", Trial, Profile, Study)
Files = Mapping[str, Path]  # where each of a record's files lies, by its name in the record's folder

ID = re.compile(r"[0-9a-f]{1,200}(-[1-9][0-9]{0,8})?")  # an id becomes a folder's name
MOST_BYTES = 64 * 2**20  # of a record's JSON
_MAY_DIFFER = {"id", "retimings"}  # between two copies of one measurement


def merge(project: Project, folder: Path) -> Counter[str]:
    """Return how many records of each kind were added, and how many were `skipped`. The folder is only read."""
    stores, results = _sources(folder.expanduser())
    with lock_project(project):
        merger = _Merger(project)
        try:
            for store in stores:
                merger.take_store(store)
            for each in results:
                merger.take_results(each)
        finally:
            shutil.rmtree(merger.draft, ignore_errors=True)
    return merger.counts


def _sources(folder: Path) -> tuple[list[Path], list[Path]]:
    results = [each for each in (folder, folder / "results") if (each / "plan.json").is_file()]
    places = (folder / ".windtunnel" / "store", folder / "store", folder)
    stores = [each for each in places if each not in results and (each / "trials").is_dir()]
    if not stores and not results:
        problem = "holds neither a store nor results" if folder.is_dir() else "is not a folder"
        raise BadInput(
            f"--from is {folder}, which {problem}. Give a project, its .windtunnel, its store or a results folder."
        )
    return stores[:1], results


class _Merger:
    def __init__(self, project: Project) -> None:
        self.store, self.studies = Store(project), studies_folder(project)
        self.draft = self.store.root / "merging"
        self.counts: Counter[str] = Counter()
        self._known = stored_studies(project)

    def take_store(self, root: Path) -> None:
        # Listed first: in a store that is in use, a study is written after its trials.
        studies = self._folders(root / "studies", "study.json", Study)
        ids, trials = {}, self._folders(root / "trials", "trial.json", Trial)
        self._add_attempts(trial for trial, _ in trials)
        for trial, folder in trials:
            files = self._files_inside(folder, (LOG, SAMPLES, WEIGHTS, RETIMINGS))
            ids[trial.id] = self._add(self.store.trials, trial, files)
        for profile, folder in self._folders(root / "profiles", "profile.json", Profile):
            self._add(self.store.profiles, profile, self._files_inside(folder, (LOG, TRACE)))
        for study, folder in studies:
            self._add_study(study, ids, folder)

    def take_results(self, folder: Path) -> None:
        found = [self._read(path, Trial) for path in sorted((folder / "trials").glob(TRIAL_FILES))]
        self._add_attempts(filter(None, found))
        ids = {trial.id: self._add(self.store.trials, trial, {}) for trial in found if trial}
        try:
            if not all(found):
                raise BadInput("Some of its trials can't be read.")
            results = read_results(folder)
        except BadInput as error:
            self._skip(folder, f"gives no study. {error}")
            return
        traces = self._files_inside(folder, our_files(folder, [f"traces/*.{TRACE}"]))
        for profile in results.profiles:
            if not _is_valid(profile):
                self._skip(folder / "profiles.json", "holds a damaged profile, which is skipped.")
                continue
            files = {TRACE: traces[profile.trace]} if profile.trace and profile.trace in traces else {}
            self._add(self.store.profiles, profile.model_copy(update={"trace": None}), files)
        if trials := results.trials:
            # Results say neither when nor from which commit they were reported.
            reported = max(trial.origin.started for trial in trials)
            known: dict[str, Any] = {"id": study_id(results.plan, trials), "trials": [trial.id for trial in trials]}
            study = Study(**known, plan=results.plan, reported=reported, git_commit=None, dvc_experiment=None)
            self._add_study(study, ids, folder)

    def _add_attempts(self, trials: Iterable[Trial]) -> None:
        """Remember the measurements from which `auto` chose these trials' switches, so that it chooses them again.

        They are taken from the trials' records, which a results folder has too. The latest trial's are preferred.
        """
        ordered, table = sorted(trials, key=lambda trial: trial.origin.started), self.store.attempts
        attempts = [attempt for trial in ordered if trial.origin.choice for attempt in trial.origin.choice.attempts]
        latest = {(attempt.key, attempt.ended_after is not None): attempt for attempt in attempts if attempt.key}
        # An ended launch would hide a finished one, so it is never added after one. The order puts it first.
        for (key, ended), attempt in sorted(latest.items(), reverse=True):
            if not (table.get(key, ended) or table.get(key, ended=False)):
                table.put(attempt)
                self.counts["attempts"] += 1

    def _add(self, table: RecordTable[R], record: R, files: Files) -> str:
        """Returns the id that the record has here."""
        key = record.id.rpartition("-")[0]
        for ours in table.measurements(key):
            if ours.model_dump(exclude=_MAY_DIFFER) == record.model_dump(exclude=_MAY_DIFFER):
                self._complete(table.folder(ours.id), record, files)
                return ours.id
        if table.folder(record.id).exists():
            record = record.model_copy(update={"id": table.next_id(key)})
            self.counts["renumbered"] += 1
        table.add(record, self._copy_to_draft(files, record))
        self.counts[table.root.name] += 1
        return record.id

    def _complete(self, folder: Path, record: Trial | Profile, files: Files) -> None:
        """A record that came from a results folder lacks its log and weights."""
        if missing := {name: path for name, path in files.items() if not (folder / name).exists()}:
            for path in self._copy_to_draft(missing, record).iterdir():
                path.rename(folder / path.name)
                self.counts["files"] += 1

    def _add_study(self, study: Study, ids: Mapping[str, str], folder: Path) -> None:
        if (self.studies / study.id).exists():
            return
        if lacking := [name for name in study.trials if name not in ids]:
            self._skip(folder, f"is skipped, since its trial {lacking[0]} is missing or was skipped.")
            return
        study = study.model_copy(update={"trials": tuple(ids[name] for name in study.trials)})
        if any(set(ours.trials) == set(study.trials) and ours.plan == study.plan for ours in self._known):
            return
        draft = self._copy_to_draft(self._files_inside(folder, our_files(folder, KEPT_FILES)), study)
        add_study(study, draft, self.studies / study.id)
        self._known.append(study)
        self.counts["studies"] += 1

    def _copy_to_draft(self, files: Files, record: Trial | Profile | Study) -> Path:
        """Copy the files to a folder that one rename can put into the store."""
        shutil.rmtree(self.draft, ignore_errors=True)
        self.draft.mkdir(parents=True)
        for name, path in files.items():
            if name == WEIGHTS and isinstance(record, Trial) and hash_file(path) != record.weights_sha256:
                self._skip(path, "is damaged: the trial is merged without it.")
                continue
            (self.draft / name).parent.mkdir(exist_ok=True)
            copy_hiding(path, self.draft / name)
        return self.draft

    def _folders(self, root: Path, filename: str, kind: type[K]) -> list[tuple[K, Path]]:
        """Read the record in each folder. Measurements with the same key come in the order of their numbers."""
        found = []
        for folder in sorted(root.glob("[!.]*"), key=lambda folder: (len(folder.name), folder.name)):
            if folder.is_symlink():
                self._skip(folder, "is a link, and is skipped.")
            elif folder.is_dir() and (record := self._read(folder / filename, kind)):
                if record.id == folder.name:
                    found.append((record, folder))
                else:
                    self._skip(folder, "is not named as its record's id, and is skipped.")
        return found

    def _read(self, path: Path, kind: type[K]) -> K | None:
        with suppress(OSError, ValueError):
            if path.is_file() and path.stat().st_size <= MOST_BYTES:
                record = kind.model_validate_json(path.read_bytes())
                if _is_valid(record):
                    return record
        self._skip(path, "is unreadable, damaged or from a later release, and is skipped.")
        return None

    def _files_inside(self, folder: Path, names: Iterable[str]) -> Files:
        """Keep the files that lie inside the folder. A link could bring any file into the store, and on to a server."""
        files = {}
        for name in filter(lambda name: os.path.lexists(folder / name), names):
            real = Path(os.path.realpath(folder / name))
            in_dvc_cache = real.parts[-4:-2] == ("files", "md5")  # where `dvc pull` may link to
            if (real.is_relative_to(folder.resolve()) or in_dvc_cache) and real.is_file() and os.access(real, os.R_OK):
                files[name] = real
            else:
                self._skip(folder / name, "leads out of its folder or is no readable file, and is skipped.")
        return files

    def _skip(self, path: Path, why: str) -> None:
        log.warning("%s %s", path if str(path).isprintable() else ascii(str(path)), why)
        self.counts["skipped"] += 1


def _is_valid(record: Trial | Profile | Study) -> bool:
    """Check the date and the id, which the record's schema takes as any text."""
    is_study = isinstance(record, Study)
    try:
        datetime.fromisoformat(record.reported if isinstance(record, Study) else record.origin.started)
    except ValueError:
        return False
    return bool(ID.fullmatch(record.id)) and ("-" in record.id) != is_study
