"""The order of a study's trials."""

from collections.abc import Iterator
from itertools import count

from windtunnel.study.plan import Plan, Variant
from windtunnel.study.record import Trial
from windtunnel.study.sitting import Sitting

# Variants that differ only in these run the same kernels, so they share a warm-up.
_NO_NEW_KERNELS = {"train": {"epochs", "accumulation", "pin_memory", "num_workers"}, "optim": {"lr", "schedule"}}


def run_rounds(sitting: Sitting) -> list[Trial]:
    plan = sitting.plan
    trials: list[Trial] = []
    rehearsed: set[object] = set()
    for number in count():
        seed = plan.params.seed + number
        variants = rotated(_round(plan, number, trials), number)
        if not variants:
            break
        for variant in _unrehearsed(plan, [v for v in variants if sitting.stored_trial(v, seed) is None], rehearsed):
            sitting.rehearse(variant)
        trials += [sitting.trial(variant, seed) for variant in variants]
    return trials


def rotated(variants: list[Variant], number: int) -> list[Variant]:
    """Each round starts one variant later, so that a drifting machine favours none of them."""
    start = number % len(variants) if variants else 0
    return variants[start:] + variants[:start]


def _round(plan: Plan, number: int, trials: list[Trial]) -> list[Variant]:
    if plan.params.repeats != "auto":
        # With the reference first, rotation puts it both before and after each variant within two rounds.
        variants = sorted(plan.variants, key=lambda variant: variant.name != plan.reference)
        return variants if number < plan.params.repeats else []
    from windtunnel.study.verdicts.rounds import next_round  # needs scipy, which fixed rounds need not import

    return [plan.variant(name) for name in next_round(plan, trials)]


def _unrehearsed(plan: Plan, pending: list[Variant], rehearsed: set[object]) -> Iterator[Variant]:
    """The first trial to read a kernel from disk or fill a warm compile cache would be the unlucky one."""
    compared = len(plan.variants) > 1 and plan.params.measure.warm_up
    for variant in pending:
        config = variant.config
        warm = config.train.compile_cache == "warm"
        loads = config if warm else config.model_dump_json(exclude=_NO_NEW_KERNELS)
        if (warm or compared) and loads not in rehearsed:
            rehearsed.add(loads)
            yield variant
