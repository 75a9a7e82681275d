"""What was trained, and on what."""

from collections import Counter
from collections.abc import Iterable

from windtunnel.config.machine import Machine
from windtunnel.config.resolved import DataConfig
from windtunnel.report import numbers as n
from windtunnel.report.blocks import Block, Code, Facts, Span, folded, table
from windtunnel.report.wording import ENDINGS
from windtunnel.study.plan import Plan
from windtunnel.study.record import Trial
from windtunnel.study.results import Results

DATA = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "digits": "scikit-learn's digits",
    "synthetic": "synthetic data",
}
MODELS = {"resnet18": "ResNet-18", "tiny": "the tiny CNN"}


def sentence(results: Results) -> str:
    plan, configs = results.plan, [variant.config for variant in results.plan.variants]
    models = _some(MODELS.get(config.model.name, config.model.name) for config in configs)
    data = _some(_data(config.data) for config in configs)
    epochs = _range((config.train.epochs for config in configs), "epoch")
    rounds = _range((variant.trials for variant in results.summary.variants), "round")
    hardware = _cards(plan.machine) or f"a CPU ({plan.machine.cpu})"
    return " ".join([f"The study trains {models} on {data} for {epochs}, in {rounds}, on {hardware}.", *_limits(plan)])


def _limits(plan: Plan) -> Iterable[str]:
    data = [variant.config.data for variant in plan.variants]
    small = any(v.config.data.name == "digits" or v.config.model.name == "tiny" for v in plan.variants)
    if small and not plan.machine.gpus:
        yield "This is a stand-in on a machine without a GPU: it does not tell what pays on one."
    if any(one.name == "synthetic" for one in data):
        yield "Synthetic data is for timing only."
    if held := [f"{n.setting(one.holdout)}%" for one in data if one.holdout]:
        whose = "Accuracy is" if len(held) == len(data) else "Some variants' accuracy is"
        yield f"{whose} on a held-out {_some(held)} of the training images, not on the test set."


def _some(words: Iterable[str]) -> str:
    return n.listed(list(dict.fromkeys(words)))


def _data(data: DataConfig) -> str:
    part = f"{n.setting(data.fraction)}% of " if data.fraction < 1 else ""
    return f"{part}{DATA.get(data.name, data.name)}{f' at {data.image_size} px' if data.image_size else ''}"


def _range(counts: Iterable[int], noun: str) -> str:
    low, *higher = sorted(set(counts))
    return f"{low} to {n.counted(higher[-1], noun)}" if higher else n.counted(low, noun)


def _cards(machine: Machine) -> str:
    counts = Counter(gpu.name for gpu in machine.gpus)
    return n.listed([f"{count} × {name}" if count > 1 else name for name, count in counts.items()])


def environment(results: Results) -> list[Block]:
    machine, origins = results.plan.machine, [trial.origin for trial in results.trials]
    days = sorted({origin.started[:10] for origin in origins})
    facts = {
        "GPU": _cards(machine) or "none",
        "GPU memory": _some(n.size(gpu.memory_bytes) for gpu in machine.gpus if gpu.memory_bytes),
        "Compute capability": _some("{}.{}".format(*gpu.capability) for gpu in machine.gpus),
        "Driver": machine.driver,
        "CPU": f"{machine.cpu}, {n.counted(machine.cores, 'usable core')}",
        "Libraries": ", ".join(f"{name} {version}" for name, version in machine.libraries.items()),
        "Variables": ", ".join(f"{name}={value}" for name, value in machine.variables.items()),
        "Measured": " to ".join(dict.fromkeys(days[:1] + days[-1:])),
        "Git commit": _some(origin.git_commit[:12] for origin in origins if origin.git_commit),
        "DVC experiment": _some(origin.dvc_experiment for origin in origins if origin.dvc_experiment),
        "Data digest": _some(trial.data_digest[:12] for trial in results.trials),
    }
    changes = [(v.name, {"Differs from the defaults in": _spelled(v.changes)}) for v in results.plan.variants]
    return [
        Facts([(label, value) for label, value in facts.items() if value]),
        *folded("Each variant's parameters", table(changes, worded=True)),
        *folded("Every trial", table((trial.variant, _trial(trial)) for trial in results.trials)),
    ]


def _spelled(changes: dict[str, str]) -> Span:
    return Code(" ".join(f"{key}={value}" for key, value in changes.items())) if changes else "nothing"


def _trial(trial: Trial) -> dict[str, Span]:
    return {
        "Seed": str(trial.seed),
        "Outcome": ENDINGS[trial.status],
        "Total time": n.duration(trial.seconds.total),
        "Images/s": n.whole(trial.images_per_second),
        "Accuracy": n.percent(None if trial.config.data.name == "synthetic" else trial.accuracy),
    }
