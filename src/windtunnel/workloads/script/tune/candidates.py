"""The switches that `windtunnel tune` tries on a script, in order.

Each probe costs a start of the script, so switches that go together share one, and what the probes so far have seen
rules out the rest. Switches that keep the arithmetic come first. The best of those is then a finalist of its own,
in case a lower precision loses the metric.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from windtunnel.config.machine import Machine
from windtunnel.config.switches import best_amp
from windtunnel.study.tune.search import Changes, Probe, Search
from windtunnel.workloads.script.switch_table import SCRIPT_SWITCH_BY_KEY

# Of the whole run's time. The first is the verdicts' usual margin. A change of the arithmetic must gain more.
LEAST_GAIN, LEAST_RISKY_GAIN = 0.03, 0.05
# Shares of a step that are spent waiting for the loader.
WORTH_WORKERS, BOUND_BY_WORKERS = 0.1, 0.3
MOST_WORKERS = 16
# Compiling takes tens of seconds, and seldom saves more than half of the steps' time.
WORTH_COMPILING_SECONDS = 45.0
MATRIX_PRODUCTS = ("MmBackward", "mmBackward")  # the second is in the names of Addmm and Bmm
_FOR_LAUNCHES = {"train.cuda_graph": True, "train.fused_optimizer": True}
_FOR_CONVOLUTIONS = {"train.channels_last": True, "train.cudnn_benchmark": True}


class ScriptProbe(Probe):
    """Its `changes` are the switches that acted."""

    unused: dict[str, str] = {}  # the other switches that it was given, each with the reason
    fell_back: tuple[str, ...] = ()  # those among them that were tried and turned off again
    steps_per_second: float | None = None
    step_seconds: float = 0.0  # the part of `seconds` that the steps take
    loader_share: float = 0.0  # of a step, spent waiting for a DataLoader
    loader_workers: int | None = None


@dataclass(frozen=True)
class Traits:
    """What was seen of the script as written."""

    on_gpu: bool
    processes: int
    has_optimizer: bool
    operators: Mapping[str, int]  # the number of autograd's nodes in the first step, as in {"MmBackward0": 2}

    def count(self, *parts: str) -> int:
        """Count the nodes that have one of these in their name."""
        return sum(number for name, number in self.operators.items() if any(part in name for part in parts))

    @property
    def is_compiled(self) -> bool:
        return self.count("CompiledFunction") > 0

    @property
    def hides_operators(self) -> bool:
        return self.is_compiled or not self.operators


def risky_changes(probe: ScriptProbe) -> tuple[tuple[str, object], ...]:
    """Return those of a probe's switches that change the arithmetic."""
    return tuple(sorted(item for item in probe.changes.items() if not SCRIPT_SWITCH_BY_KEY[item[0]].keeps_arithmetic))


