import os
import shutil

import pytest

from windtunnel.config.project import Project
from windtunnel.tracking.destination import Destination


@pytest.fixture(autouse=True)
def _own_environment():
    """Connecting sets MLflow's defaults in the environment, which other tests must not inherit."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schema")
    destination = Destination(Project(folder, folder))
    destination.connect()
    return destination.database


@pytest.fixture
def project(tmp_path, empty_database):
    """With MLflow's schema in place, because creating it takes seconds."""
    home = tmp_path / "my prøject #1 (100%41)"
    project = Project(home, home)
    (project.state / "mlflow").mkdir(parents=True)
    shutil.copy(empty_database, project.state / "mlflow")
    return project
