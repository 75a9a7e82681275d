import subprocess
import sys
from types import SimpleNamespace

import pytest
from pytest import approx

from windtunnel.measure import host_load
from windtunnel.measure.host_load import HostLoad


@pytest.fixture
def host(monkeypatch):
    """The seconds so far: on the clock, of the one core, of our ended children and of a running one."""
    host = SimpleNamespace(clock=0.0, busy=50.0, ended=3.0, running=0.0)
    child = SimpleNamespace(cpu_times=lambda: (host.running, 0, 0, 0, 0))
    monkeypatch.setattr(host_load, "allowed_cpus", lambda: {0})
    monkeypatch.setattr(host_load, "time", SimpleNamespace(monotonic=lambda: host.clock))
    monkeypatch.setattr(host_load, "os", SimpleNamespace(times=lambda: (1, 0, host.ended, 0, 0)))
    psutil = SimpleNamespace(
        cpu_times=lambda percpu: [SimpleNamespace(user=host.busy, nice=0, system=0)],
        Process=lambda: SimpleNamespace(children=lambda recursive: [child]),
        Error=OSError,
    )
    monkeypatch.setattr(host_load, "psutil", psutil)
    return host


def test_the_trials_own_cpu_time_does_not_make_the_host_busy(host):
    load = HostLoad()
    vars(host).update(clock=10.0, busy=59.0, ended=10.0)
    assert load.other_cores() == approx(0.2)


@pytest.mark.parametrize("others", [0.0, 0.3])
def test_nor_does_that_of_a_worker_that_nobody_waits_for(host, others):
    load = HostLoad()
    for second in range(1, 11):
        worked = 0.7 * min(second, 8.5)  # it then ends, and no process has that time
        vars(host).update(clock=second, busy=50 + worked + others * second, running=worked if second < 9 else 0)
        load.update()
    assert load.other_cores() == approx(others, abs=1e-9)


def test_other_programs_are_still_seen_after_such_a_worker_has_ended(host):
    load = HostLoad()
    for clock, busy, running in [(1, 51, 1), (2, 51, 0), (3, 52, 0), (4, 53, 0), (5, 54, 0)]:
        vars(host).update(clock=clock, busy=busy, running=running)
        load.update()
    assert load.other_cores() == approx(3 / 4)


@pytest.mark.slow
def test_a_running_grandchilds_time_is_our_own():
    work = "import time\nwhile time.process_time() < 0.5: pass\nprint(flush=True)\ninput()"
    before = host_load._count()
    command = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, work]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        during = host_load._count()
        shell.communicate(b"\n")
    assert during.own_seconds - before.own_seconds >= 0.45
