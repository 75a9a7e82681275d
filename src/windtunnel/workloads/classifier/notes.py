"""Notes on a variant of the classifier: what really ran, and how it trains differently from the reference.

They come from what each trial observed of itself, and stand beside the variant's verdict wherever that is shown.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from windtunnel.config.outcome import Observed
from windtunnel.config.resolved import Config, flatten, format_value
from windtunnel.config.switches import SWITCHES
from windtunnel.study.planning.plan import Variant
from windtunnel.study.store.records import Trial
from windtunnel.study.verdicts.summary import Note
from windtunnel.workloads.classifier.auto.wording import describe


def variant_notes(variant: Variant, reference: Variant, trials: Sequence[Trial]) -> list[Note]:
    seen = [trial.observed for trial in trials if trial.observed]
    notes = [note for observed in seen for note in _switch_notes(variant.config_as(Config), observed)]
    notes += _compile_notes(seen) + _skip_notes(trials) + _optimisation_notes(variant, reference)
    notes += _tta_notes(variant, trials)
    if variant.choice is not None:
        notes.append(Note(kind="chosen", text=describe(variant.choice)))
    return list(dict.fromkeys(notes))


def _tta_notes(variant: Variant, trials: Sequence[Trial]) -> list[Note]:
    single = [trial.single_view_accuracy for trial in trials if trial.single_view_accuracy is not None]
    if not single or variant.timing_only:
        return []
    data = variant.config_as(Config).data
    views, share = data.test_views, data.view_share
    seen = "each test image" if share == 1 else f"the least confident {100 * share:g}% of the test images"
    text = f"Its accuracy is from {views} views of {seen}."
    return [
        Note(kind="views", text=f"{text} From one, as a plain use of its weights gives, it is {fmean(single):.2%}.")
    ]


def _switch_notes(config: Config, observed: Observed) -> Iterator[Note]:
    stepped_down = {step.key.removeprefix("train.") for step in observed.step_downs}
    for step in observed.step_downs:
        yield Note(kind="stepped_down", text=f"{step.key} was turned off: {step.reason.rstrip('.')}.")
    for switch in SWITCHES:
        why = switch.no_effect(config.train, observed, on_gpu=config.launch.device == "cuda")
        if why and switch.name not in stepped_down:
            value = format_value(getattr(config.train, switch.name))
            yield Note(kind="no_effect", text=f"{switch.key}={value} had no effect: {why}.")
    launch = config.launch
    for key, planned, seen in (
        ("nodes", launch.nodes, observed.nodes),
        ("data_parallel", launch.data_parallel, observed.data_parallel),
    ):
        if planned > 1 and seen != planned:
            yield Note(kind="no_effect", text=f"launch.{key}={planned} did not act: the trial ran with {seen}.")
    if observed.effective_batch != config.effective_batch:
        text = f"The effective batch was {observed.effective_batch}, not the planned {config.effective_batch}."
        yield Note(kind="optimisation", text=text)


def _compile_notes(seen: Sequence[Observed]) -> list[Note]:
    breaks = max((observed.graph_breaks or 0 for observed in seen), default=0)
    recompiles = max((observed.recompiles or 0 for observed in seen), default=0)
    if not (breaks or recompiles):
        return []
    text = f"torch.compile may gain less than it could. Graph breaks: {breaks}; recompiles: {recompiles}."
    return [Note(kind="recompiled", text=text)]


def _skip_notes(trials: Sequence[Trial]) -> list[Note]:
    counts = [(t.observed.skipped_steps, t.optimizer_steps or 0) for t in trials if t.observed]
    skipped, steps = max(counts, default=(0, 0))
    if not skipped:
        return []
    share = f"{skipped} of {steps}" if steps else skipped
    text = f"fp16's loss scaler skipped up to {share} steps in a trial, whose gradients overflowed."
    return [Note(kind="skipped_steps", text=text)]


def _optimisation_notes(variant: Variant, reference: Variant) -> list[Note]:
    own, other = _recipe(variant), _recipe(reference)
    changed = [
        f"{key} {_brief(value)} against {_brief(other[key])}"
        for key, value in own.items()
        if key in other and value != other[key]
    ]
    if not changed:
        return []
    text = f"It changes the optimisation, not only its speed: {'; '.join(changed)}."
    return [Note(kind="optimisation", text=text)]


def _recipe(variant: Variant) -> dict[str, Any]:
    """All that would still change the weights if arithmetic were exact."""
    config = variant.config_as(Config)
    batch = min(config.effective_batch, variant.train_samples)
    recipe: dict[str, Any] = {"effective batch": batch, "train.epochs": config.train.epochs}
    if variant.has_batch_norm:
        per_process = min(config.process_batch, batch)
        recipe["BatchNorm's batch per pass"] = math.ceil(per_process / (config.launch.data_parallel or 1))
    return recipe | flatten(config.model_dump(include={"optim", "data", "model"}, exclude={"data": {"test_views"}}))


def _brief(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else format_value(value)
