"""Decides which variants need another round under `repeats: auto`."""

from collections.abc import Sequence
from itertools import pairwise

from windtunnel.study.planning.plan import Plan
from windtunnel.study.store.records import Trial
from windtunnel.study.verdicts.decide import MOST_ROUNDS, Paired, Rounds, Run, by_variant
from windtunnel.study.verdicts.summary import Rules

LEAST_ROUNDS = 3
MOST_FAILURES = 2  # one may be bad luck


def rules_of(plan: Plan) -> Rules:
    verdict, sequential = plan.params.verdict, plan.params.repeats == "auto"
    return Rules(margin=verdict.margin, sequential=sequential, metric=plan.metric)


def next_round(plan: Plan, trials: Sequence[Trial]) -> list[str]:
    """The variants to run next. Empty when all is settled, or when a further round would overrun the budget.

    The reference comes first. Rotated left by the round's number, it then runs before every variant in
    round 0 and after every variant in round 1, so that drift widens the intervals and does not shift them.
    """
    timing_only = {variant.name: variant.timing_only for variant in plan.variants}
    runs = (Run.of(trial, timing_only[trial.variant], plan.metric) for trial in trials)
    table = by_variant(runs, (variant.name for variant in plan.variants))
    budget = plan.params.measure.budget_minutes * 60
    return choose_round(table, plan.reference, rules_of(plan), budget, plan.ladder, plan.fail_on)


def choose_round(
    table: dict[str, Rounds],
    reference: str,
    rules: Rules,
    budget_seconds: float,
    ladder: bool = False,
    fail_on: Sequence[str] = (),
) -> list[str]:
    order = [reference, *(name for name in table if name != reference)]
    done = len(table[reference])
    if done == 0:
        return order
    alive = [name for name in order if _failures(table[name]) < MOST_FAILURES]
    if reference not in alive or done >= MOST_ROUNDS:
        return []
    if done < LEAST_ROUNDS:  # whatever the budget, or a long script could get no verdict
        return alive
    names = _unsettled(table, alive, reference, rules, ladder, fail_on)
    seconds = {name: [run.seconds or 0.0 for run in rounds.values()] for name, rounds in table.items()}
    spent = sum(map(sum, seconds.values()))
    expected = sum(max(seconds[name], default=0.0) for name in names)  # a trial that failed early says little
    return names if spent + expected <= budget_seconds else []


def _unsettled(
    table: dict[str, Rounds], alive: list[str], reference: str, rules: Rules, ladder: bool, fail_on: Sequence[str]
) -> list[str]:
    pairs = [(reference, name) for name in alive if name != reference]
    if ladder:
        living = set(alive)
        pairs += [pair for pair in pairwise(table) if living.issuperset(pair)]
    needed: set[str] = set()
    for other, name in pairs:
        if not Paired.of(table[name], table[other], rules.metric).settled(rules, len(table) - 1, fail_on):
            needed |= {reference, other, name}
    return [name for name in alive if name in needed]


def _failures(rounds: Rounds) -> int:
    return len([run for run in rounds.values() if run.status != "ok"])
