"""Runs one job under torchrun, and watches it from outside."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from windtunnel.config.environment import PACKAGE, child_environment, die_with_parent
from windtunnel.config.outcome import Epoch
from windtunnel.config.project import Project
from windtunnel.measure import nvml
from windtunnel.measure.probe import usable_cores
from windtunnel.measure.sample import Sample
from windtunnel.measure.sensors import Sensors
from windtunnel.training.job import EVENTS, JOB, OUTCOME, Event, Failure, Job

LOG = "log.txt"
POLL_SECONDS = 0.25


@dataclass
class Launch:
    sensors: Sensors
    seconds: float = 0.0
    other_cores: float = 0.0  # kept busy by other programs, on average
    epochs: list[Epoch] = field(default_factory=list)
    outcome: str | None = None  # JSON; its type depends on the task
    failure: Failure | None = None


def launch(job: Job, folder: Path, project: Project, tell: Callable[[Event | Sample], None]) -> Launch:
    """`folder` is empty, and gets the log and the weights or the trace."""
    with nvml.visible_cards() as cards, (folder / LOG).open("wb") as log:
        run = Launch(Sensors(cards if job.config.launch.device == "cuda" else []))
        (folder / JOB).write_text(job.model_copy(update={"launched": run.sensors.began}).model_dump_json())
        (folder / EVENTS).touch()
        process = subprocess.Popen(
            _command(job, folder),
            cwd=project.folder,
            env=_environment(job, folder, project),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C goes to this process alone, which then ends all of them
            preexec_fn=die_with_parent,
        )
        try:
            _watch(process, folder, run, tell)
        except BaseException:
            _kill(process)
            raise
    if process.returncode:
        run.failure = _first_failure(folder)
    elif job.task != "rehearse":
        run.outcome = (folder / OUTCOME).read_text()
    return run


def _command(job: Job, folder: Path) -> list[str]:
    # Forked ranks need not import torch again, which saves two seconds a trial. But torchrun must not have
    # started CUDA, and it can count MIG instances in no other way.
    can_fork = sys.platform == "linux" and "MIG-" not in os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return [
        *(sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        f"--nproc-per-node={job.config.launch.processes}",
        "--monitor-interval=0.02",  # the default would round every total up to a tenth of a second
        f"--log-dir={folder / 'scratch' / 'torchrun'}",
        f"--start-method={'fork' if can_fork else 'spawn'}",
        *("--run-path", str(PACKAGE / "training" / "worker.py"), str(folder)),
    ]


def _environment(job: Job, folder: Path, project: Project) -> dict[str, str]:
    config = job.config
    # torchrun would give one process every core and several processes one each, which would skew a comparison.
    share = max(1, usable_cores() // config.launch.processes)
    warm = config.train.compile_cache == "warm"
    cache = project.state / "cache" / "compiled" if warm else folder / "scratch"
    own = {
        "OMP_NUM_THREADS": str(share if config.launch.device == "cpu" else min(share, 4)),
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # lets torchrun count the cards without starting CUDA
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "TRITON_CACHE_DIR": str(cache / "triton"),
    }
    if config.train.deterministic:
        own["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    environment = child_environment() | own
    environment.pop("MKL_NUM_THREADS", None)  # PyTorch prefers it to OMP_NUM_THREADS
    return environment


def _watch(process: subprocess.Popen[bytes], folder: Path, run: Launch, tell: Callable[[Event | Sample], None]) -> None:
    def wait() -> None:
        process.wait()
        run.seconds = time.monotonic() - run.sensors.began  # here, so that polling adds nothing to the total

    waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    told, unfinished = 0.0, ""
    with (folder / EVENTS).open() as events:
        running = True
        while running:
            waiter.join(POLL_SECONDS)
            running = waiter.is_alive()
            sample = run.sensors.read()
            if sample.elapsed - told >= 1:
                told = sample.elapsed
                tell(sample)
            *lines, unfinished = (unfinished + events.read()).split("\n")
            for event in map(Event.model_validate_json, lines):
                tell(_note(event, run))
    run.other_cores = run.sensors.cores_used_by_others()


def _note(event: Event, run: Launch) -> Event:
    if event.cards is not None:
        run.sensors.keep_to(event.cards)
    if event.epoch is None:
        return event
    run.sensors.read()  # the epoch may have ended since the last reading
    run.epochs.append(event.epoch.model_copy(update={"energy_joules": run.sensors.energy_until(event.epoch.elapsed)}))
    return Event(epoch=run.epochs[-1])


def _kill(process: subprocess.Popen[bytes]) -> None:
    """torchrun puts each rank in a session of its own, so no one signal reaches them all."""
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for member in family:
        with contextlib.suppress(ProcessLookupError):
            os.kill(member.pid, signal.SIGKILL)
    process.wait()


def _first_failure(folder: Path) -> Failure:
    log = (folder / LOG).read_text(errors="replace")
    # A killed rank leaves no word, and its peers only complain of a closed connection.
    if killed := re.search(r"failed \(exitcode: -(\d+)\) local_rank: (\d+)", log):
        number = int(killed[1])
        name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
        hint = " If nobody ended it, the host ran out of memory: lower train.batch_size." if name == "SIGKILL" else ""
        return Failure(status="failed", error=f"Rank {killed[2]} was killed by {name}.{hint}")
    failures = [Failure.model_validate_json(path.read_bytes()) for path in folder.glob("failure-*.json")]
    if failures:
        return min(failures, key=lambda failure: failure.at)
    exited = re.search(r"failed \(exitcode: (\d+)\) local_rank: (\d+)", log)
    last_line = log.strip().rpartition("\n")[2][:300]
    cause = f"Rank {exited[2]} exited with status {exited[1]}." if exited else f"torchrun failed. {last_line}"
    return Failure(status="failed", error=cause)
