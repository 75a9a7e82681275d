"""The changes that `windtunnel tune` tries on the classifier, in order: switches, batch size, then compilation."""

from collections.abc import Iterator

from windtunnel.config.presets import PRESETS
from windtunnel.config.resolved import Config
from windtunnel.study.tune.search import Changes, Probe, Search

# A larger batch puts accuracy at risk, so it must gain more than a switch.
LEAST_BATCH_GAIN = 0.05
# With fewer steps than this a run no longer learns as well, whatever its learning rate.
FEWEST_STEPS = 200


class ClassifierProbe(Probe):
    config: Config | None = None  # None if the plan refused it

    @property
    def trained(self) -> Config:
        """The config of a probe that ran, as the best one and every finalist did."""
        assert self.config is not None
        return self.config


def risk(probe: ClassifierProbe) -> int:
    return probe.trained.effective_batch


def try_candidates(search: Search[ClassifierProbe], samples: int, lr_factor: float | None) -> None:
    """`samples` are those of the whole run.

    `lr_factor` multiplies optim.lr each time the batch doubles. It is None for `auto`, which scales itself.
    """
    all_auto = PRESETS["switches_auto"] | {"train.compile": False}  # compiling is slow, so it is tried last
    if not search.improve(all_auto):
        for key, value in all_auto.items():  # one of them failed or slowed this model down
            search.improve({key: value})
    _shrink_to_cap(search, all_auto)
    for change in _alternatives(search):
        search.improve(change)
    while samples / (2 * search.best.trained.effective_batch) >= FEWEST_STEPS:
        if not search.improve(_doubled(search.best.trained, lr_factor), LEAST_BATCH_GAIN):
            break
    train = search.best.trained.train
    if train.fused_kernels and not train.compile:
        search.improve({"train.compile": True, "train.fused_kernels": True})
    search.improve({"train.compile": not train.compile, "train.fused_kernels": "auto"})


def _alternatives(search: Search[ClassifierProbe]) -> Iterator[Changes]:
    """Yield the choices that `auto` may have got wrong for this model, each relative to the best config so far."""

    def best() -> Config:
        return search.best.trained

    on_gpu = best().launch.device == "cuda"
    yield {"train.amp": "fp16" if best().train.amp == "bf16" and on_gpu else "bf16"}
    if on_gpu:
        yield {"train.cudnn_benchmark": not best().train.cudnn_benchmark}
    yield {"train.channels_last": not best().train.channels_last}
    if (accumulation := best().train.accumulation) > 1:
        yield {"train.accumulation": 1, "train.batch_size": accumulation * best().train.batch_size}
    if (ranks := best().launch.ranks) > 1:
        nodes = {"launch.nodes": 1} if best().launch.nodes > 1 else {}
        yield {"launch.processes": 1, "train.batch_size": best().process_batch * ranks} | nodes


def _shrink_to_cap(search: Search[ClassifierProbe], all_auto: Changes) -> None:
    """Smaller passes with more accumulation keep the effective batch."""
    batch, accumulation = search.best.trained.train.batch_size, search.best.trained.train.accumulation
    while not search.best_fits and batch % 2 == 0:
        batch, accumulation = batch // 2, accumulation * 2
        smaller = {"train.batch_size": batch, "train.accumulation": accumulation}
        if not search.improve(all_auto | smaller):
            search.improve(all_auto | smaller | {"train.data_on_device": False, "train.cuda_graph": False})


def _doubled(config: Config, lr_factor: float | None) -> Changes:
    changes: Changes = {"train.batch_size": 2 * config.train.batch_size}
    if lr_factor is not None:
        changes["optim.lr"] = config.optim.lr * lr_factor
    if (processes := config.launch.processes) > 1:  # `auto` would take fewer GPUs for the larger batch
        changes["launch.processes"] = processes
    return changes
