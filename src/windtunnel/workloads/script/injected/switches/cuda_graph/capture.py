"""Captures the forward and the backward pass of one call, and checks their replay against eager PyTorch.

Whatever would make a replay differ from the call raises `CannotUse`, where possible before the capture begins.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from windtunnel.speedups.cuda_graph import KEY, refusing_host_inputs
from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.model_state.guard import substituting
from windtunnel.workloads.script.injected.switches.checking import SAME_KERNELS, Checker, differentiate, undisturbed
from windtunnel.workloads.script.injected.switches.cuda_graph.gpu import Gpu
from windtunnel.workloads.script.injected.switches.cuda_graph.replay import (
    BackwardGraph,
    CapturedCall,
    Requests,
)
from windtunnel.workloads.script.injected.switches.side_effects.rehearsal import lasting_effect
from windtunnel.workloads.script.injected.switches.switch import Call, Forward
from windtunnel.workloads.script.injected.switches.tracing.constants import UsingConstants, generator_of
from windtunnel.workloads.script.injected.switches.tracing.dependencies import Pattern
from windtunnel.workloads.script.injected.switches.tracing.inspection import RETAINS_GRADIENTS, Inspection
from windtunnel.workloads.script.injected.switches.tracing.signature import Opaque, signature
from windtunnel.workloads.script.injected.switches.tracing.tensors import distinct_tensors, replaced, walk_graph

_SHARE_OF_MEMORY = 1 / 3  # of the GPU's, for all graphs together
_MOST_GUARDED_VALUES = 100_000  # comparing more would take longer than a graph saves


def checked_capture(call: Call, forward: Forward, gpu: Gpu, requests: Requests, held_bytes: int) -> CapturedCall:
    """`held_bytes` is the size of the graphs that exist already."""

    def capture(call: Call) -> CapturedCall:
        return _Capture(call, forward, gpu, held_bytes).run(requests.patterns)

    if effect := lasting_effect(call, forward):
        raise CannotUse(KEY, effect)
    captured = capture(call)
    difference = None
    for pattern in captured.backwards or [None]:
        difference = difference or _difference(Checker(call), captured.inspection, lambda _: captured, pattern)
    if difference is not None:
        # No seed reaches the dropout of a captured cuDNN RNN. So compare a second capture, which has no dropout.
        difference = _difference(Checker(call, without_dropout=True), captured.inspection, capture, None)
    if difference is not None:
        raise CannotUse(KEY, f"a replay does not give what eager PyTorch gives: {difference}")
    captured.requests = requests
    return captured


def _difference(
    checker: Checker, inspection: Inspection, graphs_for: Callable[[Call], CapturedCall], pattern: Pattern | None
) -> str | None:
    def differentiated(results: Any) -> list[Tensor]:
        outputs = distinct_tensors(results)
        if pattern is None:
            return outputs
        return [output if is_used else output.detach() for output, is_used in zip(outputs, pattern, strict=True)]

    def replay(*args: Any, **kwargs: Any) -> list[Tensor]:
        captured = graphs_for(Call(inspection.module, args, kwargs))
        return differentiated(captured.run(args, kwargs, distinct_tensors((args, kwargs))))

    def eager(*args: Any, **kwargs: Any) -> list[Tensor]:
        return differentiated(inspection.run(inspection.forward, *args, **kwargs))

    # The checker copies a tensor once for each place that holds it, so it gets each only once.
    inputs = distinct_tensors((checker.call.args, checker.call.kwargs))
    structure, checker.call = (checker.call.args, checker.call.kwargs), Call(inspection.module, tuple(inputs), {})

    def with_structure(run: Forward, *given: Tensor) -> Any:
        args, kwargs = replaced(structure, inputs, given)
        return run(*args, **kwargs)

    return checker.difference(partial(with_structure, replay), partial(with_structure, eager), SAME_KERNELS)


class _Capture:
    """The passes run on aliases of the weights, which share their memory and nothing else.

    A weight's own autograd node belongs to the script's stream, which a capture must not touch, and it would run
    DistributedDataParallel's hooks and the script's.
    """

    def __init__(self, call: Call, forward: Forward, gpu: Gpu, held_bytes: int) -> None:
        self._call, self._gpu, self._held_bytes = call, gpu, held_bytes
        given = distinct_tensors((call.args, call.kwargs))
        if any(tensor.device != gpu.device for tensor in given):
            raise CannotUse(KEY, "one of its inputs is not on its GPU")
        self._inspection = Inspection(call, forward)
        self._refuse_what_inspection_found()
        needs_gradients = torch.is_grad_enabled()
        with torch.inference_mode(False):  # an inference tensor would not count its versions
            self._inputs = [one.detach().clone().requires_grad_(one.requires_grad and needs_gradients) for one in given]
        self._arguments = replaced((call.args, call.kwargs), given, self._inputs)
        self._found = self._inspection.search()
        tensors = self._found.tensors.values() if needs_gradients else ()
        self._weights = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        self._aliases = list(map(_alias, self._weights))
        self._leaves = [*self._inputs, *self._aliases]

    def run(self, patterns: Collection[Pattern]) -> CapturedCall:
        generator = generator_of(self._gpu.device)
        # cuDNN seeds the dropout of a captured RNN once, from this.
        seed = hash((generator.initial_seed(), *generator.get_state()[:16].tolist())) % 2**63
        aliases = dict(zip(map(id, self._weights), self._aliases, strict=True))
        with undisturbed(self._call, seed), substituting(self._found, aliases), self._gpu.side_stream():
            size = self._warm_up()
            pool = torch.cuda.graph_pool_handle()
            graph, results = self._gpu.capture(self._forward, pool)
            outputs = distinct_tensors(results)
            captured = CapturedCall(self._inspection, Requests(), graph, self._inputs, results, outputs, size)
            if any(output.requires_grad for output in outputs):
                self._capture_backward(captured, patterns, pool)
        self._refuse_unheld_dropout_state(captured)
        return captured

    def _refuse_what_inspection_found(self) -> None:
        inspection = self._inspection
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in inspection.module.modules()):
            raise CannotUse(KEY, "it holds TorchScript, whose attributes could change unseen")
        if inspection.carried:
            layer, name = inspection.carried[0]
            raise CannotUse(KEY, f"a pass leaves {type(layer).__name__}.{name} to the next, which a graph would freeze")
        if inspection.retains_gradients:
            raise CannotUse(KEY, RETAINS_GRADIENTS)
        if inspection.constants.reads_gradients:
            raise CannotUse(KEY, "its forward pass reads a tensor's .grad, which a graph would freeze")
        if inspection.constants.other_transfer is not None:
            copy = inspection.constants.other_transfer
            raise CannotUse(KEY, f"it copies between the host and the GPU with .{copy}(), which a graph can't repeat")

    def _forward(self) -> Any:
        args, kwargs = self._arguments
        constants = self._inspection.constants.results
        has_constants = any(constant is not None for constant in constants)
        # Under the script's autocast, a weight that was cast before the capture would never be cast again.
        torch.clear_autocast_cache()
        try:
            with UsingConstants(constants) if has_constants else nullcontext():
                return self._inspection.run(self._inspection.forward, *args, **kwargs)
        finally:
            torch.clear_autocast_cache()

    def _backward(self, outputs: list[Tensor], starts: list[Any], pattern: Pattern) -> list[tuple[int, Tensor]]:
        """Return the gradients, each with the position of its leaf. The forward pass's tensors stay as they are."""
        positions = [position for position, leaf in enumerate(self._leaves) if leaf.requires_grad]
        leaves = [self._leaves[position] for position in positions]
        with torch.autocast(self._gpu.device.type, enabled=False):
            gradients = differentiate(compress(outputs, pattern), leaves, compress(starts, pattern), retain_graph=True)
        found = [(position, one) for position, one in zip(positions, gradients, strict=True) if one is not None]
        if any(gradient.layout != torch.strided for _, gradient in found):
            raise CannotUse(KEY, "it has sparse gradients, whose size changes from batch to batch")
        return [(position, _laid_out_like(self._leaves[position], gradient)) for position, gradient in found]

    def _warm_up(self) -> int:
        """Run two eager passes, of which the first does all that happens once. Return the size of their tensors."""
        guard = self._inspection.guard()
        if len(guard) > _MOST_GUARDED_VALUES:
            raise CannotUse(KEY, f"it can read {len(guard):,} Python values, too many to watch for changes")
        arguments = self._describe_arguments()
        size = self._eager_pass()
        with refusing_host_inputs():
            self._eager_pass()
        if changed := guard.first_change():
            raise CannotUse(KEY, f"each pass changes {changed}, which a graph would freeze")
        if reason := self._inspection.opaque_state(self._found):
            raise CannotUse(KEY, reason)
        if self._describe_arguments() != arguments:
            raise CannotUse(KEY, "it changes its inputs in place")
        free, total = self._gpu.free_and_total_bytes()
        # The rest of the script, and any call that stays eager, need as much memory as before.
        if self._held_bytes + size > _SHARE_OF_MEMORY * total or 3 * size > free:
            raise CannotUse(KEY, f"a graph would hold {size / 2**30:.1f} GiB, and leave too little for the script")
        return size

    def _describe_arguments(self) -> Any:
        tensors: list[Tensor] = []
        return signature(self._arguments, tensors), [(id(tensor), tensor._version) for tensor in tensors]

    def _eager_pass(self) -> int:
        before = self._gpu.allocated_bytes()
        results = self._forward()
        outputs: list[Tensor] = []
        try:
            signature(results, outputs, any_object=True)
        except Opaque as error:
            raise CannotUse(KEY, f"it returns {error}, which can't be rebuilt from a graph's tensors") from None
        if len(outputs) != len(distinct_tensors(results)):
            raise CannotUse(KEY, "its outputs are nested too deeply to be rebuilt from a graph's tensors")
        if any(output.device != self._gpu.device for output in outputs):
            raise CannotUse(KEY, "one of its outputs is not on its GPU")
        own = set(map(id, self._leaves))
        if torch.is_grad_enabled() and any(id(leaf) not in own for leaf in walk_graph(outputs)[1]):
            raise CannotUse(KEY, "it uses a tensor that needs gradients and is neither a weight nor an input")
        if not torch.is_grad_enabled() and any(output.requires_grad for output in outputs):
            raise CannotUse(KEY, "it returns a tensor that needs gradients, although they are turned off")
        starts, gradients = _starts(outputs), []
        everything = tuple(output.requires_grad for output in outputs)
        if any(everything):
            gradients = self._backward(outputs, starts, everything)
        size = self._gpu.allocated_bytes() - before
        del gradients
        return 2 * max(size, 0)  # tensors that live only for a moment take memory too

    def _capture_backward(self, captured: CapturedCall, patterns: Collection[Pattern], pool: Any) -> None:
        outputs = captured.outputs
        reached = [set(map(id, walk_graph([output])[1])) for output in outputs]
        used = [position for position, leaf in enumerate(self._leaves) if any(id(leaf) in ids for ids in reached)]
        count = len(self._inputs)
        captured.input_positions = [position for position in used if position < count]
        captured.weights = [self._weights[position - count] for position in used if position >= count]
        captured.reached = [
            {n for n, position in enumerate(used) if id(self._leaves[position]) in ids} for ids in reached
        ]
        captured.grad_outputs = _starts(outputs)
        everything = tuple(output.requires_grad for output in outputs)
        # A script seldom adds the logits to a loss that the model computed from them. Guessing so saves a capture.
        inner = self._inspection.dependencies.inner
        likely = tuple(needs_gradient and position not in inner for position, needs_gradient in enumerate(everything))
        for pattern in dict.fromkeys([everything, *filter(partial(fits, everything), patterns or [likely])]):
            backward = partial(self._backward, outputs, captured.grad_outputs, pattern)
            if pattern != everything:  # its kernels may differ, and cuDNN can't tune them in a capture
                self._backward(distinct_tensors(self._forward()), captured.grad_outputs, pattern)
            graph, found = self._gpu.capture(backward, pool)
            positions = [used.index(position) for position, _ in found]
            captured.backwards[pattern] = BackwardGraph(graph, [gradient for _, gradient in found], positions)

    def _refuse_unheld_dropout_state(self, captured: CapturedCall) -> None:
        """cuDNN frees an RNN's dropout state after a new seed, unless an autograd graph holds it."""
        for layer in self._call.module.modules():
            has_dropout = isinstance(layer, nn.RNNBase) and layer.training and layer.dropout > 0
            if has_dropout and set(map(id, layer.parameters())).isdisjoint(map(id, captured.weights)):
                raise CannotUse(KEY, "an RNN with dropout is in training mode, but gets no gradients")


def fits(everything: Pattern, pattern: Pattern) -> bool:
    """Return whether a call whose outputs can get these gradients could get those of `pattern`."""
    return len(pattern) == len(everything) and any(pattern) and all(compress(everything, pattern))


def _alias(weight: Tensor) -> Tensor:
    alias = nn.Parameter(weight.data) if isinstance(weight, nn.Parameter) else weight.data.requires_grad_()
    vars(alias).update(vars(weight))
    return alias


def _starts(outputs: list[Tensor]) -> list[Tensor | None]:
    return [torch.zeros_like(output) if output.requires_grad else None for output in outputs]


def _laid_out_like(leaf: Tensor, gradient: Tensor) -> Tensor:
    """Autograd would otherwise copy it after each replay, in a launch of its own."""
    return gradient if gradient.stride() == leaf.stride() else torch.empty_like(leaf).copy_(gradient)
