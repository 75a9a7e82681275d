"""Ends a call of compiled code or the kernels in an autograd node that picks their backward pass or an eager one."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from windtunnel.workloads.script.injected.switches.checking import differentiate
from windtunnel.workloads.script.injected.switches.switch import Call, Forward
from windtunnel.workloads.script.injected.switches.tracing.dependencies import Pattern
from windtunnel.workloads.script.injected.switches.tracing.inspection import Inspection
from windtunnel.workloads.script.injected.switches.tracing.recomputing import SECOND_PASS, Gradients, RepeatableCall
from windtunnel.workloads.script.injected.switches.tracing.tensors import distinct_tensors, replaced, walk_graph

UNUSED_OUTPUT = "the loss leaves out an output, whose weights would get gradients of zero in place of none"
SEPARATE_PASSES = "a backward pass leaves out an independent output, and compiled code can't serve a second pass"


class TracedCall:
    """Runs `fast`, whose own backward pass serves unless the script needs what only eager PyTorch can give.

    If it `is_one_node`, as compiled code is, it also can't serve a loss that leaves some of its weights out.

    A backward pass frees every node that it can reach, even from an output that got no gradient. So if the outputs are
    independent, the script's graph does not lead to the nodes of `fast`, and a nested backward pass runs those.
    """

    def __init__(self, inspection: Inspection, drop: Callable[[str], None], is_one_node: bool) -> None:
        self._inspection, self._drop, self._is_one_node = inspection, drop, is_one_node
        self._is_eager = self._is_nested = False

    def run(self, fast: Forward, call: Call) -> Any:
        inspection = self._inspection
        repeatable = self.repeatable = RepeatableCall(inspection, call, self._drop)
        inputs = [tensor for tensor in distinct_tensors((call.args, call.kwargs)) if tensor.requires_grad]
        first_node = torch.autograd._get_sequence_nr()
        results = inspection.run(fast, *call.args, **call.kwargs)
        outputs = distinct_tensors(results)
        self._nodes, leaves = walk_graph(outputs, inputs)
        if not self._nodes:
            return results[0]
        repeatable.sources = list({id(tensor): tensor for tensor in (*inputs, *leaves)}.values())
        repeatable.differentiable = tuple(output.requires_grad for output in outputs)
        # A nested pass must not reach any node from before the call.
        if inspection.dependencies.has_independent and all(tensor.is_leaf for tensor in inputs):
            self._is_nested = all(node._sequence_nr() >= first_node for node in self._nodes)
            self._roots = [get_gradient_edge(one) if one.requires_grad else None for one in outputs]
        linked = [] if self._is_nested else outputs
        guarded = _Choice.apply(self, outputs, *linked, *repeatable.sources)
        return inspection.deliver(replaced(results, outputs, guarded))

    def gradients(self, pattern: Pattern, grad_outputs: Gradients) -> Gradients:
        """Return those of the tensors that `run` gave to the autograd node."""
        if not self._is_eager and self._needs_eager(pattern):
            self._is_eager = True
            for node in () if self._is_nested else self._nodes:  # autograd still runs them, on zeros
                node.register_hook(_discard)
        if self._is_eager:
            return [*[None] * (0 if self._is_nested else len(pattern)), *self.repeatable.gradients(grad_outputs)]
        if self._is_nested:
            return self._nested_gradients(pattern, grad_outputs)
        return [*grad_outputs, *[None] * len(self.repeatable.sources)]

    def _needs_eager(self, pattern: Pattern) -> bool:
        if self.repeatable.is_needed():
            return True
        dependencies = self._inspection.dependencies
        if self._is_one_node and dependencies.unused_weights(pattern):
            self._drop(UNUSED_OUTPUT)
        elif self._is_one_node and dependencies.allows_another_pass(pattern):
            self._drop(SEPARATE_PASSES)
        else:
            return False
        return True

    def _nested_gradients(self, pattern: Pattern, grad_outputs: Gradients) -> Gradients:
        sources = self.repeatable.sources
        if not any(pattern):
            return [None] * len(sources)
        roots: Any = compress(self._roots, pattern)
        starts: Any = compress(grad_outputs, pattern)
        # The script's own pass calls a weight's hooks, once it has these gradients.
        hooks = [(found, found.copy()) for leaf in sources if (found := leaf._backward_hooks)]
        for found, _ in hooks:
            found.clear()
        try:
            return differentiate(roots, sources, starts, torch._C._autograd._get_current_graph_task_keep_graph())
        finally:
            for found, before in hooks:
                found.update(before)


def _discard(grad_inputs: Gradients, _: Gradients) -> Gradients:
    return (None,) * len(grad_inputs)


class _Choice(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: TracedCall, outputs: list[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        context.call, context.repeatable = call, call.repeatable
        context.set_materialize_grads(False)
        new = tuple(output.detach() for output in outputs)
        context.mark_non_differentiable(*(one for one, old in zip(new, outputs, strict=True) if not old.requires_grad))
        return new

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        call, pattern = context.call, tuple(gradient is not None for gradient in grad_outputs)
        if call is None:
            raise RuntimeError(SECOND_PASS)
        if call.repeatable.is_last_pass(pattern):
            context.call = context.repeatable = None  # they hold the inputs, and a script may keep each step's loss
        return None, None, *call.gradients(pattern, grad_outputs)
