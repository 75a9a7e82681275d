"""A results folder: the files that a study leaves for DVC, the report and `windtunnel judge`."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from windtunnel.config.errors import BadInput
from windtunnel.config.files import write_atomically
from windtunnel.config.outcome import Epoch
from windtunnel.config.resolved import Frozen
from windtunnel.study.plan import Plan
from windtunnel.study.record import Profile, Trial
from windtunnel.study.verdicts.means import mean
from windtunnel.study.verdicts.summarise import summarise, trials_by_variant
from windtunnel.study.verdicts.summary import Summary
from windtunnel.study.verdicts.table import to_csv, trials_csv

F = TypeVar("F", bound=Frozen)
CURVES = ("variant", "epoch", "samples_seen", "seconds", "accuracy", "train_loss", "eval_loss")
TRIAL_FILES = "*-seed*.json"


@dataclass(frozen=True)
class Results:
    plan: Plan
    trials: list[Trial]  # in the plan's order of variants, then by seed
    profiles: list[Profile]
    summary: Summary


class _Profiles(Frozen):
    format: Literal[1] = 1
    profiles: list[Profile]


def write_results(out: Path, plan: Plan, trials: Sequence[Trial], profiles: Sequence[Profile]) -> None:
    grouped, summary = trials_by_variant(plan, trials), summarise(plan, trials)
    ordered = [trial for own in grouped.values() for trial in own]
    files = {
        "plan.json": plan.model_dump_json(indent=1),
        "profiles.json": _Profiles(profiles=list(profiles)).model_dump_json(indent=1),
        "trials.csv": trials_csv(plan, ordered),
        "curves.csv": to_csv(CURVES, (row for name, own in grouped.items() for row in _curve(name, own))),
        "metrics.json": json.dumps(_metrics(plan, summary), indent=1),
        "summary.json": summary.model_dump_json(indent=1),
    }
    try:
        _write_trials(out / "trials", ordered)
        for name, content in files.items():
            write_atomically(out / name, content)
    except OSError as error:
        remedy = "The trials are in the store: choose another folder, or mend this one, and run again."
        raise BadInput(f"Can't write the results to {out}: {error.strerror}. {remedy}") from error


def read_results(folder: Path) -> Results:
    plan, summary = _read(folder / "plan.json", Plan), _read(folder / "summary.json", Summary)
    names = {variant.name for variant in plan.variants}
    found = [trial for _, trial in _our_trials(folder / "trials") if trial.variant in names]
    trials = [trial for own in trials_by_variant(plan, found).values() for trial in own]
    expected = sum(variant.trials for variant in summary.variants)
    if len(trials) != expected:
        raise BadInput(
            f"{folder / 'trials'} holds {len(trials)} readable trials where the summary counts {expected}. "
            "Copy the whole folder, or run the study again to write it from the store."
        )
    return Results(plan, trials, _read(folder / "profiles.json", _Profiles).profiles, summary)


def _read(path: Path, kind: type[F]) -> F:
    try:
        return kind.model_validate_json(path.read_bytes())
    except OSError as error:
        remedy = "Give a folder that `windtunnel run` or `dvc repro` wrote."
        raise BadInput(f"Can't read {path}: {error.strerror}. {remedy}") from error
    except ValidationError as error:
        raise BadInput(f"{path} is damaged or from another release. Run the study again.") from error


def _file_name(trial: Trial) -> str:
    """The id keeps names apart that differ only in case, or in signs that a file name can't hold."""
    name = re.sub(r"[^A-Za-z0-9]+", "-", trial.variant)[:60].strip("-") or "variant"
    return f"{name}-seed{trial.seed}-{trial.id}.json"


def _our_trials(folder: Path) -> Iterator[tuple[Path, Trial]]:
    """A file is ours if it holds a trial and has the name that we would give that trial."""
    for path in sorted(folder.glob(TRIAL_FILES)):
        try:
            trial = Trial.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            continue
        if path.name == _file_name(trial):
            yield path, trial


def _write_trials(folder: Path, trials: Sequence[Trial]) -> None:
    current = {_file_name(trial): trial for trial in trials}
    folder.mkdir(parents=True, exist_ok=True)
    stale = [path for path, _ in _our_trials(folder) if path.name not in current]
    for name, trial in current.items():
        write_atomically(folder / name, trial.model_dump_json(indent=1))
    for path in stale:
        path.unlink()


def _metrics(plan: Plan, summary: Summary) -> dict[str, Any]:
    shown = summary.variant(plan.own or summary.best or plan.reference)
    return {
        "variant": shown.name,
        "seconds": shown.means.seconds.total,
        "accuracy": shown.means.accuracy,
        "images_per_second": shown.means.images_per_second,
        "peak_gpu_bytes": None if shown.means.peak_gpu_bytes is None else round(shown.means.peak_gpu_bytes),
        "effective_batch": plan.variant(shown.name).config.effective_batch,
        "speedup": shown.speedup.estimate,
    }


def _curve(name: str, trials: Sequence[Trial]) -> Iterator[tuple[Any, ...]]:
    """Means over the finished trials, so that every point of a curve is of the same seeds."""
    by_epoch: dict[int, list[Epoch]] = {}
    for trial in trials:
        for epoch in trial.epochs if trial.status == "ok" else ():
            by_epoch.setdefault(epoch.epoch, []).append(epoch)
    for number, epochs in sorted(by_epoch.items()):
        fields = ("elapsed", "accuracy", "train_loss", "eval_loss")
        figures = (mean(getattr(epoch, field) for epoch in epochs) for field in fields)
        yield name, number, epochs[0].samples_seen, *figures
