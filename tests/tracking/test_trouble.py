import socket
import sqlite3
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from builders import make_plan, make_variant
from hypothesis import given
from hypothesis import strategies as st
from tracking.bench import batch_trial, free_port, python, runs_of, start, store, track, write_results

from windtunnel.config.errors import WindtunnelError
from windtunnel.config.params import Params
from windtunnel.config.project import Project
from windtunnel.tracking import tracker as tracker_module
from windtunnel.tracking.destination import Destination
from windtunnel.tracking.sync import sync
from windtunnel.tracking.tracker import Tracker


def notices(caplog):
    return [r.message for r in caplog.records if r.name.startswith("windtunnel") and r.levelname == "WARNING"]


def statuses(project):
    return {run.data.params["train.batch_size"]: run.info.status for run in runs_of(project)}


def test_four_first_runs_at_once_are_all_tracked(tmp_path):
    project = Project(tmp_path, tmp_path)
    store(project, batch_trial(8))
    code = """
import mlflow; print("ready"); input()
with Tracker(project, Params()) as tracker:
    tracker.trial_reused(batch_trial(8))
    start(tracker, batch_trial({0}))
    tracker.trial_ended(store(project, batch_trial({0})))
"""
    with ExitStack() as stack:
        children = [stack.enter_context(python(project, code.format(size))) for size in (16, 32, 64, 128)]
        assert [child.stdout.readline() for child in children] == ["ready\n"] * 4
        for child in children:
            print(file=child.stdin, flush=True)
        assert [child.communicate(timeout=300)[0] for child in children] == [""] * 4
    assert [run.info.status for run in runs_of(project)] == ["FINISHED"] * 5


def test_runs_of_a_killed_process_are_closed_but_not_while_it_lives(project):
    code = """
trackers = [Tracker(project, Params()).__enter__() for _ in range(2)]
for tracker, size in zip(trackers, (16, 32)):
    start(tracker, batch_trial(size))
    tracker.trial_reused(store(project, batch_trial(size + 1)))  # waits for the run to be open
store(project, batch_trial(32))
print("running"); input()
"""
    with python(project, code) as child:
        assert child.stdout.readline() == "running\n"
        sync(project)
        assert statuses(project) == {"16": "RUNNING", "17": "FINISHED", "32": "RUNNING", "33": "FINISHED"}
        child.kill()
    track(project)
    assert statuses(project) == {"16": "KILLED", "17": "FINISHED", "32": "FINISHED", "33": "FINISHED"}
    assert len(runs_of(project)) == 4
    assert list((project.state / "mlflow" / "writers").iterdir()) == []


def test_a_colleagues_running_run_is_left_alone(project, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Destination(project).uri)
    with Tracker(Project(tmp_path, tmp_path), Params()) as tracker:
        start(tracker, batch_trial(16))
        tracker.trial_reused(batch_trial(32))
        sync(project)
        assert statuses(project)["16"] == "RUNNING"


@pytest.fixture(params=["refuses", "hangs", "is broken"])
def bad_server(request, monkeypatch):
    """Its port, and the requests that it has answered."""
    requests = []

    class Broken(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(503)

    if request.param == "refuses":
        yield free_port(), requests
    elif request.param == "hangs":
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        with socket.create_server(("127.0.0.1", 0)) as silent:
            yield silent.getsockname()[1], requests
    else:
        with HTTPServer(("127.0.0.1", 0), Broken) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield server.server_port, requests
            server.shutdown()


def test_a_bad_server_costs_one_notice_and_no_password(project, bad_server, monkeypatch, caplog, capfd):
    port, requests = bad_server
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ada:hunter%402@127.0.0.1:{port}")
    caplog.set_level("DEBUG")
    track(project, batch_trial(16), batch_trial(32))
    (notice,) = notices(caplog)
    assert f"http://127.0.0.1:{port}" in notice
    assert "windtunnel sync" in notice
    assert len(requests) <= 2
    with pytest.raises(WindtunnelError, match="MLFLOW_TRACKING_URI") as raised:
        sync(project)
    files = b"".join(path.read_bytes() for path in project.home.rglob("*") if path.is_file())
    assert b"hunter" not in files
    assert "hunter" not in caplog.text + str(raised.value) + "".join(capfd.readouterr())


def test_sync_catches_up_on_a_study_that_was_never_tracked(project, tmp_path, monkeypatch):
    with monkeypatch.context() as down:
        down.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
        track(project, batch_trial())
        plan = make_plan([make_variant("tuned")])
        Tracker(project, Params()).log_study(plan, [batch_trial()], write_results(tmp_path / "results"))
    assert runs_of(project) == []
    sync(project)
    assert (len(runs_of(project)), len(runs_of(project, kind="study"))) == (1, 1)


def test_a_stuck_database_does_not_hold_up_training(project, monkeypatch, caplog):
    first, second = batch_trial(16), batch_trial(32)
    with (
        Tracker(project, Params()) as tracker,
        closing(sqlite3.connect(Destination(project).database)) as other,
    ):
        monkeypatch.setattr(tracker_module, "PATIENCE_SECONDS", 0.2)
        other.execute("BEGIN EXCLUSIVE")
        for trial in (first, second):
            start(tracker, trial)
            tracker.trial_ended(store(project, trial))
    (notice,) = notices(caplog)
    assert "took too long" in notice
    for thread in threading.enumerate():
        if thread.name == "mlflow":
            thread.join(60)
    sync(project)
    assert [run.info.status for run in runs_of(project)] == ["FINISHED"] * 2


def test_a_damaged_database_is_named_with_its_remedy(project, caplog):
    Destination(project).database.write_bytes(b"not a database" * 100)
    track(project, batch_trial())
    (notice,) = notices(caplog)
    assert "not a database" in notice
    with pytest.raises(WindtunnelError, match=r"not a database.*delete .*mlflow"):
        sync(project)


@given(st.sampled_from(["https://", "postgresql+psycopg://", ""]), st.text("@:/?#% x"))
def test_no_password_is_printed_whatever_it_holds(tmp_path_factory, scheme, symbols):
    uri = f"{scheme}ada:SECRET{symbols}SECRET@example.invalid:5000/runs?token=SECRET"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        destination = Destination(Project(tmp_path_factory.getbasetemp(), tmp_path_factory.getbasetemp()))
    assert str(destination) == f"{scheme}example.invalid:5000/runs"
    assert "SECRET" not in destination.explain(ValueError(f"can't parse {uri[8:30]}"))
