"""Applies the switches to an unchanged script, inside its own process.

`models.py` finds the script's models and wraps their calls, `checking.py` compares each switch with eager PyTorch, and
most other modules are one switch each. A switch's module is imported only if the switch is on.
"""

from __future__ import annotations

import gc
import os
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from windtunnel.workloads.script.injected.protocol import SwitchResult
from windtunnel.workloads.script.injected.switches.switch import CallSwitch, FlagSwitch, Switch

# In the order in which they are tried on a model. Autotuning follows the switches that decide which kernels it times.
_CLASSES = {
    "channels_last": "channels_last.ChannelsLastSwitch",
    "amp=tf32": "backend_flags.Tf32Switch",
    "amp=bf16": "amp.Bf16Switch",
    "amp=fp16": "loss_scaling.Fp16Switch",
    "cudnn_benchmark": "backend_flags.CudnnBenchmarkSwitch",
    "fused_kernels": "fused_kernels.FusedKernelsSwitch",
    "compile": "compile.CompileSwitch",
    "cuda_graph": "cuda_graph.CudaGraphSwitch",
    "fused_optimizer": "fused_optimizer.FusedOptimizerSwitch",
    "pin_memory": "pin_memory.PinMemorySwitch",
    "num_workers": "num_workers.NumWorkersSwitch",
}


class ActiveSwitches:
    def __init__(self, switches: list[Switch], patches: ExitStack) -> None:
        self._switches, self._patches = switches, patches

    def results(self) -> list[SwitchResult]:
        return [switch.result() for switch in self._switches]

    def uninstall(self) -> None:
        self._patches.close()


def install(switches: dict[str, Any]) -> ActiveSwitches:
    """Turn on these switches, given by name, for whatever the script does from now on."""
    from windtunnel.workloads.script.injected.switches.models import Models
    from windtunnel.workloads.script.injected.switches.tracing.inner_gradients import redirect_reads

    # A loader's worker that collected its parent's garbage could free a CUDA event or pinned memory, and abort.
    os.register_at_fork(after_in_child=gc.freeze)
    patches = ExitStack()
    redirect_reads(patches)  # first, so that loss scaling sees the script's reads before they are redirected
    wanted = {f"amp={value}" if name == "amp" else name: value for name, value in switches.items()}
    active = [_started(choice, wanted[choice], patches) for choice in _CLASSES if choice in wanted]
    on_models = [switch for switch in active if isinstance(switch, (CallSwitch, FlagSwitch))]
    if on_models:
        Models(on_models).start(patches)
    return ActiveSwitches(active, patches)


def _started(choice: str, value: Any, patches: ExitStack) -> Switch:
    module, _, class_name = _CLASSES[choice].partition(".")
    try:
        switch = getattr(import_module(f"{__name__}.{module}"), class_name)()
        switch.value = value
        switch.start(patches)
    except (ImportError, AttributeError) as error:
        switch = Switch()
        switch.name = choice.partition("=")[0]
        switch.dropped("this environment", f"it lacks something that the switch needs ({error})")
    return switch
