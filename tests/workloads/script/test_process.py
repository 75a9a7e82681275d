import os
import signal
import subprocess
import sys
import time
from functools import partial
from tempfile import TemporaryFile
from uuid import uuid4

import fake_nvml
import psutil
import pynvml
import pytest

from windtunnel.workloads.script import process
from windtunnel.workloads.script.output import Output
from windtunnel.workloads.script.process import RUN_VARIABLE, Watch, run_process

pytestmark = pytest.mark.slow
# One child ignores SIGTERM, one leaves the session and loses its parent, and one clears its environment.
FAMILY = """
(trap '' TERM; exec sleep 600) & echo $! >> pids
(setsid sleep 600 & echo $! >> pids)
env -i sleep 600 & echo $! >> pids
echo $$ >> pids; touch ready
"""


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.3)
    monkeypatch.setattr(process, "HELPER_SECONDS", 0.1)


def run(argv, folder, **watch):
    mark = uuid4().hex
    start = partial(subprocess.Popen, argv, cwd=folder, env=os.environ | {RUN_VARIABLE: mark})
    with TemporaryFile() as printed:
        return run_process(start, mark, printed, Watch(**watch)), Output(printed).last_lines()


def survivors(folder):
    pids = [int(pid) for pid in (folder / "pids").read_text().split()]
    assert pids
    return [pid for pid in pids if psutil.pid_exists(pid) and process._is_alive(psutil.Process(pid))]


def test_output_comes_in_a_terminals_order_and_input_is_empty(tmp_path):
    code = "import sys; print('one', sys.stdout.isatty()); print('two', file=sys.stderr); print([sys.stdin.read()])"
    finished, lines = run([sys.executable, "-S", "-c", code + "; sys.exit(7)"], tmp_path)
    assert finished.exit_status == 7 and lines == "  one True\n  two\n  ['']"


def test_a_flood_of_output_does_not_block_the_command(tmp_path):
    finished, lines = run(["seq", "400000"], tmp_path)
    assert finished.exit_status == 0 and lines.endswith("  399999\n  400000")


def test_silence_is_no_fault_and_a_long_run_only_gets_a_reminder(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(process, "REMINDER_SECONDS", 0.1)
    monkeypatch.setattr(process.log, "info", lambda text, *_: said.append(text))
    finished, _ = run(["sleep", "0.6"], tmp_path)
    assert finished.exit_status == 0 and "--timeout" in said[0]


def test_a_wrapper_that_fails_after_its_probe_has_ended_is_a_success(tmp_path):
    finished, _ = run(["sh", "-c", "touch stop; exit 1"], tmp_path, is_over=(tmp_path / "stop").exists)
    assert finished.exit_status == 0


def test_the_hosts_load_is_known_when_a_probe_is_slow_to_exit(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "HELPER_SECONDS", 30)
    monkeypatch.setattr(process.Sensors, "cores_used_by_others", lambda sensors: 3.0)
    finished, _ = run(["sleep", "0.5"], tmp_path, is_over=lambda: True)
    assert (finished.exit_status, finished.other_cores) == (0, 3.0)


def test_a_timeout_leaves_no_process_behind(tmp_path):
    finished, lines = run(["sh", "-c", FAMILY + "echo working; wait"], tmp_path, timeout=0.7)
    assert finished.exit_status is None and lines == "  working" and survivors(tmp_path) == []


def test_ctrl_c_leaves_no_process_behind(tmp_path):
    def interrupt():
        if (tmp_path / "ready").exists():
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(["sh", "-c", FAMILY + "wait"], tmp_path, is_over=interrupt)
    assert survivors(tmp_path) == []


def test_what_a_command_leaves_running_is_counted_and_ended(tmp_path):
    finished, _ = run(["sh", "-c", FAMILY], tmp_path)
    assert (finished.exit_status, finished.left_running) == (0, 3) and survivors(tmp_path) == []


def test_a_process_that_the_driver_is_still_freeing_does_not_flag_the_next_run(tmp_path, monkeypatch):
    fake_nvml.install(monkeypatch.setattr, "H100")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    lingering = iter([["ours"]] * 5)  # readings, from the first command's end on

    def processes(_):
        return next(lingering, []) if (tmp_path / "trained").exists() else []

    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", processes)
    first, _ = run(["sh", "-c", "sleep 0.1; touch trained"], tmp_path)
    second, _ = run(["true"], tmp_path)
    assert first.sensors.samples[-1].cards[0].processes == 1
    assert not second.sensors.shared_a_gpu()


def test_the_command_ends_when_windtunnel_is_killed(tmp_path):
    code = (
        "import functools, subprocess, tempfile; from windtunnel.workloads.script.process import Watch, run_process\n"
        "start = functools.partial(subprocess.Popen, ['sh', '-c', 'sleep 600 & echo $! $$ > pids; wait'])\n"
        "run_process(start, 'mark', tempfile.TemporaryFile(), Watch(is_over=lambda: print(flush=True)))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
    ) as parent:
        while parent.stdout.readline() and not (tmp_path / "pids").exists():
            pass
        parent.kill()
    while survivors(tmp_path):  # pytest's timeout ends a wait that never would
        time.sleep(0.05)
