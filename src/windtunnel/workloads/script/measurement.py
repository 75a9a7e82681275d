"""Turns a finished run of a user's command into a trial's measurement: its status, metric, times and resources."""

import math
import re
import signal
from typing import NamedTuple

from windtunnel.config.outcome import Status
from windtunnel.config.script_outcome import ScriptOutcome, ScriptTraining, SwitchOutcome
from windtunnel.measure.sensors import Sensors
from windtunnel.study.store.records import GpuUse, Measurement, Noise, Seconds
from windtunnel.workloads.script.injected.protocol import Observation
from windtunnel.workloads.script.launcher import CommandRun
from windtunnel.workloads.script.metric_source import MetricSource, NoMetric
from windtunnel.workloads.sensor_summary import gpu_use, noise_flags

NOT_OBSERVED = (
    "PyTorch was not seen in the command. It must be imported by a Python that keeps PYTHONPATH and has no -I, -E or -S"
)
NEVER_TRAINED = "The command imported PyTorch, but never ran a backward pass. If it should train, check its arguments."
NOT_SEEN_TO_THE_END = (
    "A training process was not observed to its end, as happens when it is killed. Its steps and their rate are "
    "unknown, and what is said of its loss and its switches holds only for its earlier steps."
)
LAST_LOSSES = 3  # a run has diverged if all of these are not finite
LEAST_BUSY_SECONDS = 0.5  # of other programs' CPU time. The kernel counts in ticks, so less can't be told from none
USED_GPU_BYTES = 2**27  # less than any CUDA context takes
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|CUDA (error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY")


class Failure(NamedTuple):
    status: Status
    error: str  # the cause, the remedy and the output's last lines


def measurement_of(run: CommandRun, source: MetricSource | None, cores: int) -> Measurement:
    failure, metric = failure_of(run), None
    if failure is None:
        failure, metric = _metric_of(run, source)
    process, seconds = run.process, _seconds(run)
    _keep_used_gpus(process.sensors, len(run.observations))
    peaks = [one.peak_gpu_bytes for one in run.observations if one.complete and one.peak_gpu_bytes is not None]
    gpu = _gpu_use(process.sensors, seconds)
    return Measurement(
        status=failure.status if failure else "ok",
        error=failure.error if failure else None,
        metric=metric,
        seconds=seconds,
        optimizer_steps=run.observation.optimizer_steps if run.observation and run.observation.complete else None,
        peak_gpu_bytes=max(peaks, default=None),
        peak_gpu_bytes_by_device=tuple(peaks),
        energy_joules=process.sensors.energy_until(process.sensors.samples[-1].elapsed),
        gpu=gpu,
        noise=noise_of(run, cores),
        remarks=() if failure else _remarks(run),
        script=ScriptOutcome(
            exit_status=process.exit_status,
            isolation=run.sandbox.method,
            seeding=_seeding(run),
            training=_training(run),
            switches=tuple(_switch_outcome(name, run.observations) for name in run.instructions.switches),
        ),
    )


def failure_of(run: CommandRun) -> Failure | None:
    """Say why the command did not exit with status 0, or return None if it did."""
    exit_status = run.process.exit_status
    if exit_status == 0:
        return None
    lines = run.output.last_lines()
    if exit_status is None:
        steps = f", after at least {run.observation.steps:,} steps" if run.observation and run.observation.steps else ""
        cause = f"The command did not end within its timeout of {run.timeout:g} s, so it was stopped{steps}."
        return _failure(run, f"{cause} Limit its steps or epochs, or raise --timeout (script.timeout).")
    if _OUT_OF_MEMORY.search(lines):
        cause = "The command ran out of GPU memory. Lower its batch size, or free the GPU."
        return _failure(run, cause, "out_of_memory")
    remedy = run.sandbox.explain(lines) or "Run it in your shell, and fix what it reports."
    if run.instructions.switches and not run.sandbox.explain(lines):
        remedy = "If it works in your shell, a switch broke it: turn them off one at a time."
    if exit_status == -signal.SIGKILL:
        remedy = "The system does that when the host's memory runs out. Use fewer loader workers, or less memory."
    if exit_status < 0:
        return _failure(
            run, f"The command was ended by signal {-exit_status} ({signal.strsignal(-exit_status)}). {remedy}"
        )
    return _failure(run, f"The command exited with status {exit_status}. {remedy}")


def _failure(run: CommandRun, message: str, status: Status = "failed") -> Failure:
    lines = run.output.last_lines()
    return Failure(status, f"{message} Its last lines:\n{lines}" if lines else f"{message} It printed nothing.")


def _metric_of(run: CommandRun, source: MetricSource | None) -> tuple[Failure | None, float | None]:
    remedy = "Lower the learning rate, or use a higher precision."
    losses = run.observation.losses[-LAST_LOSSES:] if run.observation else ()
    if len(losses) == LAST_LOSSES and all(loss is None for _, loss in losses):  # an accuracy would still be a number
        return _failure(run, f"The training loss is no longer finite. {remedy}", "diverged"), None
    if source is None:
        return None, None
    try:
        metric = source.read(run)
    except NoMetric as error:
        never_trained = f" {NEVER_TRAINED}" if run.observation and not run.observation.steps else ""
        return _failure(run, f"{error}{never_trained}"), None
    if not math.isfinite(metric):
        return _failure(run, f"Its {source.name} is {metric}. {remedy}", "diverged"), None
    return None, metric


def _seconds(run: CommandRun) -> Seconds:
    total, seen = run.process.seconds, run.observation
    if seen is None or seen.timing is None:
        return Seconds(total=total)
    setup = max(0.0, seen.timing.setup_seconds - run.lead_seconds)
    if not seen.complete:
        return Seconds(total=total, setup=setup)
    train, pauses = seen.steps / seen.timing.steps_per_second, seen.timing.pause_seconds
    return Seconds(total=total, setup=setup, train=train, eval=pauses, finish=max(0.0, total - setup - train - pauses))


def _training(run: CommandRun) -> ScriptTraining | None:
    seen = run.observation
    if seen is None:
        return None
    return ScriptTraining(
        torch_version=seen.torch_version,
        device=seen.device,
        processes=len({one.rank for one in run.observations if one.steps}),
        steps=seen.steps if seen.complete else None,
        steps_per_second=seen.steps_per_second if seen.complete else None,
        losses=seen.losses,
        loader_workers=seen.loader_workers,
        epoch_start_seconds=seen.timing.epoch_start_seconds if seen.timing else None,
    )


def _seeding(run: CommandRun) -> str:
    if run.script.takes_seed:
        return "The round's seed filled {seed} in the command."
    if run.observation and run.observation.seeding:
        return run.observation.seeding
    return "The round's seed was not applied. Put {seed} in the command to pass it on."


def _switch_outcome(name: str, observations: list[Observation]) -> SwitchOutcome:
    """A switch counts as having acted only if every process that trained has proved it."""
    key = f"train.{name}"
    if not observations:
        return SwitchOutcome(key=key, acted=False, reason=NOT_OBSERVED)
    if not observations[0].steps:
        return SwitchOutcome(key=key, acted=False, reason="the script never ran a backward pass")
    results = [result for one in observations for result in one.switches if result.name == name]
    if len(results) < len(observations):
        problems = [problem for one in observations for problem in one.problems]
        return SwitchOutcome(key=key, acted=False, reason=problems[0] if problems else "it left no proof that it acted")
    worst = min(results, key=lambda result: (not result.dropped, result.acted))
    acted = worst.acted and not worst.dropped
    in_part = not acted and any(result.acted for result in results)
    return SwitchOutcome(key=key, acted=acted, dropped=worst.dropped, reason=worst.detail, acted_in_part=in_part)


def _remarks(run: CommandRun) -> tuple[str, ...]:
    remarks = [problem for one in run.observations for problem in one.problems]
    if run.observation and not run.observation.steps:
        remarks.append(NEVER_TRAINED)
    if not all(one.complete for one in run.observations):
        remarks.append(NOT_SEEN_TO_THE_END)
    if run.process.left_running:
        remarks.append(
            "The command exited while processes that it had started were still running. They were ended, and their "
            "work is not in its time. Have the command wait for them."
        )
    return tuple(dict.fromkeys(remarks))


def _keep_used_gpus(sensors: Sensors, processes: int) -> None:
    """Leave idle GPUs out of the energy and utilisation. A command chooses its own GPUs, so their memory must tell."""
    before = {gpu.uuid: gpu.memory_bytes or 0 for gpu in sensors.samples[0].cards}
    readings = [gpu for sample in sensors.samples for gpu in sample.cards]
    used = sorted({gpu.uuid for gpu in readings if (gpu.memory_bytes or 0) - before[gpu.uuid] > USED_GPU_BYTES})
    if used:
        sensors.restrict_to(used * max(processes, 1))  # any rank may open a context on any of them


def _gpu_use(sensors: Sensors, seconds: Seconds) -> GpuUse | None:
    """Over the training steps if they were seen, else over the whole run."""
    start, end = seconds.setup or 0.0, seconds.total - (seconds.finish or 0.0)
    return gpu_use(sensors, start, end) if sensors.fullest(start, end) else None


def noise_of(run: CommandRun, cores: int) -> tuple[Noise, ...]:
    process = run.process
    is_measurable = process.other_cores * process.seconds > LEAST_BUSY_SECONDS
    return noise_flags(process.sensors, process.other_cores if is_measurable else 0.0, cores)
