"""Gives a script the true gradient of an output, such as the logits, from which the model computed another, its loss.

A switch hands the script copies of the outputs, or outputs of one autograd node for the whole call. Either way the loss
no longer depends on the script's logits. So a hook, `retain_grad` or `autograd.grad` on such a tensor is redirected to
where the whole gradient arrives: to the original of a copy, or into an eager repetition of a traced call.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from windtunnel.speedups.outside_dynamo import passes_through
from windtunnel.workloads.script.injected.switches.switch import patch
from windtunnel.workloads.script.injected.switches.tracing.tensors import walk_nodes

if TYPE_CHECKING:
    from windtunnel.workloads.script.injected.switches.tracing.recomputing import RepeatableCall

_IS_COPY, _READER = "windtunnel copy", "windtunnel reader"  # keys of an autograd node's `metadata`
Copy = Callable[[Tensor], Tensor]


def with_links(copy: Copy, results: Iterable[Tensor]) -> Copy:
    """Return a function that copies a model's outputs as `copy` does, given the tensors that one of its passes left."""
    results = [one for one in results if one.grad_fn is not None]
    nodes = [original_edge(one).node for one in results]
    ancestors = walk_nodes([following for node in nodes for following, _ in node.next_functions])[0]
    if set(nodes).isdisjoint(ancestors) and not any(map(retains_gradient, results)):
        return copy

    def linked_copy(original: Tensor) -> Tensor:
        new = copy(original)
        if new is not original and new.grad_fn is not None and original.grad_fn is not None:
            new.grad_fn.metadata[_IS_COPY] = True  # type: ignore[index]
            if retains_gradient(original):
                new.retain_grad()
        return new

    return linked_copy


def original_edge(tensor: Tensor) -> GradientEdge:
    """Return where the gradient of this tensor arrives, or that of its original if it is a switch's copy."""
    node: Any = tensor.grad_fn
    slot = tensor.output_nr
    while node is not None and _IS_COPY in node.metadata:
        node, slot = node.next_functions[0]
    return GradientEdge(node, slot)


