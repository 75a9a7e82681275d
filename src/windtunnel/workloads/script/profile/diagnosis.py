"""Names the bottleneck of a script's step, and says what to try, as commands that can be pasted."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from windtunnel.config.machine import Machine
from windtunnel.config.switches import HALF_DTYPES, best_amp, best_workers
from windtunnel.measure.bottleneck import find_bottleneck
from windtunnel.system.redaction import hide
from windtunnel.workloads.script.injected.protocol import Observation
from windtunnel.workloads.script.profile.record import Advice, ScriptBottleneck, ScriptProfile, ScriptSplit, WaitingLine
from windtunnel.workloads.script.profile.step_trace import StepTrace
from windtunnel.workloads.script.switch_table import as_overrides

NO_KERNELS = (
    "The profiler recorded no GPU kernels, so it is unknown where the step goes. CUPTI probably failed: stop any other "
    "profiler, such as Nsight or DCGM, and check that this user may read the GPU's performance counters."
)
_SPENT: dict[ScriptBottleneck, str] = {
    "data": "waiting for the DataLoader",
    "copies": "copying between the host and the GPU",
    "communication": "exchanging data between processes or GPUs",
    "synchronisation": "with the GPU idle, because the host waits for its results before it launches more work",
    "launch": "with the GPU idle, while the host runs Python and launches kernels",
    "compute": "computing",
}


@dataclass(frozen=True)
class Situation:
    """A run whose steps were timed and traced."""

    command: str  # as a shell takes it, without secrets
    switches: Mapping[str, Any]  # that were asked for in the profiled run
    observation: Observation
    processes: int
    machine: Machine


def diagnose(situation: Situation, trace: bytes) -> ScriptProfile:
    """`trace` is the profiler's JSON, in which names are not always escaped."""
    seen = situation.observation
    assert seen.timing is not None
    steps = StepTrace(json.loads(trace.decode(errors="replace"), strict=False)["traceEvents"], seen.on_gpu)
    step_seconds = 1 / seen.timing.steps_per_second
    split = steps.split(step_seconds, seen.timing.loader_wait_seconds)
    bottleneck, explanation = bottleneck_of(split, step_seconds, seen.loader_seconds)
    lines, kernel_calls = steps.waiting_lines(seen.waiting_lines), steps.trace.kernel_calls()
    return ScriptProfile(
        command=situation.command,
        torch_version=seen.torch_version,
        device=seen.device or "",
        processes=situation.processes,
        setup_seconds=seen.timing.setup_seconds,
        steps_per_second=seen.timing.steps_per_second,
        step_seconds=step_seconds,
        timed_steps=seen.timing.steady_steps,
        traced_steps=steps.steps,
        losses=seen.losses,
        peak_gpu_bytes=seen.peak_gpu_bytes,
        peak_cpu_bytes=seen.peak_cpu_bytes,
        loader_workers=seen.loader_workers,
        loader_seconds=seen.loader_seconds,
        split=split,
        kernel_calls=kernel_calls / steps.steps if kernel_calls else None,
        top_kernels=steps.trace.top_kernels(),
        waiting_lines=lines,
        bottleneck=bottleneck,
        explanation=explanation,
        advice=advise(bottleneck, lines, situation),
        notes=_notes(seen, situation.machine),
    )


def _notes(seen: Observation, machine: Machine) -> tuple[str, ...]:
    notes = [f"train.{result.name} did not act: {result.detail}" for result in seen.switches if not result.acted]
    if machine.gpus and seen.device == "cpu":
        notes.append("The script computes its loss on the CPU, although this machine has a GPU. Check its arguments.")
    return tuple(hide(note) for note in (*notes, *seen.problems))


def bottleneck_of(
    split: ScriptSplit | None, step_seconds: float, loader_seconds: float | None
) -> tuple[ScriptBottleneck | None, str]:
    """Return the bottleneck, and its explanation."""
    if split is None:
        return None, NO_KERNELS
    parts: dict[ScriptBottleneck, float] = {
        "data": split.data_wait,
        "copies": split.copies or 0.0,
        "communication": split.communication,
        "synchronisation": split.synchronisation or 0.0,
        "launch": split.launch_gaps or 0.0,
        "compute": split.compute,
    }
    return find_bottleneck(parts, step_seconds, loader_seconds, _SPENT.__getitem__)


