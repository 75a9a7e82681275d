"""Why a step takes as long as it does."""

from windtunnel.config.outcome import StepProfile
from windtunnel.report import numbers as n
from windtunnel.report.blocks import Bar, Bars, Block, Code, Fold, Link, Notes, Span, Table, explained, folded, table
from windtunnel.report.wording import gathered
from windtunnel.study.record import Diagnosis, Profile
from windtunnel.study.results import Results

PARTS = {
    "data_wait": "Waiting for data",
    "compute": "Compute",
    "copies": "Copies",
    "launch_gaps": "Launch gaps",
    "communication": "Communication",
}
LONGEST_KERNEL = 160  # characters: C++ templates run to thousands, and the trace has them whole


def steps(results: Results) -> list[Block]:
    profiles = results.profiles
    measured = [(profile, profile.step) for profile in profiles if profile.step]
    failed = [(p.variant, f"It could not be profiled. {p.error or ''}") for p in profiles if p.status != "ok"]
    failed += [
        (profile.variant, f"It was profiled with {step.key} turned off: {step.reason}")
        for profile in profiles
        for step in profile.step_downs
    ]
    warnings = [Notes(gathered(failed, len(results.plan.variants)), warning=True)] if failed else []
    if not measured:
        return [*warnings]
    key = (
        "From a short profile of each variant, in a process of its own. The ceiling is the same step on a batch "
        "that already lies on the device. A switch to try is a suggestion, not a measured gain."
    )
    totals = "Times and calls are totals over the traced steps. Traces open in Perfetto."
    parts = [(p.variant, _parts(p, step)) for p, step in measured]
    return [
        _split(measured),
        *explained(table(((p.variant, _diagnosis(p.diagnosis)) for p in profiles if p.diagnosis), True), key),
        *explained(table((p.variant, _totals(p, step)) for p, step in measured), totals),
        *folded("A step in figures", table(parts)),
        *folded("Top kernels", [_kernels(p, step) for p, step in measured if step.top_kernels]),
        *warnings,
    ]


def _split(measured: list[tuple[Profile, StepProfile]]) -> Bars:
    known = [part for part in PARTS if any(getattr(step.split, part) for _, step in measured)]
    rows = [
        Bar(profile.variant, [getattr(step.split, part) for part in known], n.milliseconds(step.step_seconds))
        for profile, step in measured
    ]
    return Bars("step-split", "Time of one step", rows, [PARTS[part] for part in known])


def _diagnosis(found: Diagnosis) -> dict[str, Span]:
    return {
        "Bottleneck": f"{found.bottleneck.capitalize()}. {found.explanation}",
        "Try next": Code(found.try_next) if found.try_next else n.UNKNOWN,
        "Of the ceiling": n.share(found.ceiling_share),
        "Of peak FLOP/s": n.share(found.peak_share),
    }


def _totals(profile: Profile, step: StepProfile) -> dict[str, Span]:
    return {
        "Steps traced": n.whole(step.steps),
        "CPU time": n.duration(step.cpu_seconds),
        "CUDA time": n.duration(step.cuda_seconds),
        "Kernel calls": n.whole(step.kernel_calls),
        "Peak host memory": n.size(step.peak_cpu_bytes),
        "Peak GPU memory": n.size(step.peak_gpu_bytes),
        "Trace": Link("trace", profile.trace) if profile.trace else n.UNKNOWN,
    }


def _parts(profile: Profile, step: StepProfile) -> dict[str, Span]:
    return {
        **{label: n.milliseconds(getattr(step.split, part)) for part, label in PARTS.items()},
        "Images/s": n.whole(step.images_per_second),
        "Ceiling": n.whole(step.ceiling_images_per_second),
        "Arithmetic": n.flops(profile.diagnosis.flops_per_second if profile.diagnosis else None),
    }


def _kernels(profile: Profile, step: StepProfile) -> Fold:
    rows: list[list[Span]] = [
        [Code(_cut(kernel.name)), n.figure(kernel.calls, 2), n.milliseconds(kernel.seconds)]
        for kernel in step.top_kernels
    ]
    kind = "Kernel" if profile.config.launch.device == "cuda" else "Operator"
    return Fold(profile.variant, [Table([kind, "Calls per step", "Time per step"], rows)])


def _cut(name: str) -> str:
    return name if len(name) <= LONGEST_KERNEL else f"{name[:LONGEST_KERNEL]}…"
