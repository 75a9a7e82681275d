"""Runs a user's command to its end, times it, and reads the sensors meanwhile.

The command writes to a pseudo-terminal, so that it buffers its output and draws its progress bars as it does under
the user's shell. It may stay silent for any length of time. Nothing that it starts outlives it.
"""

import logging
import os
import subprocess
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO, Self

import psutil

from windtunnel.measure.gpu_choice import chosen_gpus
from windtunnel.measure.sample import Sample
from windtunnel.measure.sensors import Sensors
from windtunnel.system.errors import BadInput
from windtunnel.system.interrupts import defer_signals

log = logging.getLogger(__name__)
POLL_SECONDS = 0.25
GRACE_SECONDS = 3.0  # from SIGTERM to SIGKILL
HELPER_SECONDS = 1.0  # for processes that end just after the command, such as `tee` or a resource tracker
REMINDER_SECONDS = 600.0
TERMINAL_SIZE = (50, 400)  # wide, because tqdm cuts off the metrics that don't fit
RUN_VARIABLE = "WINDTUNNEL_RUN"  # its value marks the processes of one run, also those that leave its session
Start = Callable[..., "subprocess.Popen[bytes]"]  # `subprocess.Popen`, with the command and its environment given


@dataclass(frozen=True)
class Watch:
    """What to do while a command runs."""

    timeout: float | None = None
    is_over: Callable[[], bool] = lambda: False  # ends the command early, as a success
    on_sample: Callable[[Sample], None] = lambda sample: None  # called about once a second


@dataclass(frozen=True)
class FinishedProcess:
    exit_status: int | None  # negative for a signal; None if it was ended at its time limit
    seconds: float  # from launch to exit
    launched: float  # on the wall clock, as `time.time` gives it
    sensors: Sensors
    other_cores: float = 0.0  # kept busy by other programs, on average
    left_running: int = 0  # processes that were still there after the command's exit, and were ended


def run_process(start: Start, mark: str, output: BinaryIO, watch: Watch) -> FinishedProcess:
    """Run a command, and copy all that it prints to `output`. `mark` is its value of RUN_VARIABLE."""
    with chosen_gpus() as gpus:
        with _terminal(output) as terminal, _Running(start, mark, terminal) as running:
            sensors = Sensors(gpus)  # only now, so that setting up the isolation is not in the energy or the timeout
            finished = _follow(running, sensors, watch)
        sensors.wait_until_released()
    return finished


def _follow(running: "_Running", sensors: Sensors, watch: Watch) -> FinishedProcess:
    if not _wait_for_exit(running, sensors, watch):
        seconds = time.monotonic() - running.began
        return FinishedProcess(0 if watch.is_over() else None, seconds, running.launched, sensors)
    other_cores = sensors.cores_used_by_others()
    left = len(_wait_for(running.processes(), HELPER_SECONDS))
    status = 0 if watch.is_over() else running.process.returncode  # a wrapper may fail once its script was stopped
    return FinishedProcess(status, running.seconds, running.launched, sensors, other_cores, left)


def _wait_for_exit(running: "_Running", sensors: Sensors, watch: Watch) -> bool:
    """Read the sensors until the command exits. Return False if it must be ended first."""
    last_told, reminder = 0.0, REMINDER_SECONDS
    while True:
        ended = running.ended.wait(POLL_SECONDS)
        sample = sensors.read()
        if ended:
            return True
        if watch.is_over():  # on a busy host its exit takes a while, and only then can the host's load be told
            return running.ended.wait(HELPER_SECONDS)
        if watch.timeout is not None and sample.elapsed >= watch.timeout:
            return False
        if sample.elapsed - last_told >= 1:
            last_told = sample.elapsed
            watch.on_sample(sample)
        if watch.timeout is None and sample.elapsed >= reminder:
            log.info(
                "The command has run for %.0f minutes. If it does not end by itself, press Ctrl-C and limit its steps "
                "or epochs. --timeout, or script.timeout, ends a trial that takes too long.",
                reminder / 60,
            )
            reminder *= 3


@contextmanager
def _terminal(output: BinaryIO) -> Iterator[int]:
    """Give the file descriptor of a new pseudo-terminal, and copy what is written to it to `output`."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    termios.tcsetwinsize(theirs, TERMINAL_SIZE)
    write_errors: list[OSError] = []
    copier = threading.Thread(target=_copy, args=(ours, output, write_errors), daemon=True)
    copier.start()
    try:
        yield theirs
    finally:
        os.close(theirs)
        copier.join(GRACE_SECONDS)  # a process that could not be ended may still hold the terminal open
    if write_errors:
        raise write_errors[0]


def _copy(terminal: int, output: BinaryIO, write_errors: list[OSError]) -> None:
    """Keep reading even when the disk is full, or the command would block for ever on its next line."""
    with suppress(OSError), open(terminal, "rb", buffering=0) as source:  # Linux ends a terminal with an error
        while printed := source.read(2**16):
            try:
                output.write(printed)
            except OSError as error:
                write_errors[:] = [error]


class _Running:
    """A context manager that launches the command, and at the end of its block ends every process that is left."""

    def __init__(self, start: Start, mark: str, terminal: int) -> None:
        self._start, self._mark, self._terminal = start, mark, terminal
        self.ended = threading.Event()
        self.seconds = 0.0

    def __enter__(self) -> Self:
        try:
            self.process = self._start(
                stdin=subprocess.DEVNULL, stdout=self._terminal, stderr=self._terminal, start_new_session=True
            )
        except OSError as error:
            raise BadInput(
                f"The command can't be started: {error}. If its program is a script, check that the first line "
                "names an interpreter that exists, as in #!/bin/sh, or put the interpreter before it."
            ) from None
        self.launched, self.began = time.time(), time.monotonic()  # setting up the isolation is not counted
        threading.Thread(target=self._wait, daemon=True).start()
        # If Windtunnel is killed, this pipe closes and the command is ended. Otherwise it would keep its GPU.
        watchdog = ["/bin/sh", "-c", 'read _; kill -TERM "-$0"', str(self.process.pid)]
        self._watchdog = subprocess.Popen(watchdog, stdin=subprocess.PIPE, start_new_session=True)
        return self

    def __exit__(self, *_: object) -> None:
        with defer_signals():  # a second Ctrl-C must not leave them running
            self._signal_all(psutil.Process.terminate)
            self._signal_all(psutil.Process.kill)
            self.ended.wait(GRACE_SECONDS)
            self._watchdog.kill()
            self._watchdog.communicate()

    def _wait(self) -> None:
        self.process.wait()
        self.seconds = time.monotonic() - self.began  # here, so that polling adds nothing to the time
        self.ended.set()

    def _signal_all(self, send: Callable[[psutil.Process], None]) -> None:
        processes = self.processes()
        for process in processes:
            with suppress(psutil.Error):
                send(process)
        _wait_for(processes, GRACE_SECONDS)

    def processes(self) -> list[psutil.Process]:
        """Find the command's live processes: those in its session or with its mark, and their descendants."""
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                in_session = os.getsid(process.pid) == self.process.pid
                if in_session or process.environ().get(RUN_VARIABLE) == self._mark:
                    found |= {process, *process.children(recursive=True)}
        return [process for process in found if _is_alive(process)]


def _wait_for(processes: Sequence[psutil.Process], seconds: float) -> list[psutil.Process]:
    """Return those that are still alive after `seconds`. psutil's own wait would take the command's exit status."""
    deadline = time.monotonic() + seconds
    while (alive := [process for process in processes if _is_alive(process)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return alive


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
