"""Runs one job under torchrun, and watches it from outside."""

import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from windtunnel.config.outcome import Epoch
from windtunnel.config.project import Project
from windtunnel.measure import nvml
from windtunnel.measure.sample import Sample
from windtunnel.measure.sensors import Sensors
from windtunnel.study.torchrun import first_failure, started
from windtunnel.training.job import EVENTS, JOB, OUTCOME, Event, Failure, Job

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
    with nvml.visible_cards() as cards:
        run = Launch(Sensors(cards if job.config.launch.device == "cuda" else []))
        (folder / JOB).write_text(job.model_copy(update={"launched": run.sensors.began}).model_dump_json())
        (folder / EVENTS).touch()
        with started(job, folder, project) as process:
            _watch(process, folder, run, tell)
    if process.returncode:
        run.failure = first_failure(folder)
    elif job.task != "rehearse":
        run.outcome = (folder / OUTCOME).read_text()
    return run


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
