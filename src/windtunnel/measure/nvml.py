"""NVIDIA's management library. A query that a card lacks gives None, never 0 and never an error."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pynvml

from windtunnel.config.machine import Gpu
from windtunnel.measure.sample import CardSample

_TOO_HOT = 0x20 | 0x40  # NVML's software and hardware thermal slowdown bits


def ask(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


@contextmanager
def visible_cards() -> Iterator[list[Any]]:
    """Handles of the cards that CUDA will see, in its order. There are none without a driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield []
        return
    try:
        handles = [ask(pynvml.nvmlDeviceGetHandleByIndex, n) for n in range(ask(pynvml.nvmlDeviceGetCount) or 0)]
        yield _chosen([handle for handle in handles if handle is not None], os.environ.get("CUDA_VISIBLE_DEVICES"))
    finally:
        ask(pynvml.nvmlShutdown)


def _chosen(handles: list[Any], visible: str | None) -> list[Any]:
    if visible is None:
        return handles
    chosen = []
    for entry in (part.strip() for part in visible.split(",")):
        if entry.isdecimal():
            matches = handles[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            instance = ask(pynvml.nvmlDeviceGetHandleByUUID, entry)
            matches = [] if instance is None else [pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)]
        else:
            matches = [h for h in handles if entry.startswith("GPU-") and f"GPU-{uuid(h)}".startswith(entry)]
        if len(matches) != 1:
            break  # as CUDA does, at the first entry that names no card
        chosen += matches
    return chosen


def uuid(handle: Any) -> str:
    return (ask(pynvml.nvmlDeviceGetUUID, handle) or "").removeprefix("GPU-")


def driver() -> str | None:
    return ask(pynvml.nvmlSystemGetDriverVersion)


def describe(handle: Any) -> Gpu:
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Gpu(
        name=ask(pynvml.nvmlDeviceGetName, handle) or "unknown GPU",
        memory_bytes=memory and memory.total,
        capability=ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle) or (0, 0),
    )


def read(handle: Any) -> CardSample:
    # Only the second version leaves the driver's own reserve out of `used`, as nvidia-smi does.
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = ask(pynvml.nvmlDeviceGetPowerUsage, handle)
    millijoules = ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
    processes = ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    slowdown = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    return CardSample(
        uuid=uuid(handle),
        memory_bytes=memory and memory.used,
        memory_total_bytes=memory and memory.total,
        utilization_percent=rates and rates.gpu,
        power_watts=None if milliwatts is None else milliwatts / 1000,
        energy_joules=None if millijoules is None else millijoules / 1000,
        processes=None if processes is None else len(processes),
        too_hot=None if slowdown is None else bool(slowdown & _TOO_HOT),
    )
