"""Bringing MLflow up to date with the store."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from windtunnel.config.errors import WindtunnelError
from windtunnel.config.project import Project
from windtunnel.tracking.destination import Destination
from windtunnel.tracking.logbook import Logbook
from windtunnel.tracking.studies import stored_studies

log = logging.getLogger(__name__)


@contextmanager
def open_logbook(project: Project, destination: Destination) -> Iterator[Logbook]:
    """For the commands whose whole job is MLflow, so that its failure is theirs."""
    try:
        book = Logbook(project, destination)
        try:
            book.close_abandoned()
            yield book
        finally:
            book.leave()
    except Exception as error:
        remedy = destination.remedy
        if destination.embedded:
            remedy = f"If it is damaged, delete {destination.folder}: `windtunnel sync` rebuilds it."
        raise WindtunnelError(f"{destination.explain(error)} {remedy}") from None


def sync(project: Project) -> None:
    destination = Destination(project)
    with open_logbook(project, destination) as book:
        trials = {trial.id: trial for trial in book.trials.all()}
        studies = stored_studies(project)
        for trial in sorted(trials.values(), key=lambda trial: trial.origin.started):
            book.log_trial(trial)
        for study in studies:
            book.log_study(study, [trials[name] for name in study.trials if name in trials])
    log.info("In the store: trials %d, studies %d.", len(trials), len(studies))
    log.info("Runs added to MLflow at %s: %d.", destination, book.completed)
    if book.deleted:
        log.info("Runs that you deleted, which MLflow's UI can restore: %d.", len(book.deleted))
