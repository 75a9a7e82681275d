"""Logging a study's best model, once."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from pydantic import ValidationError

from windtunnel.study.plan import Plan
from windtunnel.study.record import Trial
from windtunnel.study.verdicts.summary import Summary
from windtunnel.tracking import content
from windtunnel.tracking.bundle import EXPORT_SECONDS, NoModel, write_bundle
from windtunnel.tracking.logbook import Logbook
from windtunnel.tracking.studies import Study, images_of, studies_folder

if TYPE_CHECKING:
    from mlflow.entities import LoggedModel

URI_TAG = "model_uri"
NAME = "model"


def best_trial(plan: Plan, summary: Summary, trials: Sequence[Trial]) -> Trial | None:
    """The first seed: taking the most accurate one would make its test accuracy too good."""
    lost = {variant.name for variant in summary.variants if variant.accuracy_verdict == "lost"}
    own = None if plan.own in lost else plan.own
    flat = {variant.name for variant in summary.variants if variant.not_learned}
    preferred = (summary.best, own, plan.reference, *(variant.name for variant in plan.variants))
    for name in sorted(preferred, key=lambda name: name in flat):
        if finished := [trial for trial in trials if trial.variant == name and trial.status == "ok"]:
            return min(finished, key=lambda trial: trial.seed)
    return None


def log_model(book: Logbook, study: Study, study_run: str, trials: Sequence[Trial]) -> str | None:
    """The model's URI, if it was logged now. Raises NoModel if the store can't give it."""
    trials = [trial for trial in trials if trial.status == "ok" and not content.is_timing_only(trial)]
    if not trials or not study.plan.params.tracking.log_model or study_run in book.deleted:
        return None
    trial = best_trial(study.plan, _summary(book, study), trials)
    if trial is None or (run := book.log_trial(trial)) in book.deleted:
        return None
    with FileLock(book.destination.folder / "model.lock", timeout=EXPORT_SECONDS):
        uri = book.client.get_run(run).data.tags.get(URI_TAG)
        model = _find(book, run)
        # With a URI and no model, the user deleted it.
        if fresh := uri is None or (model is not None and _lost_its_files(book, model)):
            with _scratch(book) as scratch:
                images = study.images.get(trial.data_digest) or images_of(book.project).get(trial.data_digest)
                folder = write_bundle(trial, images, book.project, scratch)
                uri = _publish(book, model or _create(book, run, trial), run, folder)
    if book.client.get_run(study_run).data.tags.get(URI_TAG) != uri:
        book.client.set_tag(study_run, URI_TAG, uri, synchronous=True)
    return uri if fresh else None


def _summary(book: Logbook, study: Study) -> Summary:
    path = studies_folder(book.project) / study.id / "summary.json"
    try:
        return Summary.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        raise NoModel(f"{path}, which names the best variant, is missing or damaged.") from None


def _find(book: Logbook, run: str) -> "LoggedModel | None":
    """Also one that an interrupted process left unfinished."""
    found = book.client.search_logged_models([book.experiment], f"source_run_id = '{run}' AND name = '{NAME}'")
    return found[0] if found else None


def _own_folder(book: Logbook, model: "LoggedModel") -> Path:
    return book.destination.artifacts / "models" / str(model.model_id) / "artifacts"


def _lost_its_files(book: Logbook, model: "LoggedModel") -> bool:
    return book.destination.embedded and not (_own_folder(book, model) / "MLmodel").exists()


@contextmanager
def _scratch(book: Logbook) -> Iterator[Path]:
    folder = book.destination.folder / "draft"
    shutil.rmtree(folder, ignore_errors=True)  # a killed process leaves one
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _create(book: Logbook, run: str, trial: Trial) -> "LoggedModel":
    heading = content.trial_heading(trial)
    tags = {key: heading.tags[key] for key in (content.TRIAL_ID, "study", "variant", "seed")}
    return book.client.create_logged_model(book.experiment, NAME, run, tags, heading.params)


def _publish(book: Logbook, model: "LoggedModel", run: str, folder: Path) -> str:
    """The run's tag is set last, so a tagged run has a whole model."""
    from mlflow.entities import LoggedModelOutput

    client, uri = book.client, f"models:/{model.model_id}"
    if book.destination.embedded:  # as a run's artifacts: not by the stored path
        target = _own_folder(book, model)
        shutil.rmtree(target, ignore_errors=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder, target)
    else:
        client.log_model_artifacts(model.model_id, str(folder))
    client.finalize_logged_model(model.model_id, "READY")
    outputs = client.get_run(run).outputs
    if not (outputs and outputs.model_outputs):
        client.log_outputs(run, [LoggedModelOutput(model.model_id, step=0)])
    client.set_tag(run, URI_TAG, uri, synchronous=True)
    return uri
