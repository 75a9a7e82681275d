"""How often the verdicts are wrong, and how often right, in seeded simulated studies.

The studies go through the code that decides real ones. Run: python benchmarks/error_rates.py
"""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from windtunnel.study.verdicts.decide import Paired, Rounds, Run, time_verdict
from windtunnel.study.verdicts.rounds import choose_round
from windtunnel.study.verdicts.summary import Rules

NAMES = ("a", "b", "c", "d", "e", "f")
SECONDS = 25.0  # so that 30 minutes, the default budget, hold 12 whole rounds
STUDIES = 2000


@dataclass(frozen=True)
class World:
    """What is true. `gain` and `loss` are the last variant's; the others are identical."""

    noise: float = 0.02  # the standard deviation of log time
    skewed: bool = False  # exponential noise: a trial is often a little early, and sometimes very late
    drift: float = 0.0  # each trial is slower than the one before by this share of the first
    noisy: str | None = None  # the variant with five times the noise
    reference: str = NAMES[0]
    gain: float = 1.0
    loss: float = 0.0
    seed_noise: float = 0.0025  # of accuracy, independent in each trial
    budget_minutes: float = 30.0

    def run(self, name: str, seed: int, position: int, random: Random) -> Run:
        draw = random.expovariate(1.0) - 1 if self.skewed else random.gauss()
        noise = math.exp(draw * self.noise * (5 if name == self.noisy else 1))
        gain, loss = (self.gain, self.loss) if name == NAMES[-1] else (1.0, 0.0)
        seconds = SECONDS * noise * (1 + self.drift * position) / gain
        return Run(name, seed, seconds, random.gauss(0.9 - loss, self.seed_noise), eval_samples=10_000)


IDENTICAL = {
    "normal noise of 2%": World(),
    "skewed noise of 5%": World(noise=0.05, skewed=True),
    "drift of 0.5% a trial": World(drift=0.005),
    "one variant 5 times as noisy": World(noisy=NAMES[-1]),
    "the reference 5 times as noisy": World(noisy=NAMES[0]),
}
HARDER = {
    "one variant 5 times as noisy, and skewed": World(noisy=NAMES[-1], skewed=True),
    "the reference 5 times as noisy, and skewed": World(noisy=NAMES[0], skewed=True),
    "drift of 1% a trial, noise of 0.5%": World(drift=0.01, noise=0.005),
    "noise of 5%, a budget of 50 rounds": World(noise=0.05, budget_minutes=125),
}


def simulate(world: World, repeats: int | None, random: Random) -> dict[str, Rounds]:
    """One study. With no `repeats`, rounds are added as `repeats: auto` adds them."""
    table: dict[str, Rounds] = {name: {} for name in NAMES}
    rules, position, seed = Rules(sequential=True), 0, 0
    while True:
        if repeats is None:
            names = choose_round(table, world.reference, rules, world.budget_minutes * 60)
        else:
            names = sorted(NAMES, key=lambda name: name != world.reference) if seed < repeats else []
        if not names:
            return table
        first = seed % len(names)
        for name in names[first:] + names[:first]:
            table[name][seed] = world.run(name, seed, position, random)
            position += 1
        seed += 1


def verdicts(world: World, repeats: int | None, studies: int) -> Iterator[list[tuple[str, str]]]:
    """For each study, the time and accuracy verdicts of the variants other than the reference."""
    random, rules = Random(0), Rules(sequential=repeats is None)
    for _ in range(studies):
        table = simulate(world, repeats, random)
        pairs = [Paired.of(table[name], table[world.reference]) for name in NAMES if name != world.reference]
        yield [(time_verdict(pair.gains, rules, len(pairs)), pair.accuracy_verdict(rules)) for pair in pairs]


def false_winners(world: World, repeats: int | None, studies: int = STUDIES) -> float:
    """The share of studies that call any variant faster or slower."""
    found = verdicts(world, repeats, studies)
    return sum(any(time in ("faster", "slower") for time, _ in study) for study in found) / studies


def share_called(verdict: str, world: World, repeats: int | None, studies: int = STUDIES) -> float:
    """The share of studies that give the last variant this verdict."""
    return sum(verdict in study[-1] for study in verdicts(world, repeats, studies)) / studies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=STUDIES)
    studies = parser.parse_args().studies
    columns, heading = (3, 5, None), "| 3 rounds | 5 rounds | auto |\n|---|---|---|---|"
    print(f"| 6 identical variants: any called faster or slower {heading}")
    for name, world in (IDENTICAL | HARDER).items():
        print(f"| {name} |", *(f"{false_winners(world, n, studies):.1%} |" for n in columns), flush=True)
    print(f"\n| one variant of the 6 {heading}")
    for name, verdict, world in (
        ("a 10% gain", "faster", World(gain=1.1)),
        ("no gain, with noise of 0.5%,", "same", World(noise=0.005)),
        ("a gain just past the margin", "same", World(gain=1.0301)),
        ("a harmless switch", "kept", World()),
        ("a loss of just over 1 point", "kept", World(loss=0.01001)),
        ("a loss of 2 points", "lost", World(loss=0.02)),
    ):
        shares = (f"{share_called(verdict, world, n, studies):.1%} |" for n in columns)
        print(f"| {name} is called `{verdict}` |", *shares, flush=True)


if __name__ == "__main__":
    main()
