"""Replays the graphs of one call as a node of the script's autograd graph.

The script never sees a graph's own memory: inputs are copied in, and outputs and gradients are copied out. What the
backward pass needs stays in that memory, so the graphs serve no other call until that pass has run, or can't any more.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from windtunnel.workloads.script.injected.switches.switch import Call
from windtunnel.workloads.script.injected.switches.tracing.dependencies import Pattern
from windtunnel.workloads.script.injected.switches.tracing.inspection import Inspection
from windtunnel.workloads.script.injected.switches.tracing.recomputing import SECOND_PASS, Gradients, RepeatableCall
from windtunnel.workloads.script.injected.switches.tracing.tensors import replaced


class BackwardGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    gradients: list[Tensor]  # of the sources that get one
    positions: list[int]  # of those among all sources


@dataclass
class Requests:
    """What the script's backward passes have asked for so far."""

    patterns: set[Pattern] = field(default_factory=set)
    why_eager: str | None = None

    def need_eager(self, reason: str) -> None:
        self.why_eager = self.why_eager or reason


@dataclass(eq=False)
class CapturedCall:
    inspection: Inspection
    requests: Requests
    forward: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    results: Any  # as `Inspection.run` returns them. Their autograd graph keeps all that the backward graphs read
    outputs: list[Tensor]  # the distinct tensors in `results`
    size: int  # an estimate, in bytes
    # The sources, which can get a gradient, are the inputs at these positions and then these weights.
    input_positions: list[int] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    reached: list[set[int]] = field(default_factory=list)  # for each output, the positions of its sources
    grad_outputs: list[Tensor | None] = field(default_factory=list)
    backwards: dict[Pattern, BackwardGraph] = field(default_factory=dict)
    _pending: weakref.ref[_PendingCall] | None = None

    @property
    def is_free(self) -> bool:
        return self._pending is None or self._pending() is None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor]) -> tuple[Any, list[Any]]:
        """Return what `Inspection.run` would. `inputs` are the distinct tensors in the arguments."""
        if not self.backwards:
            with torch.no_grad():
                return replaced(self.results, self.outputs, self.replay_forward(inputs), unshared=True)
        repeatable = RepeatableCall(
            self.inspection, Call(self.inspection.module, args, kwargs), self.requests.need_eager
        )
        sources = repeatable.sources = [inputs[position] for position in self.input_positions] + self.weights
        repeatable.differentiable = tuple(output.requires_grad for output in self.outputs)
        pending = _PendingCall(self, repeatable, inputs)
        self._pending = weakref.ref(pending)
        return replaced(self.results, self.outputs, _Replay.apply(pending, *sources), unshared=True)

    def replay_forward(self, inputs: list[Tensor]) -> list[Tensor]:
        for static, given in zip(self.inputs, inputs, strict=True):
            static.copy_(given)
        self.forward.replay()
        return _copies(self.outputs)

    def replay_backward(self, pattern: Pattern, grad_outputs: Gradients) -> list[Tensor | None]:
        backward = self.backwards[pattern]
        for static, given, is_read in zip(self.grad_outputs, grad_outputs, pattern, strict=True):
            if static is not None and is_read:
                static.copy_(torch.zeros_like(static) if given is None else given.to_dense())
        backward.graph.replay()
        gradients: list[Tensor | None] = [None] * (len(self.input_positions) + len(self.weights))
        for position, gradient in zip(backward.positions, _copies(backward.gradients), strict=True):
            gradients[position] = gradient
        return gradients


class _PendingCall:
    """A call whose backward pass may still come. Only its autograd node holds it."""

    def __init__(self, captured: CapturedCall, repeatable: RepeatableCall, inputs: list[Tensor]) -> None:
        self.captured, self.repeatable, self.inputs = captured, repeatable, inputs

    def gradients(self, pattern: Pattern, grad_outputs: Gradients) -> Gradients:
        captured = self.captured
        if self.repeatable.is_needed():
            return self.repeatable.gradients(grad_outputs)
        if not any(pattern):
            return [None] * len(self.repeatable.sources)
        gradients: Gradients
        if pattern in captured.backwards:
            gradients = captured.replay_backward(pattern, grad_outputs)
        else:
            captured.requests.patterns.add(pattern)
            gradients = self._gradients_from_zeros(pattern, grad_outputs)
        if unused := captured.inspection.dependencies.unused_weights(pattern):  # compiled code gives them zeros
            count = len(captured.input_positions)
            pairs = zip(captured.weights, gradients[count:], strict=True)
            return [*gradients[:count], *(None if id(weight) in unused else one for weight, one in pairs)]
        return gradients

    def _gradients_from_zeros(self, pattern: Pattern, grad_outputs: Gradients) -> Gradients:
        """Until this pattern has a graph, replay the one for all outputs, with zeros for those that were not used."""
        captured = self.captured
        gradients = captured.replay_backward(tuple(output.requires_grad for output in captured.outputs), grad_outputs)
        reached = set().union(*(sources for sources, is_used in zip(captured.reached, pattern, strict=True) if is_used))
        gradients = [gradient if position in reached else None for position, gradient in enumerate(gradients)]
        finite = [gradient.isfinite().all() for gradient in gradients if gradient is not None]
        if finite and not torch.stack(finite).all():  # zero times an infinite derivative of an unused output
            return self.repeatable.gradients(grad_outputs)
        return gradients


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pending: _PendingCall, *_sources: Tensor) -> tuple[Tensor, ...]:
        context.pending, context.repeatable = pending, pending.repeatable
        context.set_materialize_grads(False)
        outputs = pending.captured.replay_forward(pending.inputs)
        pairs = zip(outputs, pending.captured.outputs, strict=True)
        context.mark_non_differentiable(*(output for output, static in pairs if not static.requires_grad))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        pending, pattern = context.pending, tuple(gradient is not None for gradient in grad_outputs)
        if pending is None:
            raise RuntimeError(SECOND_PASS)
        if pending.repeatable.is_last_pass(pattern):
            context.pending = context.repeatable = None
        return None, *pending.gradients(pattern, grad_outputs)


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A product with 1 copies many tensors in one launch."""
    if len(tensors) > 1 and all(tensor.is_floating_point() for tensor in tensors):
        return list(torch._foreach_mul(list(tensors), 1))
    return [tensor.clone() for tensor in tensors]
