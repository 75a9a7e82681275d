"""What a run shows: its name, params, tags and metrics.

Every time and step here follows from the record, so a run that is logged as it happens and one that
is rebuilt from the store are the same, and MLflow drops a point that is sent twice.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from windtunnel.config.outcome import Epoch
from windtunnel.config.params import Params
from windtunnel.config.resolved import flatten, spell
from windtunnel.measure.sample import Sample
from windtunnel.study.record import Origin, Trial
from windtunnel.tracking.studies import Study, measurement_key, trial_key

KEY = "windtunnel.key"
TRIAL_ID = "windtunnel.trial"
MEASUREMENT = "windtunnel.measurement"
CPU_METRIC = "system/cpu_utilization_percentage"
NAME_LENGTH = 250
TRAINING = ("train.", "optim.", "model.", "data.", "launch.", "baseline.")
TEXT_LENGTH = 5000  # of a tag or param, on older servers too
EVERY_SAMPLE_SECONDS = 120  # after this, one sample in ten seconds is enough


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int


class Heading(NamedTuple):
    """What is known of a run when it starts."""

    name: str
    started: int
    params: dict[str, str]
    tags: dict[str, str]


def moment(started: str, elapsed: float = 0.0) -> int:
    """In MLflow's unit, milliseconds since 1970."""
    return round((datetime.fromisoformat(started).timestamp() + elapsed) * 1000)


def is_timing_only(trial: Trial) -> bool:
    """Its data or its pretrained weights were stood in for, so its accuracy means nothing."""
    return trial.origin.overrides.get("measure.timing_only") == "true" or trial.config.data.name == "synthetic"


def trial_heading(trial: Trial) -> Heading:
    config, machine, origin = trial.config, trial.machine, trial.origin
    params = flatten(config.model_dump()) | {"seed": trial.seed, "effective_batch": config.effective_batch}
    params["timing_only"] = is_timing_only(trial)
    tags = {KEY: trial_key(trial), TRIAL_ID: trial.id, "kind": "trial", "study": origin.study}
    tags |= {"variant": trial.variant, "seed": str(trial.seed)}
    tags["device"] = machine.gpus[0].name if machine.gpus and config.launch.device == "cuda" else machine.cpu
    tags |= {"image": origin.image} if origin.image else {}
    name = _name([trial.variant, *_settings(origin.overrides)], f" seed={trial.seed}")
    return Heading(name, moment(origin.started), _texts(params), _texts(tags) | _source(origin))


def result_tags(trial: Trial) -> dict[str, str]:
    step_downs = trial.observed.step_downs if trial.observed else ()
    tags = {"status": trial.status, "error": trial.error, "noise": ", ".join(trial.noise)}
    tags["stepped_down"] = ", ".join(step.key for step in step_downs)
    tags |= {"resumed": str(trial.resumed or ""), "remarks": " ".join(trial.remarks)}
    tags[MEASUREMENT] = measurement_key(trial)
    return _texts({key: value for key, value in tags.items() if value})


def epoch_points(started: str, epoch: Epoch) -> list[Point]:
    names = {"accuracy": "eval_accuracy", "seconds": "epoch_seconds", "eval_seconds": "epoch_eval_seconds"}
    names |= {"elapsed": "elapsed_seconds", "energy_joules": "elapsed_joules"}
    values = {names.get(key, key): value for key, value in epoch if key != "samples_seen"}
    return _points(values, moment(started, epoch.elapsed), epoch.samples_seen)


def sample_points(started: str, sample: Sample) -> list[Point]:
    """Under MLflow's own names and units. The step is the second since launch."""
    values: dict[str, float | None] = {
        CPU_METRIC: sample.cpu_percent,
        "system/system_memory_usage_megabytes": sample.host_memory_bytes / 1e6,
    }
    for number, card in enumerate(sample.cards):
        gpu = f"system/gpu_{number}"
        values[f"{gpu}_utilization_percentage"] = card.utilization_percent
        values[f"{gpu}_power_usage_watts"] = card.power_watts
        if card.memory_bytes is not None:
            values[f"{gpu}_memory_usage_megabytes"] = card.memory_bytes / 1e6
            if card.memory_total_bytes:
                values[f"{gpu}_memory_usage_percentage"] = 100 * card.memory_bytes / card.memory_total_bytes
    second = int(sample.elapsed)
    step = second if second < EVERY_SAMPLE_SECONDS else second - second % 10
    return _points(values, moment(started, sample.elapsed), step)