class Candidates:
    """Call it with a search. `excluded` are the keys of switches that must stay off."""

    def __init__(self, traits: Traits, machine: Machine, has_metric: bool, excluded: Collection[str] = ()) -> None:
        self._traits, self._machine, self._has_metric = traits, machine, has_metric
        self._excluded = {*excluded}
        if not traits.on_gpu:
            self._excluded |= {key for key, row in SCRIPT_SWITCH_BY_KEY.items() if row.needs_gpu}
        if not traits.has_optimizer:
            self._excluded.add("train.fused_optimizer")
        if not (traits.count("Convolution") or traits.hides_operators):
            self._excluded |= _FOR_CONVOLUTIONS.keys()
        if traits.is_compiled:
            self._excluded |= {"train.compile", "train.fused_kernels"}
        if not traits.count("BatchNorm", "LayerNorm"):
            self._excluded.add("train.fused_kernels")
        self._unusable: set[tuple[str, object]] = set()  # settings that fell back or had no effect

    def __call__(self, search: Search[ScriptProbe]) -> None:
        self._search = search
        self._try_graph_and_loader()
        if self._is_bound_by_workers():
            return
        if not self._improve(_FOR_CONVOLUTIONS):
            self._try_without("train.cudnn_benchmark")  # autotuning may take longer than it saves
        self._try_compiling()
        if self._has_metric and self._try_precisions():
            self._try_compiling()
        if self._has_metric and self._is_long() and "train.compile" not in search.best.changes:
            self._improve({"train.fused_kernels": True}, LEAST_RISKY_GAIN)

    def _try_graph_and_loader(self) -> None:
        loader = self._loader_switches()
        unknown = _FOR_CONVOLUTIONS if self._traits.hides_operators else {}  # this probe shows whether they act
        improved = self._improve(_FOR_LAUNCHES | loader | unknown)
        if not improved and not self._try_without("train.cuda_graph") and loader:
            self._improve(_FOR_LAUNCHES)  # the workers were at fault
        elif not loader:
            self._improve(self._loader_switches())  # quicker steps may wait for a loader that kept up before

    def _try_precisions(self) -> bool:
        """TF32 comes first, so that half precision must beat it, and so that it is there to fall back on."""
        traits, before = self._traits, self._search.best
        half = "bf16"
        if traits.on_gpu:
            capability = min((gpu.capability for gpu in self._machine.gpus), default=(0, 0))
            half = best_amp(capability, stock_batch_norm=False)
            # Convolutions use TF32 by default, so it serves only matrix products.
            if capability >= (8, 0) and traits.count(*MATRIX_PRODUCTS) >= traits.count("Convolution"):
                self._try_precision({"train.amp": "tf32"})
        # Under any autocast, cuDNN's RNNs compute in fp16, so bf16 would fall back.
        is_possible = half != "off" and not (half == "bf16" and traits.count("CudnnRnn"))
        if is_possible and "train.amp" not in self._excluded:
            self._try_precision({"train.amp": half, "train.channels_last": True})
        return self._search.best is not before

    def _try_precision(self, wanted: Changes) -> None:
        """If the host and the GPU take about as long, neither shorter kernels nor a graph gains anything alone."""
        graph = {"train.cuda_graph": True}
        if self._improve(wanted, LEAST_RISKY_GAIN):
            # With shorter kernels, the launches or the loader may now be the limit.
            self._improve(graph | self._loader_switches())
        elif "train.amp" in self._asked and self._new(graph):
            alone = self._search.latest
            if alone.status == "ok" and "train.amp" not in alone.unused:
                self._improve(wanted | graph, LEAST_RISKY_GAIN)

    def _try_compiling(self) -> None:
        if self._is_long():
            self._improve({"train.compile": True})

    def _try_without(self, suspect: str) -> bool:
        """After a probe that did not pay, try it without one switch. If that one never acted, this was measured."""
        if suspect not in self._asked or suspect in self._search.latest.unused:
            return False
        return self._improve({key: value for key, value in self._asked.items() if key != suspect})

    def _loader_switches(self) -> Changes:
        best = self._search.best
        if best.loader_workers is None or best.loader_share < WORTH_WORKERS:
            return {}
        spare_cores = self._machine.cores // self._traits.processes - 2  # one trains, and one pins the batches
        workers = max(min(spare_cores, MOST_WORKERS), best.loader_workers, 1)
        return {"train.num_workers": workers, "train.pin_memory": True}

    def _is_bound_by_workers(self) -> bool:
        """Workers read while the model computes, so if they can't keep up, a faster model gains nothing."""
        return bool(self._search.best.loader_workers) and self._search.best.loader_share > BOUND_BY_WORKERS

    def _is_long(self) -> bool:
        return self._search.best.step_seconds >= WORTH_COMPILING_SECONDS

    def _new(self, wanted: Changes) -> Changes:
        """Return those of these switches that the best probe lacks, and that may act."""
        known = {*self._search.best.changes.items(), *self._unusable}
        return {key: value for key, value in wanted.items() if key not in self._excluded and (key, value) not in known}

    def _improve(self, wanted: Changes, gain: float = LEAST_GAIN) -> bool:
        self._asked = self._new(wanted)
        if not self._asked:
            return False
        improved = self._search.improve(self._asked, gain)
        self._unusable |= {item for item in self._asked.items() if item[0] in self._search.latest.unused}
        return improved
