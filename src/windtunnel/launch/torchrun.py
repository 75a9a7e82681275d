"""Starts and ends torchrun on every node of a launch, and finds out from its log why it failed.

`monitor` calls `started` on the first node, and `nodes.follower` calls `running_here` on each of the others.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil
from pydantic import TypeAdapter

from windtunnel.launch import first_all_reduce
from windtunnel.launch.job import Failure, Program
from windtunnel.launch.nodes.leader import Follower, Followers
from windtunnel.launch.nodes.protocol import Place
from windtunnel.measure.gpu_choice import chosen_gpus_environment
from windtunnel.measure.probe import usable_cores
from windtunnel.system.environment import PACKAGE, bytecode_environment, child_environment, die_with_parent
from windtunnel.system.interrupts import defer_signals
from windtunnel.system.network import LOOPBACK, is_loopback, on_loopback
from windtunnel.system.project import Project
from windtunnel.system.redaction import copy_hiding

LOG = "log.txt"
ONLY_NODE = Place(number=0, address=LOOPBACK, port=0, neighbours=1)  # port 0 stands for any free one
_OTHER_NODES_FAILURES = "other-nodes.json"
_DUMP_SECONDS = 0.5  # for the ranks to write their stacks
_REPORT_SECONDS = 2.0  # in which a node may report its own failure, which could be the cause of another's
_BEFORE_ALL = -1.0  # as a time: when a node is lost, every other failure follows from that
_FAILURES = TypeAdapter(list[Failure])
_FAILED_RANK = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")
# Errors that only follow from another rank's end.
_SECONDARY_ERROR = re.compile(r"by peer|Broken pipe|remote process exited|DistNetworkError")
Process = subprocess.Popen[bytes]


@contextlib.contextmanager
def started(program: Program, folder: Path, project: Project, followers: Followers | None = None) -> Iterator[Process]:
    """Start the program on all its nodes, and yield this node's torchrun. What still runs at the end is killed."""
    if program.launch.nodes == 1:
        with running_here(program, folder, project) as process:
            yield process
        return
    assert followers is not None, "a launch on several nodes needs the followers from `Reservation.acquire`"
    places = followers.places(program)
    try:
        with (
            running_here(program, folder, project, places[0], followers.interface()) as process,
            followers.running(
                program,
                places,
                on_failure=lambda: end(process, _REPORT_SECONDS),
                patience=lambda: 0 if process.returncode is None else _REPORT_SECONDS,
            ),
        ):
            yield process
    finally:
        _save_followers_reports(followers.members[: len(places) - 1], folder)


@contextlib.contextmanager
def running_here(
    program: Program, folder: Path, project: Project, place: Place = ONLY_NODE, interface: str | None = None
) -> Iterator[Process]:
    """Start this node's torchrun. `interface` is the network interface through which it reaches the other nodes."""
    environment = _environment(program, folder, project, place.neighbours)
    if is_loopback(place.address):
        environment = on_loopback(environment)
    elif interface is not None:  # gloo would go by the host's name, which Debian resolves to the loopback
        environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    with contextlib.ExitStack() as ending:
        with (folder / LOG).open("wb") as log, defer_signals():
            process = subprocess.Popen(
                _command(program, folder, place, environment),
                cwd=project.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C goes to this process alone, which then ends all of them
                preexec_fn=_leave_signals_to_parent,
            )
            ending.callback(_hide_secrets, folder / LOG)
            ending.callback(end, process)
        yield process


def _hide_secrets(log: Path) -> None:
    """Remove secrets that the model or NCCL printed. If the disk is too full for a clean copy, empty the log."""
    try:
        copy_hiding(log, log)
    except OSError:
        log.write_bytes(b"")


def _leave_signals_to_parent() -> None:
    die_with_parent()
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm may warn every process of the job's end


def _command(program: Program, folder: Path, place: Place, environment: Mapping[str, str]) -> list[str]:
    torchrun = command(program.launch.processes, program.launch.nodes, place, folder, environment)
    return [*torchrun, str(PACKAGE / program.script), str(folder), program.launch.device]


def command(processes: int, nodes: int, place: Place, folder: Path, environment: Mapping[str, str]) -> list[str]:
    """Return torchrun's command line, which a script and its arguments must follow."""
    # Forked ranks need not import torch again, which saves two seconds a trial. But torchrun must not have
    # started CUDA, and it can count MIG instances in no other way.
    can_fork = sys.platform == "linux" and "MIG-" not in environment.get("CUDA_VISIBLE_DEVICES", "")
    host = f"[{place.address}]" if ":" in place.address else place.address
    return [
        *(sys.executable, "-m", "windtunnel.launch.start"),
        # The static rendezvous exchanges JSON where the dynamic one unpickles, and it lets us number the nodes.
        *("--rdzv-backend=static", f"--rdzv-endpoint={host}:{place.port}"),
        *(f"--nnodes={nodes}", f"--node-rank={place.number}", f"--nproc-per-node={processes}"),
        "--monitor-interval=0.02",  # the default would round every total up to a tenth of a second
        f"--log-dir={folder / 'scratch' / 'torchrun'}",
        f"--start-method={'fork' if can_fork else 'spawn'}",
        "--run-path",
    ]


