"""The data in docs/published/: one file for each study and scale, made from a results folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from replication.catalog import MADE_UP, images_for, published, reads_folder, sized_for_made_up, study
from windtunnel.config.machine import Machine
from windtunnel.config.outcome import Status
from windtunnel.config.resolved import Frozen
from windtunnel.study.claims.findings import Finding
from windtunnel.study.planning.plan import NotRun, Variant
from windtunnel.study.results.folder import read_results
from windtunnel.study.store.records import Noise, Trial
from windtunnel.study.verdicts.means import timed
from windtunnel.system.errors import BadInput


class Row(Frozen):
    variant: str
    seed: int
    status: Status
    seconds: float | None  # None if it was resumed, or did not finish
    images_per_second: float | None
    accuracy: float | None  # None if it was timing only
    peak_gpu_bytes: int | None
    noise: tuple[Noise, ...]
    epoch_rates: tuple[float, ...] = ()  # images/s of its slowest and fastest epoch, if it had several
    train_samples: int | None = None  # a file that release 0.1.0 wrote has only `Kept.train_samples`
    gpu_utilization_percent: float | None = None


class Kept(Frozen):
    """One study at one scale."""

    format: Literal[1] = 1
    study: str
    scale: str
    measured: str  # the day of its last trial
    git_commit: str | None
    machine: Machine
    timing_only: bool
    sliced: bool
    made_up: bool  # its images
    train_samples: tuple[int, ...]  # each count that a variant trained on
    not_run: tuple[NotRun, ...]
    trials: tuple[Row, ...]
    findings: tuple[Finding, ...]
    profiled: tuple[str, ...] = ()  # a variant's name for each of its profiles

    @property
    def is_as_published(self) -> bool:
        """Whether it trained at full scale, on all the real data and from the real weights."""
        return self.scale == "full" and not (self.sliced or self.timing_only)

    @property
    def of_todays_size(self) -> bool:
        """Whether the study's file still trains on as many images. That of a user's own folder is not known."""
        today = study(sized_for_made_up(self.study), self.scale)
        if reads_folder(today) and not self.made_up:
            return True
        names = {row.variant for row in self.trials}
        return {images_for(entry) for entry in today.entries if entry.name in names} == set(self.train_samples)


def kept_file(docs: Path, name: str, scale: str) -> Path:
    return docs / "published" / f"{name}.{scale}.json"


def read_kept(docs: Path) -> Iterator[Kept]:
    """Yield all that is kept, with each study's full scale before its brief one."""
    for name in published():
        for scale in ("full", "brief"):
            if (file := kept_file(docs, name, scale)).exists():
                yield Kept.model_validate_json(file.read_bytes())


def record_of(folder: Path) -> Kept:
    results = read_results(folder)
    plan, trials = results.plan, results.trials
    ours = published().get(plan.study)
    if ours is None or not plan.scale or ours.claims != plan.claims:
        raise BadInput(f"{folder} is not of a published study as studies/ has it now. Run the study again.")
    made_up = Path(plan.params.data.path or "").name == MADE_UP
    variants = [plan.variant(name) for name in dict.fromkeys(trial.variant for trial in trials)]
    last = max((trial.origin for trial in trials), key=lambda origin: origin.started)
    return Kept(
        study=plan.study,
        scale=plan.scale,
        measured=last.started[:10],
        git_commit=last.git_commit,
        machine=plan.machine,
        timing_only=made_up or any(variant.timing_only for variant in variants),
        sliced=any(variant.sliced for variant in variants),
        made_up=made_up,
        train_samples=tuple(sorted({variant.train_samples for variant in variants})),
        not_run=plan.not_run,
        trials=tuple(_row(trial, plan.variant(trial.variant), made_up) for trial in trials),
        findings=tuple(results.findings),
        profiled=tuple(profile.variant for profile in results.profiles),
    )


def _row(trial: Trial, variant: Variant, made_up: bool) -> Row:
    rates = [epoch.samples_seen / epoch.epoch / epoch.seconds for epoch in trial.epochs] if timed(trial) else []
    return Row(
        **trial.model_dump(include={"variant", "seed", "status", "peak_gpu_bytes", "noise"}),
        seconds=trial.seconds.total if timed(trial) else None,
        images_per_second=trial.images_per_second if timed(trial) else None,
        accuracy=None if made_up or variant.timing_only else trial.accuracy,
        epoch_rates=(min(rates), max(rates)) if len(rates) > 1 else (),
        train_samples=variant.train_samples,
        gpu_utilization_percent=trial.gpu.utilization_percent if trial.gpu else None,
    )
