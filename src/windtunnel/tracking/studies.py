"""The store's record of each reported study, from which its MLflow run can be rebuilt."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

from pydantic import ValidationError

from windtunnel.config.files import write_atomically
from windtunnel.config.project import Project
from windtunnel.config.resolved import Channels, Frozen
from windtunnel.data.stored import INFO, DatasetInfo
from windtunnel.study.origin import dvc_experiment, git_commit
from windtunnel.study.plan import Plan
from windtunnel.study.record import Trial
from windtunnel.study.store import Store, warn_of_damage

REPORT = ("report.html", "report.md", "figures", "summary.json", "metrics.json", "trials.csv", "claims.json")


class Images(Frozen):
    """What a model needs to know of its data set, which may be gone when the model is logged."""

    classes: tuple[str, ...]
    size: int
    mean: Channels
    std: Channels


class Study(Frozen):
    format: Literal[1] = 1
    id: str  # a hash of the plan and the trials: its folder, which also holds the report
    plan: Plan
    trials: tuple[str, ...]  # their ids in the store
    reported: str  # ISO 8601, UTC
    git_commit: str | None
    dvc_experiment: str | None
    images: dict[str, Images] = {}  # by the trials' data_digest


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def trial_key(trial: Trial) -> str:
    """Unique on a shared server too, where two projects can hold the same id."""
    return digest(trial.id, trial.origin.started, trial.origin.sitting)


def measurement_key(trial: Trial) -> str:
    """The same under any measurement number, which a merge may change."""
    origin = trial.origin
    return digest(trial.id.rpartition("-")[0], origin.started, origin.sitting, trial.seconds.total, trial.accuracy)


def study_id(plan: Plan, trials: Sequence[Trial]) -> str:
    return digest(plan.model_dump(mode="json"), sorted(map(trial_key, trials)))


def images_of(project: Project) -> dict[str, Images]:
    """Of the data sets that are here, by digest. Nothing is downloaded or imported."""
    found = {}
    for path in (project.state / "data").glob(f"[!.]*/{INFO}"):
        with suppress(OSError, ValidationError):
            info = DatasetInfo.model_validate_json(path.read_bytes())
            found[info.digest] = Images(classes=info.classes, size=info.size, mean=info.mean, std=info.std)
    return found


def studies_folder(project: Project) -> Path:
    return Store(project).root / "studies"


def keep_study(project: Project, plan: Plan, trials: Sequence[Trial], results: Path) -> Study:
    """Store the study with a copy of its report, unless it is there already."""
    digests = {trial.data_digest for trial in trials}
    study = Study(
        id=study_id(plan, trials),
        plan=plan,
        trials=tuple(trial.id for trial in trials),
        reported=datetime.now(UTC).isoformat(),
        git_commit=git_commit(project),
        dvc_experiment=dvc_experiment(),
        images={name: images for name, images in images_of(project).items() if name in digests},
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
            warn_of_damage(folder)
    return sorted(studies, key=lambda study: study.reported)
