"""Names the bottleneck of a profiled step, and the change of parameters to try next.

The table of switches says which ones are possible here, and suggests those that name the bottleneck in `helps_with`.
This module adds the advice that needs more than that, such as a number of workers.
"""

from windtunnel.config.machine import Machine
from windtunnel.config.outcome import StepProfile, StepSplit
from windtunnel.config.resolved import Config
from windtunnel.config.switch_row import Situation
from windtunnel.config.switches import HALF_DTYPES, HAS_JPEG_DECODERS, SWITCHES, best_amp, best_workers
from windtunnel.measure.bottleneck import find_bottleneck
from windtunnel.measure.peaks import peak_flops
from windtunnel.study.planning.plan import Variant
from windtunnel.study.store.records import Bottleneck, Diagnosis
from windtunnel.study.verdicts.comparability import gpus_used

_SPENT: dict[Bottleneck, str] = {
    "data": "waiting for the loader",
    "copies": "copying batches to the GPU",
    "communication": "exchanging gradients between processes",
    "launch": "with the GPU idle, waiting for the host to launch its next kernel",
    "compute": "computing",
}
NO_KERNELS = (
    "The profiler recorded no GPU kernels, so CUPTI probably failed. Look for its error in the profile's log, "
    "and stop any other profiler, such as Nsight or DCGM."
)
Changes = dict[str, bool]  # as for -S, in the order to try them, and whether each applies
Advice = dict[Bottleneck, Changes]


def diagnose(step: StepProfile, config: Config, variant: Variant, machine: Machine) -> Diagnosis:
    """Diagnose a profile. `config` is what ran: the variant's, without any switch that fell back."""
    bottleneck: Bottleneck | None = None
    explanation, try_next = NO_KERNELS, None
    if step.split is not None:
        bottleneck, explanation = find_bottleneck(
            _parts(step.split), step.step_seconds, step.loader_seconds, lambda part: _spent(part, config)
        )
        try_next = _try_next(bottleneck, config, variant, machine)
    flops = variant.flops_per_image * step.images_per_second if variant.flops_per_image else None
    peak = peak_flops(machine.gpus[0].name, config.train.amp) if machine.gpus else None
    return Diagnosis(
        bottleneck=bottleneck,
        explanation=explanation,
        try_next=try_next,
        flops_per_second=flops,
        peak_share=flops / (peak * gpus_used(config.launch, machine)) if flops and peak else None,
        ceiling_share=step.images_per_second / step.ceiling_images_per_second,
    )


def _parts(split: StepSplit) -> dict[Bottleneck, float]:
    return {
        "data": split.data_wait,
        "copies": split.copies or 0.0,
        "communication": split.communication,
        "launch": split.launch_gaps or 0.0,
        "compute": split.compute,
    }


def _spent(bottleneck: Bottleneck, config: Config) -> str:
    if bottleneck == "data" and config.data.stream:
        return "waiting for images to be read from disk and decoded"
    if bottleneck == "copies" and config.train.activations == "offload":
        return "copying activations and batches between the GPU and the host"
    if bottleneck == "communication" and config.launch.data_parallel:
        return "copying the model, batches and gradients between GPUs"
    return _SPENT[bottleneck]


def _try_next(bottleneck: Bottleneck, config: Config, variant: Variant, machine: Machine) -> str | None:
    situation = Situation(config.train, config.launch, machine, config.data.stream, variant.has_batch_norm)
    planned = variant.config_as(Config).train  # a switch that fell back is still on there, and is not suggested
    possible = {switch.name for switch in SWITCHES if not (switch.is_on(planned) or switch.blocked_by(situation))}
    from_table = {f"{s.key}=true": s.name in possible for s in SWITCHES if bottleneck in s.helps_with}
    advise = _for_loading if bottleneck in ("data", "copies") else _for_stepping
    worth_trying = advise(situation, variant, possible, from_table)[bottleneck]
    return next((change for change, applies in worth_trying.items() if applies), None)


def _for_loading(situation: Situation, variant: Variant, possible: set[str], from_table: Changes) -> Advice:
    train, machine, processes = situation.train, situation.machine, situation.launch.processes
    workers = best_workers(machine, processes)
    if situation.streamed and workers <= train.num_workers:  # decoding can use more workers than a loader usually does
        workers = min(2 * train.num_workers, machine.cores // processes - 1)
    can_decode = "gpu_decode" in possible and situation.capability in HAS_JPEG_DECODERS
    return {
        "data": {
            **from_table,
            "train.gpu_decode=true": can_decode and "train.gpu_decode" not in variant.automatic,
            f"train.num_workers={workers}": workers > train.num_workers,
            "data.stream=auto": situation.streamed and not _is_as_auto("data.stream", variant),
        },
        "copies": {
            "train.activations=recompute": train.activations == "offload",
            "train.pin_memory=true": "pin_memory" in possible and not train.data_on_device,
            **from_table,
        },
    }


def _for_stepping(situation: Situation, variant: Variant, possible: set[str], from_table: Changes) -> Advice:
    train, data_parallel = situation.train, bool(situation.launch.data_parallel)
    amp = best_amp(situation.capability, variant.has_batch_norm and not train.fused_kernels)
    unmeasured = possible - {key.removeprefix("train.") for key in variant.measured}
    larger_batch = f"train.batch_size={2 * train.batch_size}"
    return {
        "communication": {
            # DataParallel exchanges everything in each pass, so accumulating saves it nothing.
            "launch.data_parallel=0": data_parallel,
            **from_table,
            f"train.accumulation={2 * train.accumulation}": True,
        },
        "launch": {
            "launch.data_parallel=0": data_parallel,
            "train.cuda_graph=true": "cuda_graph" in possible,
            **from_table,
            larger_batch: True,
        },
        "compute": {
            f"train.amp={amp}": amp != "off" and train.amp not in HALF_DTYPES,
            "train.channels_last=auto": not train.channels_last and not _is_as_auto("train.channels_last", variant),
            "train.activations=keep": train.activations == "recompute",
            "train.fused_kernels=true": "fused_kernels" in unmeasured and train.cuda_graph and not train.compile,
            "train.compile=true": "compile" in unmeasured and not train.fused_kernels,
            **from_table,
            larger_batch: situation.on_gpu,
        },
    }


def _is_as_auto(key: str, variant: Variant) -> bool:
    """Return whether the key already has the value that `auto` gives it."""
    return key in variant.automatic or key in variant.same_as_auto