def trial_points(trial: Trial, folder: Path) -> Iterator[Point]:
    """Everything that was measured. Final figures have step 0, which MLflow draws as bars."""
    started = trial.origin.started
    for epoch in trial.epochs:
        yield from epoch_points(started, epoch)
    for sample in _samples(folder / "samples.jsonl"):
        yield from sample_points(started, sample)
    described = {"format", "seed", "config", "machine", "origin", "observed", "resumed"}
    finals = flatten(trial.model_dump(exclude=described))
    if len(peaks := trial.peak_gpu_bytes_by_device) > 1:
        finals |= {f"peak_gpu_bytes.{number}": peak for number, peak in enumerate(peaks)}
    yield from _points(finals, moment(started, trial.seconds.total), 0)


def study_heading(study: Study) -> Heading:
    plan, defaults = study.plan, flatten(Params().model_dump())
    params = flatten(plan.params.model_dump(exclude={"launch": {"slurm": {"setup"}}}))  # it may export a password
    changes = {key: spell(value) for key, value in params.items() if value != defaults[key] and key != "study"}
    tags = {KEY: study.id, "kind": "study", "study": plan.study, "reference": plan.reference}
    # MLflow's table cuts a name short, so what most often tells two studies apart comes first.
    training = {key: changes.pop(key) for section in TRAINING for key in list(changes) if key.startswith(section)}
    name = _name([*_settings(training), f"study {plan.study}", *_settings(changes)], "")
    return Heading(name, moment(study.reported), _texts(params), _texts(tags) | _source(study))


def study_points(study: Study, folder: Path) -> list[Point]:
    try:
        metrics = flatten(json.loads((folder / "metrics.json").read_bytes()))
    except (OSError, ValueError, AttributeError):  # missing or damaged: the other studies must still be logged
        return []
    named = {re.sub(r"[^\w. -]", "_", key)[:NAME_LENGTH]: value for key, value in metrics.items()}
    return _points(named, moment(study.reported), 0)


def member_tag(study: Study) -> str:
    """Marks the runs of a study's trials. A trial can be part of any number of studies."""
    return f"in_study.{study.id}"


def study_note(study: Study, experiment: str, runs: Sequence[tuple[Trial, str]]) -> str:
    """Markdown: the question, and as many links to the trials' runs as fit."""
    note = f"{_plain(study.plan.question[:500])}\n\n"
    note += f"Its trials have the tag `{member_tag(study)}`:\n\n"
    for trial, run in runs:
        link = f"- [{_plain(trial.variant)} seed={trial.seed}](#/experiments/{experiment}/runs/{run})\n"
        if len(note + link) > TEXT_LENGTH - 20:
            return note + "- and more"
        note += link
    return note


def _plain(text: str) -> str:
    """Markdown that shows `text` as it is."""
    return re.sub(r"[^\w ,?]|_", lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def _settings(changes: Mapping[str, str]) -> list[str]:
    """MLflow's table shows few characters, so `train.` is left out of the keys."""
    return [f"{key.removeprefix('train.')}={value}" for key, value in changes.items()]


def _name(words: Sequence[str], ending: str) -> str:
    name = " ".join(words)
    room = NAME_LENGTH - len(ending)
    return (name if len(name) <= room else name[: room - 3] + "...") + ending


def _source(origin: Origin | Study) -> dict[str, str]:
    tags = {"git_commit": origin.git_commit, "dvc_experiment": origin.dvc_experiment}
    tags["mlflow.source.git.commit"] = origin.git_commit
    return {key: value for key, value in tags.items() if value}


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: spell(value)[:TEXT_LENGTH] for key, value in values.items()}


def _points(values: Mapping[str, Any], timestamp: int, step: int) -> list[Point]:
    """Only the numbers: an unknown value is left out, since MLflow would show it as one."""
    numbers = {key: value for key, value in values.items() if type(value) in (int, float)}
    return [Point(key, float(value), timestamp, step) for key, value in numbers.items() if math.isfinite(value)]


def _samples(path: Path) -> Iterator[Sample]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValidationError):  # a line that a full disk cut short
            yield Sample.model_validate_json(line)
