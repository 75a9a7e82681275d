"""Computes a traced call's gradients in eager PyTorch after the fact, as gradient checkpointing does.

A CUDA graph, compiled code and our kernels have no second derivatives, and no gradients between their outputs. That a
script needs either, as for a gradient penalty, shows only after the call. So the forward pass is then repeated eagerly.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from windtunnel.speedups.model_state.guard import substituting
from windtunnel.workloads.script.injected.switches.checking import differentiate, undisturbed
from windtunnel.workloads.script.injected.switches.switch import Call
from windtunnel.workloads.script.injected.switches.tracing.constants import generator_of
from windtunnel.workloads.script.injected.switches.tracing.dependencies import Pattern
from windtunnel.workloads.script.injected.switches.tracing.inner_gradients import Reader, original_edge
from windtunnel.workloads.script.injected.switches.tracing.inspection import Inspection, running_as_written
from windtunnel.workloads.script.injected.switches.tracing.tensors import distinct_tensors, replaced
from windtunnel.workloads.script.injected.uncounted import uncounted

SECOND_ORDER = "the script asks for gradients of gradients (create_graph=True)"
INNER_GRADIENTS = "the script reads the gradient of an intermediate tensor, from which another output is computed"
SECOND_PASS = "Trying to backward through the graph a second time. Specify retain_graph=True."
Gradients = Sequence[Tensor | None]


class _Repetition(NamedTuple):
    outputs: list[Tensor]
    sources: list[GradientEdge]  # unlike a view's `grad_fn`, these outlast an optimiser's step


class RepeatableCall:
    """Make one just before a call, and put it in the `repeatable` attribute of the call's autograd node.

    `drop` is told the reason if the script turns out to need eager PyTorch.
    """

    def __init__(self, inspection: Inspection, call: Call, drop: Callable[[str], None]) -> None:
        self.sources: list[Tensor] = []  # the inputs and the weights that get gradients
        self.differentiable: Pattern = ()  # for each distinct tensor that `Inspection.run` returns
        self._inspection, self._inputs, self._drop = inspection, (call.args, call.kwargs), drop
        kind = inspection.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._random_state = generator_of(inspection.device).get_state()
        self._values = [tensor.clone() for tensor in inspection.updated]
        self._training = inspection.module.training
        self._readers: list[tuple[int, Reader]] = []
        self._kept: _Repetition | None = None
        self._spent: Pattern | None = None

    def is_inner(self, slot: int) -> bool:
        """Whether another output may be computed from this one. Other arguments may have given other outputs."""
        dependencies = self._inspection.dependencies
        if len(self.differentiable) != dependencies.count:
            return sum(self.differentiable) > 1
        return slot in dependencies.inner

    def add_reader(self, slot: int, reader: Reader) -> None:
        self._drop(INNER_GRADIENTS)
        self._readers.append((slot, reader))
        if self._kept is not None:
            reader.attach(original_edge(self._kept.outputs[slot]))

    def is_needed(self) -> bool:
        """Whether the backward pass that is under way needs `gradients`."""
        if torch.is_grad_enabled():
            self._drop(SECOND_ORDER)
        return torch.is_grad_enabled() or bool(self._readers)

    def is_last_pass(self, pattern: Pattern) -> bool:
        """Whether eager PyTorch would allow no backward pass after the one that is under way, from these outputs."""
        if torch._C._autograd._get_current_graph_task_keep_graph():
            return False
        self._spent = pattern if self._spent is None else tuple(map(operator.or_, self._spent, pattern))
        return not self._inspection.dependencies.allows_another_pass(self._spent)

    def gradients(self, grad_outputs: Gradients) -> Gradients:
        """Return the gradients of the sources."""
        repetition = self._repetition()
        return _differentiate(repetition.outputs, repetition.sources, grad_outputs)

    def output_gradients(self, slots: list[int], grad_outputs: Gradients) -> Gradients:
        """Return the whole gradients of these outputs, given those that the script's own operators send."""
        outputs = self._repetition().outputs
        return _differentiate(outputs, [original_edge(outputs[slot]) for slot in slots], grad_outputs)

    def _repetition(self) -> _Repetition:
        """One serves all first-order passes, since the script may step an optimiser between them."""
        if torch.is_grad_enabled():  # the script's next backward pass goes through this one, and frees it
            return self._repeat()
        self._kept = self._kept or self._repeat()
        return self._kept

    @torch.enable_grad()
    def _repeat(self) -> _Repetition:
        inspection = self._inspection
        # An input may itself depend on the weights. Differentiating aliases leaves that path to the caller.
        aliases = [source.view_as(source) for source in self.sources]
        edges = list(map(get_gradient_edge, aliases))
        args, kwargs = replaced(self._inputs, self.sources, aliases)
        with uncounted(), running_as_written(), undisturbed(Call(inspection.module, (), {})):
            generator_of(inspection.device).set_state(self._random_state)
            for tensor, values in zip(inspection.updated, self._values, strict=True):
                tensor.data.copy_(values)
            if inspection.module.training != self._training:
                inspection.module.train(self._training)
            substitutes = dict(zip(map(id, self.sources), aliases, strict=True))
            with substituting(inspection.search(), substitutes), torch.autocast(*self._autocast, cache_enabled=False):
                outputs = distinct_tensors(inspection.run(inspection.forward, *args, **kwargs))
        for slot, reader in self._readers:
            reader.attach(original_edge(outputs[slot]))
        return _Repetition(outputs, edges)


def _differentiate(outputs: list[Tensor], targets: list[GradientEdge], grad_outputs: Gradients) -> Gradients:
    pairs = zip(outputs, grad_outputs, strict=True)
    used = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
    if not used:
        return [None] * len(targets)
    roots, starts = zip(*used, strict=True)
    return differentiate(roots, targets, starts, retain_graph=True, create_graph=torch.is_grad_enabled())
