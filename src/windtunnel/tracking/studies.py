"""The store's record of each reported study, from which its MLflow run can be rebuilt."""

import hashlib
import json
import logging
import shutil
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

from pydantic import ValidationError

from windtunnel.config.files import write_atomically
from windtunnel.config.project import Project
from windtunnel.config.resolved import Frozen
from windtunnel.study.origin import dvc_experiment, git_commit
from windtunnel.study.plan import Plan
from windtunnel.study.record import Trial
from windtunnel.study.store import Store

log = logging.getLogger(__name__)
REPORT = ("report.html", "report.md", "figures", "summary.json", "metrics.json", "trials.csv")


class Study(Frozen):
    format: Literal[1] = 1
    id: str  # a hash of the plan and the trials: its folder, which also holds the report
    plan: Plan
    trials: tuple[str, ...]  # their ids in the store
    reported: str  # ISO 8601, UTC
    git_commit: str | None
    dvc_experiment: str | None


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def trial_key(trial: Trial) -> str:
    """Unique on a shared server too, where two projects can hold the same id."""
    return digest(trial.id, trial.origin.started, trial.origin.sitting)


def studies_folder(project: Project) -> Path:
    return Store(project).root / "studies"


def keep_study(project: Project, plan: Plan, trials: Sequence[Trial], results: Path) -> Study:
    """Store the study with a copy of its report, unless it is there already."""
    study = Study(
        id=digest(plan.model_dump(mode="json"), sorted(map(trial_key, trials))),
        plan=plan,
        trials=tuple(trial.id for trial in trials),
        reported=datetime.now(UTC).isoformat(),
        git_commit=git_commit(project),
        dvc_experiment=dvc_experiment(),
    )
    folder = studies_folder(project) / study.id
    if not folder.exists():
        _write(study, results, folder)
    return Study.model_validate_json((folder / "study.json").read_bytes())


def _write(study: Study, results: Path, folder: Path) -> None:
    draft = folder.with_name(f".{uuid4().hex}")
    draft.mkdir(parents=True)
    try:
        for name in REPORT:
            if (results / name).is_dir():
                shutil.copytree(results / name, draft / name)
            elif (results / name).exists():
                shutil.copyfile(results / name, draft / name)
        write_atomically(draft / "study.json", study.model_dump_json(indent=1))
        draft.rename(folder)
    except OSError:
        if not folder.exists():  # otherwise another process stored the same study first
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def stored_studies(project: Project) -> list[Study]:
    """Oldest first."""
    studies = []
    for folder in studies_folder(project).glob("[!.]*"):
        try:
            studies.append(Study.model_validate_json((folder / "study.json").read_bytes()))
        except (OSError, ValidationError):
            log.warning("%s is damaged or from a later release: it is left alone and not used.", folder)
    return sorted(studies, key=lambda study: study.reported)
