"""Names a step's bottleneck, and the switch to try next."""

from windtunnel.config.machine import Machine
from windtunnel.config.outcome import StepProfile
from windtunnel.config.resolved import Config
from windtunnel.measure.peaks import peak_flops
from windtunnel.study.plan import Variant
from windtunnel.study.record import Bottleneck, Diagnosis
from windtunnel.study.resolve import best_amp, best_workers

# An overhead is the bottleneck from this share of the step; below it, removing it gains little.
THRESHOLD = 0.2
_SPENT: dict[Bottleneck, str] = {
    "data": "waiting for the loader",
    "copies": "copying batches to the GPU",
    "communication": "exchanging gradients between processes",
    "launch": "with the GPU idle, waiting for the host to launch its next kernel",
    "compute": "computing",
}


def diagnose(step: StepProfile, config: Config, variant: Variant, machine: Machine) -> Diagnosis:
    """`config` is the variant's, less any switch that stepped down."""
    split = step.split
    overheads: dict[Bottleneck, float] = {
        "data": split.data_wait,
        "copies": split.copies or 0.0,
        "communication": split.communication,
        "launch": split.launch_gaps or 0.0,
    }
    bottleneck = max(overheads, key=lambda name: overheads[name])
    if overheads[bottleneck] < THRESHOLD * step.step_seconds:
        bottleneck = "compute"
    share = overheads.get(bottleneck, split.compute) / step.step_seconds
    flops = variant.flops_per_image * step.images_per_second if variant.flops_per_image else None
    peak = peak_flops(machine.gpus[0].name, config.train.amp) if machine.gpus else None
    return Diagnosis(
        bottleneck=bottleneck,
        explanation=f"{share:.0%} of a step is spent {_SPENT[bottleneck]}.",
        try_next=_try_next(bottleneck, config, variant, machine),
        flops_per_second=flops,
        peak_share=flops / (peak * config.launch.processes) if flops and peak else None,
        ceiling_share=step.images_per_second / step.ceiling_images_per_second,
    )


def _try_next(bottleneck: Bottleneck, config: Config, variant: Variant, machine: Machine) -> str | None:
    train, on_gpu = config.train, bool(machine.gpus)
    capability = min((gpu.capability for gpu in machine.gpus), default=(0, 0))
    amp, workers = best_amp(capability, variant.has_batch_norm), best_workers(machine, config.launch.processes)
    can_compile = machine.can_compile and (not on_gpu or capability >= (7, 0))
    larger = f"train.batch_size={2 * train.batch_size}"
    worth_trying: dict[Bottleneck, dict[str, bool]] = {
        "data": {
            "train.data_on_device=true": not train.data_on_device,
            f"train.num_workers={workers}": workers > train.num_workers,
        },
        "copies": {
            "train.pin_memory=true": not train.pin_memory,
            "train.data_on_device=true": not train.data_on_device,
        },
        "communication": {f"train.accumulation={2 * train.accumulation}": True},
        "launch": {
            "train.cuda_graph=true": not variant.config.train.cuda_graph,
            "train.fused_optimizer=true": not train.fused_optimizer,
            larger: True,
        },
        "compute": {
            f"train.amp={amp}": amp != "off" and train.amp not in ("fp16", "bf16"),
            "train.channels_last=auto": not train.channels_last and "train.channels_last" not in variant.automatic,
            "train.compile=true": can_compile and not variant.config.train.compile,
            larger: on_gpu,
        },
    }
    return next((switch for switch, untried in worth_trying[bottleneck].items() if untried), None)
