"""The commands that deal with MLflow."""

from typing import Annotated

import typer

from windtunnel.config.project import Project


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port, on 127.0.0.1.")] = 5000,
) -> None:
    """Open MLflow's UI on this project's runs, for this machine only."""
    from windtunnel.tracking.ui import serve

    serve(Project.here(), port)


def sync() -> None:
    """Give MLflow every stored trial and study that it lacks."""
    from windtunnel.tracking.sync import sync

    sync(Project.here())