def advise(bottleneck: ScriptBottleneck | None, waiting_lines: Sequence[WaitingLine], situation: Situation) -> Advice:
    text, more = (_for_waits(waiting_lines), {}) if bottleneck == "synchronisation" else _remedy(bottleneck, situation)
    tune_command = f"windtunnel tune -- {situation.command}"
    if not more:
        return Advice(text=text, tune_command=tune_command)
    dropped = {result.name for result in situation.observation.switches if result.dropped}
    kept = {name: value for name, value in situation.switches.items() if name not in dropped}
    overrides = as_overrides(kept | more)
    options = " ".join(f"-S {override}" for override in overrides)
    command = situation.command.replace("{seed}", "0").replace("{out}", "out")  # `exec` fills no placeholders
    exec_command = f"windtunnel exec {options} -- {command}"
    return Advice(text=text, switches=tuple(overrides), exec_command=exec_command, tune_command=tune_command)


def _remedy(bottleneck: ScriptBottleneck | None, situation: Situation) -> tuple[str, dict[str, Any]]:
    """Return what to do, and the further switches that do it."""
    match bottleneck:
        case "data":
            return _for_the_loader(situation)
        case "copies":
            return _for_copies(situation)
        case "launch":
            return _for_launches(situation)
        case "compute":
            return _for_compute(situation)
        case "communication":
            return "Exchange gradients less often: use a larger batch, or accumulate under DDP's no_sync().", {}
    return "Tuning times the switches directly, so it needs no profiler.", {}


def _for_the_loader(situation: Situation) -> tuple[str, dict[str, Any]]:
    workers, now = best_workers(situation.machine, situation.processes), situation.observation.loader_workers or 0
    if workers <= now or "num_workers" in situation.switches:
        return "Make a sample cheaper to load: decode and resize the data once, or keep it in memory.", {}
    switches: dict[str, Any] = {"num_workers": workers}
    if situation.observation.on_gpu:
        switches["pin_memory"] = True
    return f"Give the DataLoader more workers than its {now}.", switches


def _for_copies(situation: Situation) -> tuple[str, dict[str, Any]]:
    if situation.observation.loader_workers is None or "pin_memory" in situation.switches:
        return "Copy less: keep the data on the GPU, or send it as uint8 from pinned memory and convert it there.", {}
    return "Pin the batches, and copy them with non_blocking=True.", {"pin_memory": True}


def _for_waits(waiting_lines: Sequence[WaitingLine]) -> str:
    longest = waiting_lines[0]
    where = f" at {longest.place}" if longest.place else ""
    if longest.operation in ("aten::to", "aten::copy_"):
        text = f"The copy{where} blocks the host. Copy less often, or to the GPU with non_blocking=True."
    elif longest.operation.startswith("cuda"):
        text = f"Remove the call of synchronize(){where}, or make it only every few dozen steps."
    else:
        text = f"Remove the wait{where}: keep the value in a tensor on the GPU, and read it every few dozen steps."
    if len(waiting_lines) > 1:
        text += " Remove the other waits too, or the host will wait there instead."
    return text


def _for_launches(situation: Situation) -> tuple[str, dict[str, Any]]:
    own_batches = ""
    if situation.observation.loader_workers is None:
        own_batches = " The script has no DataLoader, so the time that it takes to make a batch is in this share too."
    if "cuda_graph" not in situation.switches:
        return f"Replay the model's kernels as a CUDA graph.{own_batches}", {"cuda_graph": True}
    if "fused_optimizer" not in situation.switches and situation.observation.optimizer_steps:
        return f"Fuse the optimiser's kernels.{own_batches}", {"fused_optimizer": True}
    return f"Use a larger batch, or do less in Python on each step.{own_batches}", {}


def _for_compute(situation: Situation) -> tuple[str, dict[str, Any]]:
    gpus = situation.machine.gpus
    if situation.observation.on_gpu and gpus and situation.switches.get("amp") not in HALF_DTYPES:
        amp = best_amp(gpus[0].capability, False)
        if amp != "off":
            return "Use mixed precision, unless the script already does. It may change the metric.", {"amp": amp}
    if "compile" not in situation.switches and situation.machine.can_compile:
        return "Compile the model, if the run is long enough to repay the compilation.", {"compile": True}
    return "The usual switches have no more to give. What is left is a cheaper model, or faster hardware.", {}
