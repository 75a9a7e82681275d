import pytest
from tracking.bench import artifact, batch_trial, files_of, runs_of, track

from windtunnel.cli.clean import clean
from windtunnel.config.errors import WindtunnelError
from windtunnel.config.project import Project
from windtunnel.study.sitting import sole_use
from windtunnel.study.space import KINDS, usage
from windtunnel.tracking.sync import sync

FILES = {
    "weights": ["store/trials/aa-1/model.safetensors"],
    "checkpoints": ["store/checkpoints/aa/state.pt", "store/work/log.txt"],
    "traces": ["store/profiles/aa-1/trace.json.gz"],
    "data": ["data/digits-1/train-images.npy", "data/.draft/half.npy"],
    "caches": ["cache/compiled/kernel.so"],
    "artifacts": ["mlflow/artifacts/models/m-1/artifacts/MLmodel"],
    "rest": [
        "store/trials/aa-1/trial.json",
        "store/trials/aa-1/log.txt",
        "store/profiles/aa-1/profile.json",
        "store/studies/bb/report.html",
        "mlflow/mlflow.db",
    ],
}


@pytest.fixture
def filled(tmp_path, monkeypatch):
    """With a link from the data to a folder of the user's."""
    project = Project(tmp_path, tmp_path)
    for path in (tmp_path / "photos/cat.png", *(project.state / name for names in FILES.values() for name in names)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(100_000))
    (project.state / "data" / "link").symlink_to(tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    return project


def kept(project):
    return {kind for kind, names in FILES.items() if all((project.state / name).exists() for name in names)}


def test_without_a_flag_it_only_counts(filled, capsys):
    before = files_of(filled.home)
    clean()
    assert files_of(filled.home) == before
    assert usage(filled) == pytest.approx({kind: 100_000 * len(names) for kind, names in FILES.items()}, abs=500)
    said = capsys.readouterr().out
    assert "holds 1.3 MB" in said
    assert "200.0 kB  --checkpoints" in said


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_named_kind_is_freed(filled, kind):
    clean(**{kind: True})
    assert kept(filled) == FILES.keys() - {kind}
    assert usage(filled)[kind] == 0
    assert (filled.home / "photos/cat.png").exists()


def test_nothing_is_removed_beside_a_running_study(filled):
    with sole_use(filled):
        clean()
        with pytest.raises(WindtunnelError, match="A study is running"):
            clean(**dict.fromkeys(KINDS, True))
    assert kept(filled) == FILES.keys()


def test_outside_a_project_nothing_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clean(weights=True)
    assert list(tmp_path.iterdir()) == []


def test_sync_restores_the_artifacts(project, monkeypatch):
    track(project, batch_trial())
    monkeypatch.chdir(project.home)
    clean(artifacts=True)
    assert files_of(project.state / "mlflow" / "artifacts") == {}
    sync(project)
    (run,) = runs_of(project)
    assert artifact(project, run, "log.txt") == "log of 400000-1"
