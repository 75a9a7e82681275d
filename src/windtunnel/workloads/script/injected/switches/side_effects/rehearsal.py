"""Runs a call once before any check does, and stops it short of the first effect that could not be undone."""

from __future__ import annotations

from contextlib import suppress
from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle

from windtunnel.speedups.model_state.search import Search
from windtunnel.workloads.script.injected.switches.checking import (
    detach_kept_tensors,
    differentiate,
    undisturbed,
    without_tuning,
)
from windtunnel.workloads.script.injected.switches.side_effects.outside_writes import refusing_outside_writes
from windtunnel.workloads.script.injected.switches.side_effects.stand_ins import standing_in
from windtunnel.workloads.script.injected.switches.switch import Call, Forward
from windtunnel.workloads.script.injected.switches.tracing.inspection import running_as_written
from windtunnel.workloads.script.injected.switches.tracing.tensors import as_non_leaves, distinct_tensors, walk_graph


class _Stop(BaseException):
    """The model's own `except Exception` must not catch this."""


def lasting_effect(call: Call, forward: Forward) -> str | None:
    """Say why this call must not be run for a check, or return None. An error of the pass itself is raised."""
    effects: list[str] = []

    def refuse(effect: str) -> NoReturn:
        effects.append(effect)
        raise _Stop

    with undisturbed(call) as (module, *copies), without_tuning(), running_as_written():
        detach_kept_tensors(module)
        arguments = list(as_non_leaves(copies))
        found = Search(module, [arguments])
        with suppress(_Stop), standing_in(found, refuse), refusing_outside_writes(refuse):
            _run(forward, Call(module, *arguments))
    return f"its pass {effects[0]}, and a check would repeat that" if effects else None


def _run(forward: Forward, call: Call) -> None:
    """The backward pass runs too if it may call Python, as a hook that logs gradients does."""
    first_hook = RemovableHandle.next_id
    outputs = forward(*call.args, **call.kwargs)
    layers = list(call.module.modules())
    kept = [value for layer in layers for value in vars(layer).values() if isinstance(value, Tensor)]
    roots = [one for one in distinct_tensors((outputs, kept)) if one.grad_fn is not None]
    nodes, leaves = walk_graph(roots)
    hooks = [leaf._backward_hooks for leaf in leaves] + [layer._backward_hooks for layer in layers]
    has_hooks = RemovableHandle.next_id != first_hook or any(hooks)
    if leaves and (has_hooks or any(isinstance(node, BackwardCFunction) for node in nodes)):
        with torch.autograd.set_multithreading_enabled(False):  # only this thread is watched
            differentiate(roots, distinct_tensors(leaves), map(torch.ones_like, roots), retain_graph=True)
