"""Watches one eager pass of a model, to learn what it reads and what it leaves behind besides its outputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from windtunnel.speedups.model_state.call_tracing import recording_code
from windtunnel.speedups.model_state.guard import Attribute, Guard
from windtunnel.speedups.model_state.opaque_state import opaque_state
from windtunnel.speedups.model_state.pass_search import PassSearch
from windtunnel.speedups.model_state.search import Search
from windtunnel.workloads.script.injected.switches.checking import differentiate, undisturbed, without_tuning
from windtunnel.workloads.script.injected.switches.switch import Call, Forward
from windtunnel.workloads.script.injected.switches.tracing.constants import FindingConstants
from windtunnel.workloads.script.injected.switches.tracing.dependencies import Dependencies
from windtunnel.workloads.script.injected.switches.tracing.inner_gradients import retains_gradient
from windtunnel.workloads.script.injected.switches.tracing.tensors import as_non_leaves, distinct_tensors, walk_graph

RETAINS_GRADIENTS = "its forward pass calls retain_grad(), and the script would find no gradient there"


class Inspection:
    is_running = False  # a traced model then runs its own Python, which names all that it reads

    def __init__(self, call: Call, forward: Forward) -> None:
        self.module, self.forward = call.module, forward
        self.device = next(call.module.parameters()).device
        self.constants = FindingConstants(self.device)
        with running_as_written():
            self._watch(call)
        # A graph reads tensors by address, so one that only a cache holds, such as `lru_cache`, must not be freed.
        self._read = list(self.constants.still_alive.values())
        self.constants.still_alive.clear()

    def _watch(self, call: Call) -> None:
        before = _tensor_attributes(call.module)
        statistics = _norm_statistics(call.module)
        state = Search(call.module).tensors.values()
        values = [(one, one.clone()) for one in state if not one.requires_grad and id(one) not in statistics]
        with undisturbed(call) as (_, *arguments), without_tuning():
            args, kwargs = as_non_leaves(arguments)
            with recording_code(self.constants.before_c_call) as self._ran, self.constants:
                outputs = self.forward(*args, **kwargs)
            after = _tensor_attributes(call.module)
            # The tensors that a pass updates in place and may depend on, such as spectral norm's.
            self.updated = [one for one, old in values if not torch.equal(one.nan_to_num(), old.nan_to_num())]
            # The attributes that a pass sets, such as an extra loss, or the `weight` that weight norm computes.
            self.kept = [attribute for attribute, tensor in after.items() if tensor is not before.get(attribute)]
            # Those of them that the next pass reads, such as a hidden state.
            self.carried = [one for one in self.kept if one in before and id(before[one]) in self.constants.used]
            results = distinct_tensors((outputs, [after[one] for one in self.kept]))
            self._ran |= self._code_of_backward_pass(results)
            if new := {one: after[one] for one in self.kept if one not in before}:
                self.carried += self._left_to_next_pass(new, *as_non_leaves(arguments))
        self.dependencies = Dependencies(results, call.module.parameters())
        self.retains_gradients = any(map(retains_gradient, results))

    def _code_of_backward_pass(self, results: list[Tensor]) -> set[CodeType]:
        """Hooks and an autograd function's `backward` read Python state too, such as a gradient reversal's factor."""
        nodes, leaves = walk_graph(results)
        has_python = (
            any(isinstance(node, BackwardCFunction) for node in nodes)
            or any(code.co_name == "register_hook" for code in self._ran)
            or any(layer._backward_hooks for layer in self.module.modules())
        )
        if not (has_python and leaves):
            return set()
        roots = [one for one in results if one.requires_grad]
        recording = recording_code(self.constants.before_c_call)  # which sees only this thread
        with torch.autograd.set_multithreading_enabled(False), recording as ran:
            differentiate(roots, distinct_tensors(leaves), map(torch.ones_like, roots), retain_graph=True)
        return ran

    def _left_to_next_pass(self, new: dict[Attribute, Tensor], args: Any, kwargs: Any) -> list[Attribute]:
        """The script had reset these attributes, so only a second pass shows a hidden state or a cache among them."""
        with FindingConstants(self.device) as second:
            self.forward(*args, **kwargs)
        now = _tensor_attributes(self.module)
        return [one for one, tensor in new.items() if id(tensor) in second.used or now.get(one) is tensor]

    def search(self) -> PassSearch:
        return PassSearch(self.module, self._ran)

    def opaque_state(self, found: PassSearch) -> str | None:
        """Say what the pass uses that no guard can watch."""
        return opaque_state(self.constants.compiled_modules, found)

    def guard(self) -> Guard:
        return Guard(self.search(), self.device, ignored=self.kept)

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> tuple[Any, list[Any]]:
        """Return all that a pass gives the script: its outputs, and the values of the attributes that it sets."""
        outputs = forward(*args, **kwargs)
        return outputs, [vars(layer).get(name) for layer, name in self.kept]

    def deliver(self, results: tuple[Any, list[Any]]) -> Any:
        """Set the attributes from what `run` returned, and return the outputs."""
        outputs, values = results
        for (layer, name), value in zip(self.kept, values, strict=True):
            vars(layer)[name] = value
        return outputs


@contextmanager
def running_as_written() -> Iterator[None]:
    """In the block, compiled code and the fused kernels give way to the model's own Python."""
    before, Inspection.is_running = Inspection.is_running, True
    try:
        yield
    finally:
        Inspection.is_running = before


def _tensor_attributes(model: nn.Module) -> dict[Attribute, Tensor]:
    layers = model.modules()
    return {(layer, name): one for layer in layers for name, one in vars(layer).items() if isinstance(one, Tensor)}


def _norm_statistics(model: nn.Module) -> set[int]:
    """A layer that updates its running statistics does not use them."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._NormBase))
    return {id(buffer) for layer in layers for buffer in layer.buffers(recurse=False)}
