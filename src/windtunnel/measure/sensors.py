"""Samples the GPUs and the host during a trial, from outside the training processes.

`launch.monitor` takes the readings. A trial's energy, utilisation and signs of noise are then computed from them.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

import psutil

from windtunnel.measure import nvml
from windtunnel.measure.host_load import HostLoad
from windtunnel.measure.sample import GpuSample, Sample

RELEASE_SECONDS = 3.0


class Sensors:
    """The readings of one launch. Their clock starts when this is created, so create it just before the launch."""

    def __init__(self, handles: list[Any]) -> None:
        self._handles = handles
        self._ranks_on: Counter[str] = Counter()
        self.samples: list[Sample] = []
        self._host_load = HostLoad()
        self.began = time.monotonic()
        self.read()

    def restrict_to(self, uuids: Sequence[str]) -> None:
        """Keep only the GPUs that the ranks use, in earlier readings too. `uuids` has each rank's, as CUDA gives it."""
        # CUDA and NVML number the GPUs differently, and CUDA may give a MIG slice the UUID of its whole GPU.
        nvml_names = {nvml.uuid(nvml.whole_gpu(handle)): nvml.uuid(handle) for handle in self._handles}
        nvml_names |= {uuid.removeprefix("MIG-"): uuid for uuid in nvml_names.values()}
        self._ranks_on = Counter(nvml_names.get(uuid, uuid) for uuid in uuids)
        self._handles = [handle for handle in self._handles if nvml.uuid(handle) in self._ranks_on]
        self.samples = [
            sample.model_copy(update={"cards": tuple(gpu for gpu in sample.cards if gpu.uuid in self._ranks_on)})
            for sample in self.samples
        ]

    def read(self) -> Sample:
        sample = Sample(
            elapsed=time.monotonic() - self.began,
            cpu_percent=psutil.cpu_percent(),
            host_memory_bytes=psutil.virtual_memory().used,
            cards=tuple(nvml.read(handle) for handle in self._handles),
        )
        self.samples.append(sample)
        self._host_load.update()
        return sample

    def wait_until_released(self) -> None:
        """Wait, for a limited time, until the GPUs have no more processes than they had before the launch.

        The driver may still be freeing a process that has ended, and the next launch would take it for another program.
        """
        before = {gpu.uuid: gpu.processes or 0 for gpu in self.samples[0].cards}
        deadline = time.monotonic() + RELEASE_SECONDS
        while time.monotonic() < deadline:
            if all((gpu.processes or 0) <= before[gpu.uuid] for gpu in map(nvml.read, self._handles)):
                return
            time.sleep(0.02)

    def energy_until(self, elapsed: float) -> float | None:
        """Return the joules since the launch, from the GPUs' own counters, interpolated between readings."""
        counters = self._series(lambda gpu: gpu.energy_joules, sum)
        for (before, low), (after, high) in pairwise(counters):
            if elapsed <= after:
                return low + (high - low) * (elapsed - before) / (after - before) - counters[0][1]
        return counters[-1][1] - counters[0][1] if len(counters) > 1 else None

    def mean(self, field: str, combine_gpus: Callable[[list[float]], float], start: float, end: float) -> float | None:
        """Average a field over the readings from `start` to `end`. `combine_gpus` makes one number of each."""
        series = self._series(lambda gpu: getattr(gpu, field), combine_gpus)
        values = [value for elapsed, value in series if start <= elapsed <= end]
        return fmean(values) if values else None

    def fullest(self, start: float, end: float) -> GpuSample | None:
        """Return the reading from `start` to `end` in which a GPU had the most memory in use."""
        readings = [gpu for sample in self.samples if start <= sample.elapsed <= end for gpu in sample.cards]
        return max(readings, key=lambda gpu: gpu.memory_bytes or 0, default=None)

    def shared_a_gpu(self) -> bool:
        """Say whether another program used one of the GPUs.

        Processes are counted and not identified, because inside a container NVML reports the host's process ids.
        """
        if any(gpu.processes for gpu in self.samples[0].cards):  # before the launch
            return True
        readings = [gpu for sample in self.samples for gpu in sample.cards]
        return any((gpu.processes or 0) > max(self._ranks_on[gpu.uuid], 1) for gpu in readings)

    def too_hot(self) -> bool:
        return any(gpu.too_hot for sample in self.samples for gpu in sample.cards)

    def cores_used_by_others(self) -> float:
        """Return how many cores other programs kept busy, on average."""
        return self._host_load.other_cores()

    def _series(
        self, value: Callable[[GpuSample], float | None], combine_gpus: Callable[[list[float]], float]
    ) -> list[tuple[float, float]]:
        """Return the time and the combined value of each reading in which every GPU has that value."""
        series = []
        for sample in self.samples:
            known = [reading for gpu in sample.cards if (reading := value(gpu)) is not None]
            if known and len(known) == len(sample.cards):
                series.append((sample.elapsed, combine_gpus(known)))
        return series
