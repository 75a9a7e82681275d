"""What mixup and RandAugment cost: the tuned ResNet-18 with them, against the same without.

    python benchmarks/recipes.py [-S train.batch_size=512] [--recipe 'data.auto_augment=trivialaugment']

The trainings take turns, a whole epoch each, and each ratio is taken within a round. The images are synthetic, of
CIFAR-10's size and number, unless -S data.name chooses others.
"""

import argparse

from timing import Training, at_least, need_gpu, plan_of, print_rates, take_turns

from windtunnel.cli.console import plain_errors
from windtunnel.workloads.classifier.training.switch_evidence import switch_evidence

PLAIN, RECIPE, TARGET = "plain training", "data.mixup=0.2 data.auto_augment=randaugment", 0.85


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-S", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--recipe", action="append", metavar="'KEY=VALUE ...'", help=f"in place of '{RECIPE}'")
    parser.add_argument("--rounds", type=at_least(1), default=3)
    options = parser.parse_args()
    need_gpu()
    usual = ["data.name=synthetic", "model.name=resnet18", f"train.epochs={options.rounds + 1}", *options.overrides]
    recipes = {PLAIN: [], **{recipe: recipe.split() for recipe in options.recipe or [RECIPE]}}
    trainings = {name: Training(plan_of([*usual, *recipe])) for name, recipe in recipes.items()}
    for training in trainings.values():
        training()  # untimed: the first epoch allocates memory
    print_rates(take_turns(trainings, options.rounds), {PLAIN: TARGET})
    for name, training in trainings.items():
        seen, steps = switch_evidence(training.trainer), training.done * len(training.trainer.shapes)
        print(f"{name}: {seen.graph_replays} of {steps} steps from a CUDA graph, {seen.fused_layers} fused layers")


if __name__ == "__main__":
    with plain_errors():
        main()
