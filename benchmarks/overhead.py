"""What measuring and tracking cost the tuned path.

    python benchmarks/overhead.py [-S data.path=...]

A real trial, with its tallies, clocks, sensors, progress and MLflow, takes turns with the same steps run bare.
Both get a new process each time: kept alive between rounds, the bare side's own rate moved by 3%.
"""

import argparse
import subprocess
import sys

import torch
from timing import at_least, images_per_second, need_gpu, plan_of, spread, train_epochs, trainer_of

from windtunnel.cli.console import plain_errors
from windtunnel.pipeline import stages
from windtunnel.study.planning.plan import Plan
from windtunnel.system.errors import WindtunnelError
from windtunnel.system.project import Project

TARGET = 0.98


def bare_rate(plan: Plan) -> float:
    trainer = trainer_of(plan)
    trainer.step.add_to_totals = lambda *_: None  # type: ignore[method-assign]
    trainer.warm_up()
    return images_per_second(lambda: train_epochs(trainer, plan.params.train.epochs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-S", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=at_least(1), default=3)
    parser.add_argument("--bare", action="store_true", help="only print the bare rate")
    options = parser.parse_args()
    need_gpu()
    plan = plan_of(["train.epochs=2", *options.overrides])
    if options.bare:
        print(bare_rate(plan))
        return
    ratios = []
    for _ in range(options.rounds):
        done = subprocess.run([sys.executable, *sys.argv, "--bare"], stdout=subprocess.PIPE)
        if done.returncode:
            raise WindtunnelError("The bare steps failed. Mend the cause that they gave above, and run again.")
        bare = float(done.stdout)
        (trial,) = stages.train(plan, Project.here(), fresh=True)
        stages.require_success([trial])
        assert trial.images_per_second is not None
        ratios.append(trial.images_per_second / bare)
        print(f"bare {bare:,.0f}, measured and tracked {trial.images_per_second:,.0f} images/s")
    print(f"{plan.machine.gpus[0].name}, torch {torch.__version__}: median (range) of {options.rounds} rounds")
    print(f"{spread(ratios, '.3f')} x the bare rate; the target is {TARGET}")


if __name__ == "__main__":
    with plain_errors():
        main()
