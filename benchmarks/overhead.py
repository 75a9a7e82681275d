"""What measuring and tracking cost the tuned path.

    python benchmarks/overhead.py [-S data.path=...]

A real trial, with its tallies, clocks, sensors, progress and MLflow, takes turns with the same steps run bare.
"""

import argparse

import torch
from timing import images_per_second, plan_of, spread, train_epochs, trainer_of

from windtunnel.cli import pipeline
from windtunnel.config.project import Project

TARGET = 0.98


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-S", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    plan = plan_of(["train.epochs=4", *options.overrides])
    bare = trainer_of(plan)
    bare.step.tally = lambda *_: None  # type: ignore[method-assign]
    bare.warm_up()
    ratios = []
    for _ in range(options.rounds):
        unmeasured = images_per_second(lambda: train_epochs(bare, plan.params.train.epochs))
        (trial,) = pipeline.train(plan, Project.here(), fresh=True)
        pipeline.require_success([trial])
        assert trial.images_per_second is not None
        ratios.append(trial.images_per_second / unmeasured)
        print(f"bare {unmeasured:,.0f}, measured and tracked {trial.images_per_second:,.0f} images/s")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: median (range) of {options.rounds} rounds")
    print(f"{spread(ratios, '.3f')} x the bare rate; the target is {TARGET}")


if __name__ == "__main__":
    main()
