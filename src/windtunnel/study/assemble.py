"""From a finished launch to the fields of its record."""

from statistics import fmean
from typing import Any

from windtunnel.config.outcome import StepDown
from windtunnel.study.launch import Launch
from windtunnel.study.record import GpuUse, Noise, Seconds
from windtunnel.training.job import Outcome


def trial_fields(run: Launch, step_downs: tuple[StepDown, ...], cores: int) -> dict[str, Any]:
    measured = {
        "epochs": tuple(run.epochs),
        "energy_joules": run.sensors.energy_until(run.seconds),
        "noise": noise_of(run, cores),
    }
    if run.failure is not None:
        failure = run.failure
        return measured | {
            "status": failure.status,
            "error": failure.error,
            "seconds": Seconds(total=run.seconds),
        }
    outcome = Outcome.model_validate_json(run.outcome or "")
    train, evaluation = sum(e.seconds for e in run.epochs), sum(e.eval_seconds for e in run.epochs)
    copied = {
        "status",
        "error",
        "accuracy",
        "macro_f1",
        "eval_samples",
        "optimizer_steps",
        "peak_gpu_bytes",
        "weights_sha256",
    }
    return (
        measured
        | outcome.model_dump(include=copied)
        | {
            "observed": outcome.observed.model_copy(update={"step_downs": step_downs}),
            "samples_seen": run.epochs[-1].samples_seen,
            "images_per_second": run.epochs[-1].samples_seen / train,
            "gpu": _gpu_use(run, outcome.setup_seconds),
            "seconds": Seconds(
                total=run.seconds,
                setup=outcome.setup_seconds,
                train=train,
                eval=evaluation,
                finish=run.seconds - outcome.setup_seconds - train - evaluation,
                compile=outcome.compile_seconds,
            ),
        }
    )


def _gpu_use(run: Launch, start: float) -> GpuUse | None:
    sensors, end = run.sensors, run.epochs[-1].elapsed
    if not sensors.samples[-1].cards:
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
