"""`windtunnel sync` brings MLflow up to date with the store, and can merge another store into it first."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from windtunnel.pipeline.out_folder import publish_if_dvc_changed
from windtunnel.system.project import Project

log = logging.getLogger(__name__)
KINDS = ("trials", "profiles", "studies")
REMARKS = {
    "renumbered": "Records whose id was taken, which got the next measurement number",
    "files": "Files added to records that were here already",
    "attempts": "Measurements from which `auto` chose the trials' switches",
    "skipped": "Skipped, as named above",
}


def sync(
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="DIR", help="First merge this project, store or results folder into the store."),
    ] = None,
) -> None:
    """Log to MLflow the stored trials, studies and best models that it lacks."""
    from windtunnel.pipeline.tracking import sync

    project = Project.here()
    if source is not None:
        publish_if_dvc_changed(project, source)
        _merge(project, source)
    sync(project)


def _merge(project: Project, source: Path) -> None:
    from windtunnel.study.store.merge import merge

    counts = merge(project, source)
    log.info("Merged from %s: trials %d, profiles %d, studies %d.", source, *(counts[kind] for kind in KINDS))
    for name, meaning in REMARKS.items():
        if counts[name]:
            log.info("%s: %d.", meaning, counts[name])
