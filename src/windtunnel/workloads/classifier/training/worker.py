"""A rank's work: it reads a `Job` from its folder, builds and warms up a `Trainer`, and trains, profiles or times.

It answers with typed records in that folder: an `Event` for each piece of news, and the task's result or a `Failure`.
"""

import faulthandler
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import torch

from windtunnel.config.choice import StepTiming
from windtunnel.config.outcome import StepProfile
from windtunnel.launch.faults import describe
from windtunnel.launch.first_all_reduce import seconds_allowed
from windtunnel.launch.job import EVENTS, JOB, OUTCOME, TRACE, WEIGHTS, Event
from windtunnel.launch.ranks import Ranks
from windtunnel.system.environment import die_with_parent
from windtunnel.system.files import write_atomically
from windtunnel.system.redaction import hide_in_output
from windtunnel.workloads.classifier.job import WARM_UP_RECORD, Job, Outcome
from windtunnel.workloads.classifier.training.checkpointer import Checkpointer, Stopped
from windtunnel.workloads.classifier.training.clock import Clock
from windtunnel.workloads.classifier.training.loop import train
from windtunnel.workloads.classifier.training.preloading import preloading
from windtunnel.workloads.classifier.training.profiling import profile_steps
from windtunnel.workloads.classifier.training.step_timing import time_steps
from windtunnel.workloads.classifier.training.trainer import Trainer, gpus_of


def work(folder: Path) -> None:
    job = Job.model_validate_json((folder / JOB).read_bytes())
    hide_in_output()

    def report(event: Event) -> None:
        if ranks.rank == 0:
            with (folder / EVENTS).open("a") as events:
                events.write(event.model_dump_json() + "\n")

    with preloading(job) as preloaded:
        ranks = Ranks.join(job.config.launch.device, job.backend, seconds_allowed(job.hang_seconds))
        if gpus := gpus_of(job.config.launch, ranks):
            own = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in gpus]
            report(Event(cards=tuple(uuid for uuids in ranks.gather(own) for uuid in uuids)))
        multiprocessing.util.get_temp_dir()  # or each loader worker would make its own, and leave it when it is killed
        trainer = Trainer(job, ranks, preloaded.model)
    report(Event())
    built = time.monotonic()
    trainer.warm_up()
    if trainer.warm_up_record is not None and ranks.rank == 0:
        (folder / WARM_UP_RECORD).write_text(trainer.warm_up_record.model_dump_json())
    report(Event())
    outcome: Outcome | StepProfile | StepTiming | None = None
    if job.task == "train":
        with suppress(Stopped):
            checkpointer = Checkpointer(trainer, Clock(ranks, job.launched), report, job.checkpointing)
            outcome = train(trainer, checkpointer, folder / WEIGHTS, job.stop_after_epochs)
    elif job.task == "profile":
        outcome = profile_steps(trainer, folder / TRACE)
    elif job.task == "time":
        ranks.wait()
        ready = time.monotonic()
        report(Event(is_set_up=True))
        warm_up_seconds = preloaded.choosing_seconds + ready - built
        outcome = time_steps(trainer, ready - job.launched, warm_up_seconds, folder / TRACE)
    if outcome is not None and ranks.rank == 0:
        write_atomically(folder / OUTCOME, outcome.model_dump_json())
    ranks.wait()
    ranks.leave()
    _end_loader_workers()


def _end_loader_workers() -> None:
    """Kill the loader's workers and wait for them. Otherwise their CPU time would look like another program's."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the loader would take their end for a crash
    for child in multiprocessing.active_children():
        child.kill()
        child.join()


def main(folder: Path) -> None:
    die_with_parent()
    if (parent := multiprocessing.parent_process()) and parent.pid != os.getppid():
        os._exit(1)  # it died while this rank was starting
    faulthandler.register(signal.SIGUSR1)  # how the launch asks where a hung rank stands
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # torchrun's handler can't end a rank that waits in a collective
    try:
        work(folder)
    except (Exception, SystemExit) as error:
        rank = int(os.environ["RANK"])
        failure = describe(error, rank, int(os.environ["WORLD_SIZE"]))
        with suppress(OSError):  # a full disk, which the launch will see for itself
            (folder / WEIGHTS).unlink(missing_ok=True)
            write_atomically(folder / f"failure-{rank}.json", failure.model_dump_json())
            traceback.print_exc()
            sys.stdout.flush()
        _end_loader_workers()
        os._exit(1)  # an orderly exit can hang on the other ranks
