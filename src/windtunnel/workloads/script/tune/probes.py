"""Runs the probes of `windtunnel tune` on a script: a few seconds of steps that predict its whole run's time."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from windtunnel.config.machine import Machine
from windtunnel.study.store.records import Measurement, Trial
from windtunnel.study.tune.search import Changes, OutOfTime
from windtunnel.system.errors import WindtunnelError
from windtunnel.system.files import write_atomically
from windtunnel.system.hashing import hash_json
from windtunnel.workloads.script.injected.protocol import Instructions, Observation
from windtunnel.workloads.script.launcher import Launcher
from windtunnel.workloads.script.measurement import NEVER_TRAINED, NOT_OBSERVED, measurement_of
from windtunnel.workloads.script.planning import script_digest
from windtunnel.workloads.script.settings import Script
from windtunnel.workloads.script.switch_table import as_overrides, switches_from
from windtunnel.workloads.script.tune.candidates import ScriptProbe, Traits
from windtunnel.workloads.script.verdicts import training_of

log = logging.getLogger(__name__)
PROBE_SECONDS = 2.0  # of steady steps
# A probe is the beginning of its whole run. Once it has taken this much longer than the fastest one, it can't win.
HOPELESS_FACTOR, HOPELESS_SECONDS = 1.2, 5.0
TOO_SLOW = "too_slow"
_KEPT = TypeAdapter(dict[str, ScriptProbe])


class ShortRun(NamedTuple):
    measurement: Measurement
    seen: Observation | None
    timed_out: bool
    last_lines: str


def run_briefly(
    launcher: Launcher, script: Script, switches: Mapping[str, Any], seed: int, timeout: float | None, machine: Machine
) -> ShortRun:
    """This also serves as the warm-up of the whole runs with these switches."""
    with launcher.run(script, Instructions(dict(switches), seed, PROBE_SECONDS), seed, timeout) as run:
        measurement = measurement_of(run, None, machine.cores)
        if measurement.status == "ok":
            run.keep_downloads()
        return ShortRun(measurement, run.observation, run.process.exit_status is None, run.output.last_lines())


def traits_of(first: ShortRun) -> Traits:
    """Read the short run of the script as written. Raise WindtunnelError if it shows that there is nothing to tune."""
    measurement, seen = first.measurement, first.seen
    if measurement.status != "ok" and not (first.timed_out and not (seen and seen.steps)):
        raise WindtunnelError(f"The script does not train as it is written. {measurement.error}")
    if seen is None or seen.timing is None or not seen.complete:
        lines = f" Its last lines:\n{first.last_lines}" if first.last_lines else ""
        raise WindtunnelError(_why_not_timed(first) + lines)
    training = measurement.script.training if measurement.script else None
    processes = training.processes if training else 1
    return Traits(seen.on_gpu, processes, seen.optimizer_steps is not None, seen.operators)


def _why_not_timed(first: ShortRun) -> str:
    seen = first.seen
    if first.timed_out:
        return (
            f"The command was stopped after {first.measurement.seconds.total:.0f} s, before any backward pass of "
            "PyTorch's. If it needs longer to start, raise --timeout."
        )
    if seen is None:
        return f"{NOT_OBSERVED}. `tune` needs a PyTorch script, and `windtunnel compare` judges any other command."
    if seen.problems:
        return f"{seen.problems[0]}."
    if not seen.complete:
        return "The process that trained was killed before it could be timed. Let the command wait for it."
    if not seen.steps:
        return NEVER_TRAINED
    return f"The command ended at step {seen.steps}, before its steps could be timed. Let it train for longer."


def predict(short: ShortRun, whole: Trial) -> tuple[float, float]:
    """Predict the seconds of a whole run with the short run's switches, and the part of them that its steps take.

    The set-up is the short run's, with its checks, captures and compilation. Evaluation and all that follows the last
    step are taken to last as long as in `whole`, the run as written. So is an epoch's start, if the probe saw none.
    """
    own, written, training = short.measurement.seconds, whole.seconds, training_of(whole)
    assert short.seen and short.seen.timing and own.setup is not None
    assert training and training.steps
    steps_seconds = training.steps / short.seen.timing.steps_per_second
    if short.seen.timing.epoch_start_seconds is None:
        steps_seconds += training.steps * (training.epoch_start_seconds or 0.0)
    if not short.seen.stopped:  # the script is so short that it ran whole
        return own.total, steps_seconds
    return own.setup + steps_seconds + (written.eval or 0.0) + (written.finish or 0.0), steps_seconds


def probe_of(short: ShortRun, asked: Changes, whole: Trial) -> ScriptProbe:
    measurement, seen = short.measurement, short.seen
    if short.timed_out:
        return ScriptProbe(changes=asked, status=TOO_SLOW)
    if measurement.status != "ok" or measurement.script is None:
        return ScriptProbe(changes=asked, status=measurement.status, error=measurement.error)
    if seen is None or seen.timing is None or not seen.complete:
        return ScriptProbe(changes=asked, status="failed", error=_why_not_timed(short))
    unused = [outcome for outcome in measurement.script.switches if not outcome.had_effect]
    reasons = {outcome.key: outcome.reason for outcome in unused}
    seconds, step_seconds = predict(short, whole)
    return ScriptProbe(
        changes={key: value for key, value in asked.items() if key not in reasons},
        status="ok",
        seconds=seconds,
        peak_gpu_bytes=measurement.peak_gpu_bytes,
        unused=reasons,
        fell_back=tuple(outcome.key for outcome in unused if outcome.dropped),
        steps_per_second=seen.timing.steps_per_second,
        step_seconds=step_seconds,
        loader_share=seen.timing.loader_wait_seconds * seen.timing.steps_per_second,
        loader_workers=seen.loader_workers,
    )


class Prober:
    """Call it with switches, by key, to probe them. It raises OutOfTime at the deadline, even mid-probe.

    Probes are kept for as long as `whole` is reused. The same command with more rounds then has the same finalists,
    and their finished trials count.
    """

    def __init__(self, launcher: Launcher, whole: Trial, first: ShortRun, sitting: str, deadline: float) -> None:
        """`whole` and `first` are the whole and the short run as written. `sitting` is this command's."""
        self._launcher, self._whole, self._deadline = launcher, whole, deadline
        self._script = Script.of(whole)
        name = hash_json([whole.id, whole.origin.sitting, script_digest(self._script, launcher, with_switches=True)])
        self._file = launcher.project.state / "probes" / f"{name[:20]}.json"
        self._seen: dict[str, ScriptProbe] = {}
        with suppress(FileNotFoundError, ValueError):
            kept = _KEPT.validate_json(self._file.read_bytes())
            self._seen = {key: probe.model_copy(update={"reused": True}) for key, probe in kept.items()}
        start = probe_of(first, {}, whole)
        if whole.origin.sitting == sitting:  # its time is then of today's machine, and no prediction
            start = start.model_copy(update={"seconds": whole.seconds.total})
        self._seen.setdefault("", start)
        self._told = {""}

    def __call__(self, changes: Changes) -> ScriptProbe:
        switches = switches_from(changes)
        key = " ".join(override.removeprefix("train.") for override in as_overrides(switches))
        if key not in self._seen:
            self._seen[key] = probe_of(self._run(switches), changes, self._whole)
            lasting = {name: probe for name, probe in self._seen.items() if probe.status in ("ok", TOO_SLOW)}
            write_atomically(self._file, _KEPT.dump_json(lasting))
        if key not in self._told:
            self._told.add(key)
            self._tell(key, self._seen[key])
        return self._seen[key]

    def _run(self, switches: Mapping[str, Any]) -> ShortRun:
        fastest = min(probe.seconds for probe in self._seen.values() if probe.seconds is not None)
        hopeless, left = HOPELESS_FACTOR * fastest + HOPELESS_SECONDS, self._deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        whole = self._whole
        short = run_briefly(self._launcher, self._script, switches, whole.seed, min(hopeless, left), whole.machine)
        if short.timed_out and left < hopeless:
            raise OutOfTime
        return short

    def _tell(self, name: str, probe: ScriptProbe) -> None:
        if probe.status == TOO_SLOW:
            log.info("Probe %s: stopped, as it took longer than the fastest whole run would.", name)
        elif probe.seconds is None:
            log.info("Probe %s: %s. %s", name, probe.status.replace("_", " "), probe.error)
        else:
            log.info("Probe %s: %.1f steps a second, %.1f s predicted", name, probe.steps_per_second, probe.seconds)
        for key, reason in probe.unused.items():
            log.info(
                "  %s %s: %s.", key, "fell back" if key in probe.fell_back else "had no effect", reason.rstrip(".")
            )
