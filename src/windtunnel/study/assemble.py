"""From a finished launch to the fields of its record."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from windtunnel.config.outcome import Epoch, StepDown
from windtunnel.config.resolved import Config
from windtunnel.study.launch import Launch
from windtunnel.study.record import GpuUse, Noise, Seconds
from windtunnel.training.job import Outcome

FEWEST_TO_JUDGE = 20  # evaluation images


def trial_fields(run: Launch, config: Config, step_downs: tuple[StepDown, ...], cores: int) -> dict[str, Any]:
    total = run.seconds + (run.resumption.seconds if run.resumption else 0)
    measured = {
        "epochs": tuple(run.epochs),
        "energy_joules": run.energy_until(run.seconds),
        "resumed": run.resumption.count if run.resumption else 0,
        "noise": noise_of(run, cores),
    }
    if run.failure is not None:
        failure = run.failure
        return measured | {
            "status": failure.status,
            "error": failure.error,
            "seconds": Seconds(total=total),
        }
    outcome = Outcome.model_validate_json(run.outcome or "")
    train, evaluation = sum(e.seconds for e in run.epochs), sum(e.eval_seconds for e in run.epochs)
    copied = {
        "status",
        "error",
        "accuracy",
        "macro_f1",
        "single_view_accuracy",
        "eval_samples",
        "optimizer_steps",
        "peak_gpu_bytes",
        "peak_gpu_bytes_by_device",
        "weights_sha256",
    }
    return (
        measured
        | outcome.model_dump(include=copied)
        | {
            "observed": outcome.observed.model_copy(update={"step_downs": step_downs}),
            "samples_seen": run.epochs[-1].samples_seen,
            "images_per_second": run.epochs[-1].samples_seen / train,
            "remarks": tuple(remarks(outcome, run.epochs[-1], config)),
            "gpu": _gpu_use(run, outcome.setup_seconds),
            "seconds": Seconds(
                total=total,
                setup=outcome.setup_seconds,
                train=train,
                eval=evaluation,
                finish=total - outcome.setup_seconds - train - evaluation,
                compile=outcome.compile_seconds,
                checkpoints=outcome.checkpoint_seconds,
            ),
        }
    )


def remarks(outcome: Outcome, last: Epoch, config: Config) -> Iterator[str]:
    if outcome.accuracy is None or config.data.name == "synthetic" or outcome.eval_samples < FEWEST_TO_JUDGE:
        return
    luck = 2 * math.sqrt(outcome.chance * (1 - outcome.chance) / outcome.eval_samples)
    if outcome.accuracy > outcome.chance + luck:
        return
    advice = (
        "Check the evaluation images' labels, or train for longer so that BatchNorm's statistics settle."
        if last.train_accuracy > (1 + outcome.chance) / 2
        else "Try a lower optim.lr, optim.warmup_epochs or more epochs, and check the labels."
    )
    yield (
        f"It did not learn: its accuracy of {outcome.accuracy:.1%} ({last.train_accuracy:.1%} in training) is no "
        f"better than the {outcome.chance:.1%} of always naming the commonest class. {advice}"
    )


def _gpu_use(run: Launch, start: float) -> GpuUse | None:
    sensors, end = run.sensors, run.epochs[-1].elapsed
    if not sensors.samples[-1].cards or not run.measured_whole:
        return None
    fullest = sensors.fullest(start, end)
    used, total = (fullest.memory_bytes, fullest.memory_total_bytes) if fullest else (None, None)
    return GpuUse(
        memory_bytes=used,
        memory_percent=100 * used / total if used and total else None,
        utilization_percent=sensors.mean("utilization_percent", fmean, start, end),
        power_watts=sensors.mean("power_watts", sum, start, end),
    )


def noise_of(run: Launch, cores: int) -> tuple[Noise, ...]:
    signs: dict[Noise, bool] = {
        "gpu_shared": run.sensors.shared_a_card(),
        "thermal_throttling": run.sensors.too_hot(),
        "busy_host": run.other_cores > max(0.5, cores / 4),
    }
    return tuple(name for name, seen in signs.items() if seen)
