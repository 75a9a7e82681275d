"""Measures a variant with one combination of switches, and remembers the result in .windtunnel/store/auto."""

import logging
from dataclasses import replace
from functools import partial

from windtunnel.config.choice import Attempt, StepTiming
from windtunnel.config.resolved import Config
from windtunnel.launch.job import Event
from windtunnel.measure.sample import Sample
from windtunnel.study.planning.plan import Variant
from windtunnel.study.running.trial_runner import TrialRunner
from windtunnel.study.workload import RunRequest
from windtunnel.system.hashing import hash_json
from windtunnel.workloads.classifier import kernel_cache, runner
from windtunnel.workloads.classifier.auto.search import COMPILE, Combination
from windtunnel.workloads.classifier.auto.wording import combination
from windtunnel.workloads.classifier.data.stored import Dataset

log = logging.getLogger(__name__)
# These change neither the set-up nor a step's time, so a sweep over them is measured once.
_SAME_SPEED = {
    "data": {"fraction", "holdout"},
    "train": {"epochs"},
    "optim": {"lr", "schedule", "decay", "warmup_epochs"},
}


def with_switches(variant: Variant, on: Combination) -> Variant:
    """Turn each of the variant's measured switches on if it is in `on`, and otherwise off."""
    config = variant.config_as(Config)
    values: dict[str, object] = {key.removeprefix("train."): key in on for key in variant.measured}
    if COMPILE in on:  # planning resets the cache while nothing is compiled
        values["compile_cache"] = variant.changes.get("train.compile_cache", "cold")
    config = config.model_copy(update={"train": config.train.model_copy(update=values)})
    return variant.model_copy(update={"config": config})


class _TooSlow(Exception):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Attempts:
    """The `Measure` of one variant's search."""

    def __init__(self, variant: Variant, dataset: Dataset, trials: TrialRunner) -> None:
        self.variant, self.dataset, self.trials = variant, dataset, trials
        self.warmed_up: list[Config] = []  # what has just been launched, and worked as it is

    def __call__(self, on: Combination, warm: bool, longest_setup: float | None) -> Attempt:
        variant = with_switches(self.variant, on)
        remembered, key = self.trials.store.attempts, self._key(variant, warm)
        # An ended launch comes first, so that a short run keeps its answer when a longer one has waited it out.
        known = remembered.get(key, ended=True)
        if known and longest_setup is not None and longest_setup <= (known.ended_after or 0):
            return known
        if known := remembered.get(key, ended=False):
            return known
        log.info("Measuring %s with %s (untimed)", variant.name, combination(on))
        # A measured switch that fails is a result, and nothing to fall back from.
        automatic = tuple(switch for switch in variant.automatic if switch not in variant.measured)
        launch = partial(self._launch, on=on, warm=warm, longest_setup=longest_setup)
        attempt = self.trials.run_untimed(variant.model_copy(update={"automatic": automatic}), launch)
        # If the first combination fails by itself, so will the trial, and the user may mend the cause.
        if attempt.timing or attempt.unusable or longest_setup is not None:
            attempt = attempt.model_copy(update={"key": key})
            remembered.put(attempt)
        return attempt

    def _key(self, variant: Variant, warm: bool) -> str:
        fields = variant.config.key_fields()
        for section, names in _SAME_SPEED.items():
            fields[section] = {name: value for name, value in fields[section].items() if name not in names}
        machine = self.trials.plan.machine.model_dump(mode="json")
        return hash_json([fields, warm, variant.code_digest, self.dataset.info.digest, machine])[:20]

    def _launch(self, request: RunRequest, on: Combination, warm: bool, longest_setup: float | None) -> Attempt:
        config, keys = request.variant.config_as(Config), tuple(sorted(on))
        fills_compile_cache = config.train.compile_cache == "warm" and not warm
        limit = None if fills_compile_cache else longest_setup

        def on_event(event: Event | Sample) -> None:
            nonlocal limit
            request.on_event(event)
            if isinstance(event, Event) and event.is_set_up:
                limit = None
            elif isinstance(event, Sample) and limit is not None and event.elapsed > limit:
                raise _TooSlow(event.elapsed)

        # A launch that compiles repeats its checks, so its record saves too little to compile again for.
        own_files = partial(kernel_cache.own_files, request.project, records=not config.train.compile)
        cached = own_files()
        try:
            run = runner.launch("time", replace(request, on_event=on_event), self.dataset)
        except _TooSlow as ended:
            return Attempt(on=keys, seconds=ended.seconds, ended_after=limit)
        if run.failure is not None:
            blamed = run.failure.step_down
            error = blamed.reason if blamed else run.failure.error
            return Attempt(on=keys, seconds=run.seconds, error=error, unusable=blamed.key if blamed else None)
        if not request.step_downs:
            self.warmed_up.append(config)
        return Attempt(
            on=keys,
            seconds=run.seconds,
            timing=StepTiming.model_validate_json(run.outcome or ""),
            filled_cache=fills_compile_cache or bool(own_files() - cached),
        )
