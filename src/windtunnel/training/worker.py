"""A rank: the program that torchrun starts, with the job's folder as its argument."""

import multiprocessing
import os
import signal
import sys
import traceback
from pathlib import Path

import torch

from windtunnel.config.environment import die_with_parent
from windtunnel.config.files import write_atomically
from windtunnel.config.resolved import Frozen
from windtunnel.training.faults import describe
from windtunnel.training.job import EVENTS, JOB, OUTCOME, TRACE, WEIGHTS, Event, Job
from windtunnel.training.loop import train
from windtunnel.training.profiling import profile_steps
from windtunnel.training.ranks import Ranks
from windtunnel.training.trainer import Trainer


def work(folder: Path) -> None:
    job = Job.model_validate_json((folder / JOB).read_bytes())
    ranks = Ranks.join(job.config.launch.device, job.backend)

    def tell(event: Event) -> None:
        if ranks.rank == 0:
            with (folder / EVENTS).open("a") as events:
                events.write(event.model_dump_json() + "\n")

    if ranks.on_gpu:
        tell(Event(cards=tuple(ranks.gather(str(torch.cuda.get_device_properties(ranks.device).uuid)))))
    trainer = Trainer(job, ranks)
    trainer.warm_up()
    outcome: Frozen | None = None
    if job.task == "train":
        outcome = train(trainer, job.launched, tell, folder / WEIGHTS)
    elif job.task == "profile":
        outcome = profile_steps(trainer, folder / TRACE)
    if outcome is not None and ranks.rank == 0:
        write_atomically(folder / OUTCOME, outcome.model_dump_json())
    ranks.wait()
    ranks.leave()
    _end_loader_workers()


def _end_loader_workers() -> None:
    """At once, and waited for, or their CPU time would look like another program's."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the loader would take their end for a crash
    for child in multiprocessing.active_children():
        child.kill()
        child.join()


def main(folder: Path) -> None:
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # torchrun's handler can't end a rank that waits in a collective
    try:
        work(folder)
    except (Exception, SystemExit) as error:
        rank = int(os.environ["RANK"])
        failure = describe(error, rank, int(os.environ["WORLD_SIZE"]))
        traceback.print_exc()
        write_atomically(folder / f"failure-{rank}.json", failure.model_dump_json())
        _end_loader_workers()
        sys.stdout.flush()
        os._exit(1)  # an orderly exit can hang on the other ranks


if __name__ == "__main__":
    main(Path(sys.argv[1]))
