"""Measures a variant with one combination of switches, and remembers the result in .windtunnel/store/auto."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from windtunnel.config.choice import Attempt, StepTiming
from windtunnel.config.resolved import Config
from windtunnel.launch.job import Event
from windtunnel.measure.sample import Sample
from windtunnel.study.planning.plan import Variant
from windtunnel.study.running.trial_runner import TrialRunner
from windtunnel.study.workload import RunRequest
from windtunnel.system.files import write_atomically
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


def _read(path: Path) -> Attempt | None:
    try:
        return Attempt.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None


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
        finished = self.trials.store.root / "auto" / f"{self._key(variant, warm)}.json"
        # Kept apart and asked first, so that a short run's answer stays when a longer one has waited for the set-up.
        ended = finished.with_suffix(".ended.json")
        if (known := _read(ended)) and longest_setup is not None and longest_setup <= (known.ended_after or 0):
            return known
        if known := _read(finished):
            return known
        log.info("Measuring %s with %s (untimed)", variant.name, combination(on))
        # A measured switch that fails is a result, and nothing to fall back from.
        automatic = tuple(key for key in variant.automatic if key not in variant.measured)
        launch = partial(self._launch, on=on, warm=warm, longest_setup=longest_setup)
        attempt = self.trials.run_untimed(variant.model_copy(update={"automatic": automatic}), launch)
        # If the first combination fails by itself, so will the trial, and the user may mend the cause.
        if attempt.timing or attempt.unusable or longest_setup is not None:
            write_atomically(finished if attempt.ended_after is None else ended, attempt.model_dump_json(indent=1))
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

        kernels = kernel_cache.own_kernels(request.project)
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
            filled_cache=fills_compile_cache or bool(kernel_cache.own_kernels(request.project) - kernels),
        )
