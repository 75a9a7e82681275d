"""`auto`'s choice against every explicit choice of the kernels, compiling and autotuning, for a short and a long run.

    python benchmarks/auto.py [NAME[:BATCH[:PIXELS]] ...] [--minutes 1 10]

Models are named as in models.py. A run's total is a measured set-up plus its steps at the measured rate, from launches
like `auto`'s own, one at a time. A combination is launched once for both sides, so noise never separates equal choices.
The launches are remembered, so a command that was stopped carries on. Delete .windtunnel/store/auto to measure again.

Compiling takes longest, so it is not repeated with autotuning if the gain that autotuning gave uncompiled could not
make that combination the best.
"""

import argparse
from itertools import combinations

from timing import model_settings, need_gpu, plan_of

from windtunnel.cli.console import plain_errors
from windtunnel.config.choice import Choice, StepTiming
from windtunnel.config.resolved import Config
from windtunnel.study.planning.plan import Plan
from windtunnel.study.running.project_lock import lock_project
from windtunnel.study.running.trial_runner import TrialRunner
from windtunnel.system.errors import WindtunnelError
from windtunnel.system.project import Project
from windtunnel.workloads.classifier.auto.attempts import Attempts
from windtunnel.workloads.classifier.auto.search import AUTOTUNING, COMPILE, Combination, total_seconds
from windtunnel.workloads.classifier.auto.wording import combination
from windtunnel.workloads.classifier.data.catalog import prepare
from windtunnel.workloads.classifier.workload import ClassifierWorkload

MODELS = ("timm/mixer_s16_224", "timm/darknet17", "timm/ese_vovnet19b_slim")  # no kernel was tuned on these
TARGET = 1.05
Timings = dict[Combination, StepTiming]


def could_be_best(on: Combination, timings: Timings, lengths: list[int]) -> bool:
    untuned, uncompiled = on - {AUTOTUNING}, on - {COMPILE}
    if not ({COMPILE, AUTOTUNING} <= on and {untuned, uncompiled, untuned & uncompiled} <= timings.keys()):
        return True
    gain = max(0.0, timings[untuned & uncompiled].step_seconds - timings[uncompiled].step_seconds)
    return any(
        total_seconds(timings[untuned], steps) - steps * gain
        < min(total_seconds(one, steps) for one in timings.values())
        for steps in lengths
    )


def compare(plan: Plan, minutes: list[float]) -> tuple[list[Choice], Timings]:
    """Return `auto`'s choice for each length, and the timings of the explicit choices."""
    project, workload, (variant,) = Project.here(), ClassifierWorkload(), plan.variants
    with lock_project(project) as reservation:
        dataset = prepare(variant.config_as(Config).data.source, project)
        attempts = Attempts(variant, dataset, TrialRunner(plan, workload, project, reservation))
        timings: Timings = {}

        def choice_for(steps: int) -> Choice:
            run = plan.model_copy(update={"variants": (variant.model_copy(update={"steps": steps}),)})
            if choice := workload.choose(run, project, reservation).variants[0].choice:
                return choice
            raise WindtunnelError("`auto` measured nothing. Try these settings with `windtunnel train`.")

        def measure(on: Combination) -> None:
            attempt = attempts(on, False, None)
            if attempt.filled_cache:  # as `auto` does, since a trial finds our kernels compiled
                attempt = attempts(on, True, None)
            if timing := attempt.timing:
                timings[on] = timing
                found = f"{timing.setup_seconds:.1f} s of set-up, {1e3 * timing.step_seconds:.2f} ms a step"
            print(f"    {combination(on)}: {found if timing else attempt.error}", flush=True)

        usual = next(frozenset(attempt.on) for attempt in choice_for(1).attempts if attempt.timing)
        measure(usual)
        choices = [choice_for(round(60 * length / timings[usual].step_seconds)) for length in minutes]
        timed = {frozenset(attempt.on) for choice in choices for attempt in choice.attempts if attempt.timing}
        lengths = [choice.steps for choice in choices]
        set_by_user = usual.difference(variant.measured)
        for count in range(len(variant.measured) + 1):
            for on in map(set_by_user.union, combinations(variant.measured, count)):
                if on not in timings and (on in timed or could_be_best(on, timings, lengths)):
                    measure(on)
    return choices, timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="NAME[:BATCH[:PIXELS]]")
    parser.add_argument("-S", dest="overrides", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument(
        "--minutes", type=float, nargs="+", default=[1, 10], help="of steps, at the usual choice's rate"
    )
    options = parser.parse_args()
    need_gpu()
    for model in options.models:
        plan = plan_of([*model_settings(model), *options.overrides])
        print(f"{model} on {plan.machine.gpus[0].name}, torch {plan.machine.libraries['torch']}:", flush=True)
        choices, timings = compare(plan, options.minutes)
        for length, choice in zip(options.minutes, choices, strict=True):
            totals = {on: total_seconds(timing, choice.steps) for on, timing in timings.items()}
            own, best = totals[frozenset(choice.on)], min(totals, key=totals.__getitem__)
            print(
                f"  {length:g} min: `auto` takes {own:.1f} s with {combination(choice.on)}, "
                f"and the best is {totals[best]:.1f} s with {combination(best)}.\n"
                f"  That is {own / totals[best]:.3f} x, or {(own + choice.seconds) / totals[best]:.3f} x "
                f"with its {choice.seconds:.0f} s of measuring; the target is at most {TARGET}",
                flush=True,
            )


if __name__ == "__main__":
    with plain_errors():
        main()
