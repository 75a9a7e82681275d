"""Says what `auto` measured and chose, for the console and the verdict's notes."""

from collections.abc import Iterable

from windtunnel.config.choice import Attempt, Choice
from windtunnel.workloads.classifier.auto.search import total_seconds


def combination(on: Iterable[str]) -> str:
    names = [key.removeprefix("train.") for key in sorted(on, reverse=True)]
    return " + ".join(names) or "no kernels, compiling or autotuning"


def describe(choice: Choice) -> str:
    last = {attempt.on: attempt for attempt in choice.attempts}  # a second launch supersedes one that filled a cache
    own = _outcome([one for one in choice.attempts if one.on == choice.on and one.timing][-1], choice.steps)
    del last[choice.on]
    others = [f"{combination(on)} ({_outcome(attempt, choice.steps)})" for on, attempt in last.items()]
    against = f" over {'; '.join(others)}" if others else ", as nothing else could gain enough"
    return (
        f"`auto` chose {combination(choice.on)} ({own}){against}. "
        f"Measuring that took {choice.seconds:,.0f} s, once, and is in no trial's time."
    )


def _outcome(attempt: Attempt, steps: int) -> str:
    if attempt.ended_after is not None:
        return f"ended after {attempt.ended_after:,.0f} s of set-up"
    if attempt.timing is None:
        return f"failed: {(attempt.error or '').rstrip('.')}"
    idle = "".join(f", where {key.removeprefix('train.')} had no effect" for key in attempt.timing.idle)
    return f"{total_seconds(attempt.timing, steps):,.0f} s for set-up and training{idle}"
