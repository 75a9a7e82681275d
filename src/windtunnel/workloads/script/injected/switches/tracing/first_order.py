"""Runs a faster version of a model's call for as long as the script needs only first derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as autograd_compiler

from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.model_state.outside_reads import refusing_outside_reads
from windtunnel.speedups.outside_dynamo import passes_through
from windtunnel.workloads.script.injected.switches.checking import undisturbed, without_tuning
from windtunnel.workloads.script.injected.switches.switch import Call, CallSwitch, Forward, patch
from windtunnel.workloads.script.injected.switches.tracing.dependencies import INPUT_WITH_HISTORY
from windtunnel.workloads.script.injected.switches.tracing.inspection import RETAINS_GRADIENTS, Inspection
from windtunnel.workloads.script.injected.switches.tracing.tensors import as_non_leaves
from windtunnel.workloads.script.injected.switches.tracing.traced_call import TracedCall
from windtunnel.workloads.script.injected.uncounted import UncountedWork


class TracingSwitch(CallSwitch):
    """A switch that replaces the Python of a call by a record of it."""

    is_one_node = True  # of the autograd graph, for the whole call

    def start(self, patches: ExitStack) -> None:
        # With donated buffers a compiled backward pass can't run twice, as it does under retain_graph=True.
        patch(patches, autograd_compiler, "donated_buffer", False)
        patch(patches, Tensor, "register_hook", _skipping_missing_gradients(Tensor.register_hook))


def _skipping_missing_gradients(own_register: Callable[..., Any]) -> Callable[..., Any]:
    """One node for a whole call sends None to the weights that a pass does not reach. Eager PyTorch calls no hook."""

    @functools.wraps(own_register)
    @passes_through
    def register_hook(tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        if torch.compiler.is_compiling() or UncountedWork.depth:
            return own_register(tensor, hook)
        return own_register(tensor, lambda gradient: None if gradient is None else hook(gradient))

    return register_hook


class FirstOrderOnly:
    def __init__(self, switch: TracingSwitch, call: Call, plain: Forward, fast: Forward) -> None:
        self._switch, self._module, self._plain, self._fast = switch, call.module, plain, fast
        self._is_dropped = False
        with undisturbed(call) as (module, args, kwargs):
            with without_tuning():  # the first pass may do what no later one does
                first_args, first_kwargs = as_non_leaves((args, kwargs))
                plain(*first_args, **first_kwargs)
            self.inspection = Inspection(Call(module, args, kwargs), plain)
            guard = self.inspection.guard()
            with without_tuning(), refusing_outside_reads(switch.key):
                args, kwargs = as_non_leaves((args, kwargs))
                plain(*args, **kwargs)
            changed = guard.first_change()
        if self.inspection.retains_gradients:
            raise CannotUse(switch.key, RETAINS_GRADIENTS)
        if self.inspection.carried:
            layer, name = self.inspection.carried[0]
            changed = f"{type(layer).__name__}.{name}"
        if changed is not None:
            raise CannotUse(switch.key, f"each pass changes {changed}, so no pass is like the one that was traced")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_dropped or Inspection.is_running:
            return self._plain(*args, **kwargs)
        if UncountedWork.depth or not torch.is_grad_enabled():
            return self._fast(*args, **kwargs)
        if self.inspection.dependencies.would_free_history((args, kwargs)):
            self._switch.dropped(type(self._module).__name__, INPUT_WITH_HISTORY)
            return self._plain(*args, **kwargs)
        traced = TracedCall(self.inspection, self._drop, self._switch.is_one_node)
        return traced.run(self._fast, Call(self._module, args, kwargs))

    def _drop(self, reason: str) -> None:
        self._is_dropped = True
        self._switch.dropped(type(self._module).__name__, reason)