class Reader:
    """Does for one of the script's tensors what autograd does with a tensor's hooks and with `retain_grad`."""

    def __init__(self, tensor: Tensor) -> None:
        self.hooks: OrderedDict[int, Callable[[Tensor], Tensor | None]] = OrderedDict()
        self.retains = False
        self.collected: list[Tensor] | None = None  # a list while `autograd.grad` asks for this tensor
        self._tensor, self._dtype = weakref.ref(tensor), tensor.dtype

    def attach(self, edge: GradientEdge) -> None:
        slot = edge.output_nr

        def before_node(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
            if (gradient := gradients[slot]) is None:
                return None
            return *gradients[:slot], self.read(gradient).to(gradient.dtype), *gradients[slot + 1 :]

        edge.node.register_prehook(before_node)

    def read(self, gradient: Tensor) -> Tensor:
        gradient = gradient.to(self._dtype)
        gradient = gradient.contiguous() if gradient.layout == torch.strided else gradient
        if self.collected is not None:  # as in PyTorch, `autograd.grad` gets this if the pass goes on past the tensor
            self.collected.append(gradient)
        for hook in list(self.hooks.values()):
            changed = hook(gradient)
            gradient = gradient if changed is None else changed
        if self.retains and (tensor := self._tensor()) is not None:
            earlier = _grad_of(tensor)
            tensor.grad = gradient.clone() if earlier is None else earlier + gradient
        return gradient


def retains_gradient(tensor: Tensor) -> bool:
    readers = {} if tensor.grad_fn is None else tensor.grad_fn.metadata.get(_READER, {})  # type: ignore[attr-defined]
    return tensor.retains_grad or any(reader.retains for reader in readers.values())


def _grad_of(tensor: Tensor) -> Tensor | None:
    with warnings.catch_warnings(action="ignore"):  # PyTorch does not know that this tensor retains its gradient
        return tensor.grad


def _repeatable_behind(edge: GradientEdge) -> RepeatableCall | None:
    """Return the traced call that this is an output of, if it computed another output from this one."""
    repeatable = getattr(edge.node, "repeatable", None)
    return repeatable if repeatable is not None and repeatable.is_inner(edge.output_nr) else None


def _reader_of(tensor: Any) -> Reader | None:
    """Return None for a tensor that autograd itself serves well."""
    if is_compiling() or getattr(tensor, "grad_fn", None) is None:
        return None
    edge = original_edge(tensor)
    repeatable = _repeatable_behind(edge)
    if repeatable is None and edge.node is tensor.grad_fn:
        return None
    readers = tensor.grad_fn.metadata.setdefault(_READER, {})
    if tensor.output_nr not in readers:
        reader = readers[tensor.output_nr] = Reader(tensor)
        if repeatable is None:
            reader.attach(edge)
        else:
            repeatable.add_reader(edge.output_nr, reader)
    return readers[tensor.output_nr]


def redirect_reads(patches: ExitStack) -> None:
    own_register, own_retain, own_run = Tensor.register_hook, Tensor.retain_grad, torch.autograd._engine_run_backward

    @functools.wraps(own_register)
    @passes_through
    def register_hook(tensor: Tensor, hook: Any) -> Any:
        if (reader := _reader_of(tensor)) is None:
            return own_register(tensor, hook)
        handle = RemovableHandle(reader.hooks)
        reader.hooks[handle.id] = hook
        return handle

    @functools.wraps(own_retain)
    @passes_through
    def retain_grad(tensor: Tensor) -> None:
        if (reader := _reader_of(tensor)) is None:
            own_retain(tensor)
        else:
            reader.retains = True

    @functools.wraps(own_run)
    @passes_through
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        readers = [_reader_of(one) for one in args[4]] if args[4:] else []
        return _run_with_readers(own_run, readers, *args, **kwargs) if any(readers) else own_run(*args, **kwargs)

    patch(patches, Tensor, "register_hook", register_hook)
    patch(patches, Tensor, "retain_grad", retain_grad)
    patch(patches, torch.autograd, "_engine_run_backward", run_backward)


def _run_with_readers(
    run: Callable[..., Any],
    readers: list[Reader | None],
    roots: Any,
    starts: Any,
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    allow_unreachable: bool,
    accumulate_grad: bool,
) -> Any:
    """Run `backward(inputs=...)` or `autograd.grad`, where `readers` has an entry for each input."""
    targets = [original_edge(one) if reader else one for one, reader in zip(inputs, readers, strict=True)]
    if accumulate_grad:  # autograd runs the node of each target, which calls the readers
        for reader in filter(None, readers):
            reader.retains = True
        return run(roots, starts, retain_graph, create_graph, tuple(targets), allow_unreachable, accumulate_grad=True)

    # Autograd stops before a target's node. A traced call goes on from the gradients of all its outputs.
    calls = {edge.node: call for edge, reader in zip(targets, readers) if reader and (call := _repeatable_behind(edge))}  # noqa: B905
    outputs = [GradientEdge(node, slot) for node, call in calls.items() for slot in _slots(call)]
    for reader in filter(None, readers):
        reader.collected = []
    try:
        found = run(roots, starts, retain_graph, create_graph, (*targets, *outputs), True, accumulate_grad=False)
        gradients, arrived = list(found[: len(targets)]), dict(zip(outputs, found[len(targets) :], strict=True))
        for node, call in calls.items():
            missing = [n for n, reader in enumerate(readers) if reader and targets[n].node is node]
            if missing := [n for n in missing if not readers[n].collected]:  # type: ignore[union-attr]
                grad_outputs = [arrived.get(GradientEdge(node, slot)) for slot in range(len(call.differentiable))]
                with torch.set_grad_enabled(create_graph):
                    inner = call.output_gradients([targets[n].output_nr for n in missing], grad_outputs)
                for position, gradient in zip(missing, inner, strict=True):
                    gradients[position] = gradient
        with torch.set_grad_enabled(create_graph):
            gradients = [_as_read(reader, gradient) for reader, gradient in zip(readers, gradients, strict=True)]
    finally:
        for reader in filter(None, readers):
            reader.collected = None
    if not allow_unreachable and any(gradient is None for gradient in gradients):
        raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph.")
    return tuple(gradients)


def _slots(call: RepeatableCall) -> list[int]:
    return [slot for slot, needs_gradient in enumerate(call.differentiable) if needs_gradient]


def _as_read(reader: Reader | None, gradient: Tensor | None) -> Tensor | None:
    if reader is not None and reader.collected:
        return reader.collected[-1]
    return gradient if reader is None or gradient is None else reader.read(gradient)
