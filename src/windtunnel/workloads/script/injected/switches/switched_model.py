"""One model of the script with its switches: tries each on the real inputs, keeps those that pass, and falls back."""

from __future__ import annotations

from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from windtunnel.speedups.errors import CannotUse, is_out_of_memory, type_and_message
from windtunnel.workloads.script.injected.switches.checking import (
    OTHER_KERNELS,
    SAME_KERNELS,
    Checker,
    without_tuning,
)
from windtunnel.workloads.script.injected.switches.side_effects.rehearsal import lasting_effect
from windtunnel.workloads.script.injected.switches.switch import Call, CallSwitch, FlagSwitch, Forward
from windtunnel.workloads.script.injected.uncounted import uncounted

_SHARDING_WRAPPERS = ("FullyShardedDataParallel", "DeepSpeedEngine")


class Mode(NamedTuple):
    """The circumstances of a call that may change what a switch does."""

    training: bool
    with_gradients: bool
    inference: bool
    on_gpu: bool
    own_autocast: bool
    entry: Forward  # `nn.Module.__call__`, or the class's `forward`


class SwitchedModel:
    def __init__(self, module: nn.Module, switches: list[CallSwitch | FlagSwitch]) -> None:
        self.module, self.calls = module, 0
        self._switches = switches
        self._call_switches = [switch for switch in switches if isinstance(switch, CallSwitch)]
        self._weight = next(module.parameters())
        self._forwards: dict[Mode, Forward] = {}
        self._dropped: dict[Mode, set[str]] = defaultdict(set)  # by key

    def run(self, entry: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        for switch in self._call_switches:
            if switch.withdrawn:
                self._call_switches = [other for other in self._call_switches if other is not switch]
                self._forwards.clear()
        on_gpu = self._weight.is_cuda
        mode = Mode(
            self.module.training,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            on_gpu,
            torch.is_autocast_enabled() if on_gpu else torch.is_autocast_enabled("cpu"),
            entry,
        )
        forward = self._forwards.get(mode) or self._prepare(mode, Call(self.module, args, kwargs))
        try:
            return forward(*args, **kwargs)
        except CannotUse as refusal:
            self._drop(next(one for one in self._switches if one.key == refusal.key), mode, refusal.reason)
        except Exception as error:
            if is_out_of_memory(error) or not self._may_be_a_switchs_fault(mode, Call(self.module, args, kwargs)):
                raise
            # These inputs take a path that the first ones did not. Checking on them finds the switch at fault.
            return self._prepare(mode, Call(self.module, args, kwargs))(*args, **kwargs)
        del self._forwards[mode], forward
        return self.run(entry, args, kwargs)

    def _prepare(self, mode: Mode, call: Call) -> Forward:
        chain = _Chain(partial(mode.entry, self.module))
        obstacle = _obstacle(call, mode)
        is_checked_now = not all(getattr(switch, "checks_itself", False) for switch in self._switches)
        if obstacle is None and (is_checked_now or _is_distributed()):
            obstacle = self._why_unchecked(mode, call, with_backward=_is_distributed())
        for switch in self._switches:
            if switch.key in self._dropped[mode] or getattr(switch, "withdrawn", False):
                continue
            reason = obstacle
            if obstacle is None:
                try:
                    with uncounted():
                        chain.add(switch, call)
                except Exception as error:
                    obstacle = self._why_unchecked(mode, call)
                    reason = obstacle or (error.reason if isinstance(error, CannotUse) else type_and_message(error))
            if reason is not None:
                self._drop(switch, mode, reason)
        self._forwards[mode] = chain.forward
        return chain.forward

    def _drop(self, switch: CallSwitch | FlagSwitch, mode: Mode, reason: str) -> None:
        self._dropped[mode].add(switch.key)
        subject = type(self.module).__name__
        switch.dropped(subject if mode.with_gradients else f"{subject} without gradients", reason)

    def _may_be_a_switchs_fault(self, mode: Mode, call: Call) -> bool:
        if all(switch.key in self._dropped[mode] for switch in self._switches):
            return False
        try:
            self._try_as_written(mode, call, with_backward=True)
        except Exception:
            return False
        return True

    def _why_unchecked(self, mode: Mode, call: Call, with_backward: bool = True) -> str | None:
        """Say why a check can't run this call even without any switch."""
        try:
            return self._try_as_written(mode, call, with_backward)
        except Exception as error:
            return f"its call can't be repeated for a check ({type_and_message(error).splitlines()[0]})"

    def _try_as_written(self, mode: Mode, call: Call, with_backward: bool) -> str | None:
        """Return the effect that forbids a check, if the call has one."""
        plain = partial(mode.entry, self.module)
        with uncounted(), without_tuning(), _NoCommunication() if _is_distributed() else nullcontext():
            effect = lasting_effect(call, plain)
            if effect is None and with_backward:
                Checker(call).run(plain)
        return effect


class _Chain:
    """The switches that have passed so far. Those inside autocast come last, so they replace the core of the others."""

    def __init__(self, plain: Forward) -> None:
        self._plain = self._core = self.forward = plain

    def add(self, switch: CallSwitch | FlagSwitch, call: Call) -> None:
        if isinstance(switch, FlagSwitch):
            switch.try_on(call, self.forward)
        elif switch.inside_autocast and self.forward is not self._plain:
            self._replace_core(switch, call)
        else:
            self._wrap(switch, call)

    def _wrap(self, switch: CallSwitch, call: Call) -> None:
        inner = self.forward
        if inner is self._plain and switch.is_eager:
            inner = self._call_core
        with without_tuning() if switch.is_eager else nullcontext():
            candidate = switch.wrap(call, inner)
            if candidate is inner:
                return
            if not switch.checks_itself:
                _require_same_results(switch, call, candidate, inner)
        self.forward = candidate
        if switch.inside_autocast:
            self._plain = self._core = candidate
        switch.passed_check(call, candidate)

    def _replace_core(self, switch: CallSwitch, call: Call) -> None:
        core = self._core
        candidate = switch.wrap(call, core)
        if candidate is core:
            return
        try:
            _require_same_results(switch, call, partial(self._run_on, candidate), partial(self._run_on, core))
            core = candidate
        finally:
            self._core = core
        switch.passed_check(call, self.forward)

    def _call_core(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._core(*args, **kwargs)

    def _run_on(self, core: Forward, /, *args: Any, **kwargs: Any) -> Any:
        self._core = core
        return self.forward(*args, **kwargs)


def _require_same_results(switch: CallSwitch, call: Call, candidate: Forward, reference: Forward) -> None:
    allowed = SAME_KERNELS if switch.runs_same_kernels else OTHER_KERNELS
    difference = Checker(call, switch.check_without_dropout).difference(candidate, reference, allowed)
    if difference is not None:
        raise CannotUse(switch.key, f"compared with eager PyTorch, {difference}")


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _obstacle(call: Call, mode: Mode) -> str | None:
    module = call.module
    is_wrapped = any(type(part).__name__ in _SHARDING_WRAPPERS for part in module.modules())
    if is_wrapped or any(type(weight) is not nn.Parameter for weight in module.parameters()):
        return "its parameters are sharded, quantised or replaced, so a check can't put them back"
    if not mode.on_gpu and any(weight.is_cpu and weight.is_shared() for weight in module.parameters()):
        return "other processes share its parameters, and a check would undo their updates"
    if mode.on_gpu and torch.cuda.is_current_stream_capturing():
        return "the script is capturing a CUDA graph of its own"
    return None


class _NoCommunication(TorchDispatchMode):
    """The ranks may need different numbers of passes for their checks, so these must not wait for each other."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            raise RuntimeError("the model communicates with other ranks, as SyncBatchNorm does")
        return operator(*args, **(kwargs or {}))