def cache_environment(compile_cache: Path, kernel_cache: Path | None = None) -> dict[str, str]:
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(compile_cache / "inductor"),
        "TRITON_CACHE_DIR": str(kernel_cache or compile_cache / "triton"),
    }


def _environment(program: Program, folder: Path, project: Project, neighbours: int) -> dict[str, str]:
    # torchrun would give one process every core and several processes one each, which would skew a comparison.
    threads = max(1, usable_cores() // (program.launch.processes * neighbours))
    on_gpu = program.launch.device == "cuda"
    own = {"OMP_NUM_THREADS": str(min(threads, 4) if on_gpu else threads)}
    own |= cache_environment(program.compile_cache or folder / "scratch", program.kernel_cache)
    if on_gpu:
        own |= chosen_gpus_environment()
    environment = child_environment() | bytecode_environment(project) | own | program.environment
    environment.pop("MKL_NUM_THREADS", None)  # PyTorch prefers it to OMP_NUM_THREADS
    return environment


def end(process: Process, patience: float = 0.0) -> None:
    """Kill torchrun and its ranks, unless it ends within `patience` seconds."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(patience)
    if process.returncode is not None:
        return
    descendants: list[psutil.Process] = []
    with contextlib.suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in descendants:  # each rank has a session of its own, so no single signal reaches them all
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.pid, signal.SIGKILL)
    process.wait()


def dump_stacks(process: Process) -> None:
    """Have each rank write its Python stack to the log, which shows where a launch hangs."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for rank in psutil.Process(process.pid).children():
            rank.send_signal(signal.SIGUSR1)
    time.sleep(_DUMP_SECONDS)


def _save_followers_reports(followers: Sequence[Follower], folder: Path) -> None:
    """Append the other nodes' logs to this node's, and save their failures for `first_failure`."""
    failures: list[Failure] = []
    with (folder / LOG).open("a", encoding="utf-8") as log:
        for number, follower in enumerate(followers, 1):
            name = f"Node {number} ({follower.node.host})"
            print(f"\n==== {name} ====", file=log)
            if follower.ended is None:
                lost = (
                    f"{name} was lost: it stopped, or the network to it failed. "
                    "Run `windtunnel join` there, and this command again."
                )
                print(lost, file=log)
                failures.append(Failure(status="failed", error=lost, at=_BEFORE_ALL))
                continue
            print(follower.ended.log, file=log)
            for failure in follower.ended.failures:
                failures.append(failure.model_copy(update={"error": f"{name}: {failure.error}"}))
    (folder / _OTHER_NODES_FAILURES).write_bytes(_FAILURES.dump_json(failures))


def first_failure(folder: Path) -> Failure:
    """Return the failure that caused the others, from among all nodes' ranks."""
    log = (folder / LOG).read_text(errors="replace").partition("\n==== Node 1 (")[0]
    failures = failures_here(folder, log, first_rank=0)
    if (folder / _OTHER_NODES_FAILURES).exists():
        failures += _FAILURES.validate_json((folder / _OTHER_NODES_FAILURES).read_bytes())
    # The nodes' clocks may disagree by more than the time between a cause and the errors that follow from it.
    return min(
        failures,
        key=lambda failure: (bool(_SECONDARY_ERROR.search(failure.error)), failure.at),
        default=torchrun_failure(log),
    )


def failures_here(folder: Path, log: str, first_rank: int) -> list[Failure]:
    """Return the failures of one node's ranks, from the files that they wrote and from torchrun's log."""
    failures = [Failure.model_validate_json(path.read_bytes()) for path in folder.glob("failure-*.json")]
    ended = [(first_rank + int(local_rank), int(status)) for status, local_rank in _FAILED_RANK.findall(log)]
    # A killed rank writes no failure, and its peers only report a closed connection.
    if ended and ended[0][1] < 0:
        return [_unreported_failure(*ended[0])]
    if all(_SECONDARY_ERROR.search(failure.error) for failure in failures):
        for rank, status in ended:
            if not (folder / f"failure-{rank}.json").exists():
                return [_unreported_failure(rank, status)]
    return failures


def _unreported_failure(rank: int, status: int) -> Failure:
    if status > 0:
        return Failure(status="failed", error=f"Rank {rank} exited with status {status}.")
    if -status == first_all_reduce.TIMEOUT_SIGNAL:
        return Failure(status="failed", error=first_all_reduce.FAILED)
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    hint = " If nobody ended it, the host ran out of memory: lower train.batch_size." if name == "SIGKILL" else ""
    return Failure(status="failed", error=f"Rank {rank} was killed by {name}.{hint}")


def torchrun_failure(log: str) -> Failure:
    """Describe a failure of torchrun itself, for when no rank has failed."""
    last_line = log.strip().rpartition("\n")[2][:300]
    return Failure(status="failed", error=f"torchrun failed. {last_line}")
