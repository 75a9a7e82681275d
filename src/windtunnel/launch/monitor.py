"""Runs one program under torchrun, and watches it from outside.

While the ranks run, this process reads the sensors and the first rank's events, and ends a launch that hangs. It
measures the total time, so the ranks' start-up counts.
"""

import contextlib
import logging
import shutil
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from windtunnel.config.outcome import Epoch
from windtunnel.launch import first_all_reduce, torchrun
from windtunnel.launch.job import EVENTS, OUTCOME, Event, Failure, Program, Resumption
from windtunnel.launch.nodes.leader import Followers
from windtunnel.measure.gpu_choice import chosen_gpus
from windtunnel.measure.sample import Sample
from windtunnel.measure.sensors import Sensors
from windtunnel.system.errors import DISK_FULL, WindtunnelError
from windtunnel.system.project import Project

log = logging.getLogger(__name__)
Tell = Callable[[Event | Sample], None]
POLL_SECONDS = 0.25
STOP_SECONDS = 20  # for a last checkpoint: Slurm and Kubernetes kill 30 s after SIGTERM
FULL_BYTES = 2**20  # a disk with less free space counts as full


@dataclass
class Launch:
    """What was measured and reported during one launch."""

    sensors: Sensors
    sees_all_gpus: bool = True  # the sensors read only the first node's
    seconds: float = 0.0
    other_cores: float = 0.0  # kept busy by other programs, on average
    epochs: list[Epoch] = field(default_factory=list)
    outcome: str | None = None  # JSON, of a type that the program chooses
    failure: Failure | None = None
    resumption: Resumption | None = None
    interrupted: bool = False  # Ctrl-C came but the ranks still finished: store the result, then stop

    @property
    def measured_whole(self) -> bool:
        """Whether the sensors saw every GPU from the trial's start."""
        return self.sees_all_gpus and self.resumption is None

    def energy_until(self, elapsed: float) -> float | None:
        return self.sensors.energy_until(elapsed) if self.measured_whole else None


def launch(program: Program, folder: Path, project: Project, tell: Tell, followers: Followers | None = None) -> Launch:
    """Run the program to its end in `folder`, which must be empty, and pass its events and the readings to `tell`.

    A program on several nodes needs the `followers` that `Reservation.acquire` returned for it.
    """
    with chosen_gpus() as gpus:
        sensors = Sensors(gpus if program.launch.device == "cuda" else [])
        run = Launch(sensors, sees_all_gpus=program.launch.nodes == 1)
        program.write_job(folder, launched=sensors.began)
        (folder / EVENTS).touch()
        with torchrun.started(program, folder, project, followers) as process, (folder / EVENTS).open() as events:
            monitor = _Monitor(process, events, run, tell)
            try:
                if not monitor.until_it_ends(program.hang_seconds):
                    torchrun.dump_stacks(process)
                    run.failure = _hang_failure(program.hang_seconds)
            except KeyboardInterrupt:
                if not monitor.stop_with_checkpoint(program) or not (folder / OUTCOME).exists():
                    raise
                run.interrupted = True
        run.other_cores = sensors.cores_used_by_others()
        sensors.wait_until_released()
    if run.failure is None and process.returncode:
        run.failure = _exit_failure(program, folder)
    if run.failure is None and program.writes_outcome:
        run.outcome = (folder / OUTCOME).read_text()
    return run


class _Monitor:
    """Polls the sensors and the events file while torchrun runs."""

    def __init__(self, process: torchrun.Process, events: TextIO, run: Launch, tell: Tell) -> None:
        self.process, self.events, self.run, self.tell = process, events, run, tell
        self._last_sample_told = 0.0
        self._unfinished_line = ""
        self._is_training = False
        self._ended = threading.Event()
        threading.Thread(target=self._wait, daemon=True).start()

    def until_it_ends(self, hang_seconds: float) -> bool:
        """Poll until torchrun ends. Return False if the ranks are silent for `hang_seconds` first."""
        silent = 0.0
        while silent < hang_seconds:
            ended = self._ended.wait(POLL_SECONDS)
            # Counted in polls, not by the clock, which runs on while a scheduler holds the job suspended.
            silent = 0.0 if self._poll() else silent + POLL_SECONDS
            if ended:
                return True
        self.run.seconds = time.monotonic() - self.run.sensors.began
        return False

    def stop_with_checkpoint(self, program: Program) -> bool:
        """Ask the ranks to write a checkpoint and end. Return whether they finished the whole run instead."""
        if program.checkpointing is None or not self._is_training:
            return False
        with contextlib.suppress(OSError):
            program.checkpointing.stop.touch()
            log.info("Writing a checkpoint. Press Ctrl-C again to stop without it.")
            if self._ended.wait(STOP_SECONDS):
                self._poll()
        # An interrupt in the middle of a poll may have lost an event.
        return self.process.returncode == 0 and len(self.run.epochs) == program.epochs

    def _wait(self) -> None:
        self.process.wait()
        self.run.seconds = time.monotonic() - self.run.sensors.began  # here, so that polling adds nothing to the total
        self._ended.set()

    def _poll(self) -> bool:
        """Read the sensors and any new events. Return whether there were events."""
        sample = self.run.sensors.read()
        if sample.elapsed - self._last_sample_told >= 1:
            self._last_sample_told = sample.elapsed
            self.tell(sample)
        *lines, self._unfinished_line = (self._unfinished_line + self.events.read()).split("\n")
        for line in lines:
            self.tell(self._record(Event.model_validate_json(line)))
        return bool(lines)

    def _record(self, event: Event) -> Event:
        """Add the event to the launch. An epoch is returned with the energy used so far."""
        run = self.run
        if event.progress is not None:
            self._is_training = True
        if event.resumption is not None:
            run.resumption = event.resumption
        if event.cards is not None:
            run.sensors.restrict_to(event.cards)
        if event.epoch is None:
            return event
        run.sensors.read()  # the epoch may have ended since the last reading
        run.epochs.append(event.epoch.model_copy(update={"energy_joules": run.energy_until(event.epoch.elapsed)}))
        return Event(epoch=run.epochs[-1])


def _hang_failure(seconds: float) -> Failure:
    return Failure(
        status="failed",
        error=f"The trial made no progress for {seconds:g} s, so it was ended. Its log shows where the ranks "
        "were stuck. If it was only slow, as a long compilation is, raise launch.hang_seconds.",
    )


def _exit_failure(program: Program, folder: Path) -> Failure:
    """Say why torchrun exited with an error."""
    if shutil.disk_usage(folder).free < FULL_BYTES:  # then a rank could not even write its failure
        return Failure(status="failed", error=DISK_FULL)
    failure = torchrun.first_failure(folder)
    if first_all_reduce.FAILED in failure.error:  # every later trial would wait just as long, so the command stops
        remedy = first_all_reduce.remedy(program.backend, program.launch.nodes)
        raise WindtunnelError(f"{first_all_reduce.FAILED} {remedy} Finished trials are kept.")
    return failure
