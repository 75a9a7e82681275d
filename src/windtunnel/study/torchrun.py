"""Starts and ends a job's processes, and finds out why they failed."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from windtunnel.config.environment import PACKAGE, child_environment, die_with_parent
from windtunnel.config.project import Project
from windtunnel.measure.probe import usable_cores
from windtunnel.training.job import Failure, Job

LOG = "log.txt"


@contextlib.contextmanager
def started(job: Job, folder: Path, project: Project) -> Iterator[subprocess.Popen[bytes]]:
    """Gives this machine's torchrun. Whatever still runs when the block ends is killed."""
    with (folder / LOG).open("wb") as log:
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
        yield process
    finally:
        if process.returncode is None:
            _kill(process)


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


def first_failure(folder: Path) -> Failure:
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
