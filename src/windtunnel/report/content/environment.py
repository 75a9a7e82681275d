"""The machine that a study ran on, where its code came from, and the lists of its variants and trials."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterable

from windtunnel.config.machine import Machine
from windtunnel.report import numbers as n
from windtunnel.report.blocks import Block, Code, Facts, Span, folded, table
from windtunnel.report.wording import ENDINGS
from windtunnel.study.planning.plan import Plan
from windtunnel.study.results.folder import Results
from windtunnel.study.store.records import Trial


def hardware(plan: Plan) -> str:
    """Return a phrase such as `2 nodes with NVIDIA H100 each`."""
    devices = _gpus(plan.machine) or f"a CPU ({plan.machine.cpu})"
    nodes = {variant.launch.nodes for variant in plan.variants}
    if nodes == {1}:
        return devices
    return f"{count_range(nodes, 'node')} with {devices} each"


def rounds(results: Results) -> str:
    return count_range((variant.trials for variant in results.summary.variants), "round")


def count_range(counts: Iterable[int], noun: str) -> str:
    """Return a phrase such as `3 epochs` or `3 to 5 epochs`."""
    low, *higher = sorted(set(counts))
    return f"{low} to {n.counted(higher[-1], noun)}" if higher else n.counted(low, noun)


def distinct(words: Iterable[str]) -> str:
    """List each of the words once, in their order."""
    return n.listed(list(dict.fromkeys(words)))


def _gpus(machine: Machine) -> str:
    counts = Counter(gpu.name for gpu in machine.gpus)
    return n.listed([f"{count} × {name}" if count > 1 else name for name, count in counts.items()])


def facts(results: Results) -> Facts:
    machine, origins = results.plan.machine, [trial.origin for trial in results.trials]
    days = sorted({origin.started[:10] for origin in origins})
    # Revisions are named with their variants. What was checked out meanwhile did not run.
    checked_out = [origin.git_commit for origin in origins if "script.revision" not in origin.overrides]
    values = {
        "GPU": _gpus(machine) or "none",
        "GPU memory": distinct(n.size(gpu.memory_bytes) for gpu in machine.gpus if gpu.memory_bytes),
        "Compute capability": distinct("{}.{}".format(*gpu.capability) for gpu in machine.gpus),
        "Driver": machine.driver,
        "CPU": f"{machine.cpu}, {n.counted(machine.cores, 'usable core')}",
        # A script may run in another environment.
        "Windtunnel's libraries": ", ".join(f"{name} {version}" for name, version in machine.libraries.items()),
        "Variables": ", ".join(f"{name}={value}" for name, value in machine.variables.items()),
        "Measured": " to ".join(dict.fromkeys(days[:1] + days[-1:])),
        "Git commit": distinct(commit[:12] for commit in checked_out if commit),
        "DVC experiment": distinct(origin.dvc_experiment for origin in origins if origin.dvc_experiment),
        "Container image": distinct(origin.image for origin in origins if origin.image),
        "Data digest": distinct(trial.data_digest[:12] for trial in results.trials if trial.data_digest),
    }
    return Facts([(label, value) for label, value in values.items() if value])


def listings(results: Results, further_cells: Callable[[Trial], dict[str, Span]]) -> list[Block]:
    """Return the folded tables of variants and of trials. `further_cells` adds the workload's columns to a trial."""
    changes = [(v.name, {"Differs from the defaults in": _changes(v.changes)}) for v in results.plan.variants]
    trials = [(trial.variant, _trial_cells(trial) | further_cells(trial)) for trial in results.trials]
    return [*folded("Each variant's parameters", table(changes, worded=True)), *folded("Every trial", table(trials))]


def _changes(changes: dict[str, str]) -> Span:
    return Code(shlex.join(f"{key}={value}" for key, value in changes.items())) if changes else "nothing"


def _trial_cells(trial: Trial) -> dict[str, Span]:
    outcome = ENDINGS[trial.status]
    return {
        "Seed": str(trial.seed),
        "Outcome": f"{outcome}, resumed" if trial.resumed else outcome,
        "Total time": n.duration(None if trial.resumed else trial.seconds.total),
    }
