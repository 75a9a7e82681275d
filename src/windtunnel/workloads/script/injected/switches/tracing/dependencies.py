"""How the results of one eager pass depend on each other and on the weights, which one autograd node can't tell."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import compress
from typing import Any

from torch import Tensor

from windtunnel.workloads.script.injected.switches.nested import tensors_in
from windtunnel.workloads.script.injected.switches.tracing.inner_gradients import original_edge
from windtunnel.workloads.script.injected.switches.tracing.tensors import walk_graph

INPUT_WITH_HISTORY = "its outputs are independent, and an input is itself computed from tensors that need gradients"
Pattern = tuple[bool, ...]  # for each result, whether the script's backward pass brings it a gradient


class Dependencies:
    def __init__(self, results: list[Tensor], weights: Iterable[Tensor]) -> None:
        self.count = len(results)
        walks, own = [walk_graph([one]) for one in results], set(map(id, weights))
        self._weights_of = [own.intersection(map(id, leaves)) for _, leaves in walks]
        self._differentiable = {position for position, one in enumerate(results) if one.requires_grad}
        edges = list(map(original_edge, results))
        nodes = [set(found) for found, _ in walks]
        savers = [{node for node in found if _saves_tensors(node.__class__)} for found in nodes]
        self.inner: set[int] = set()  # the results that another is computed from
        self._spent_with = [{position} for position in range(self.count)]  # whose graph a pass from each result frees
        for first, edge in enumerate(edges):
            for second, other in enumerate(edges):
                is_reached = first != second and other.node in nodes[first]
                if is_reached and (other.node is not edge.node or other == edge):
                    self.inner.add(second)
                if is_reached or not savers[first].isdisjoint(savers[second]):
                    self._spent_with[first].add(second)
        leaves_others = [bool(self._differentiable - self._spent_with[one]) for one in self._differentiable]
        self.has_independent = any(leaves_others)
        self._is_split = self.has_independent and all(leaves_others)
        self._unused_weights: dict[Pattern, set[int]] = {}

    def unused_weights(self, pattern: Pattern) -> set[int]:
        """Return the id() of each weight that eager PyTorch gives no gradient, if only these results get one."""
        if pattern not in self._unused_weights:
            used = compress(self._weights_of, pattern) if len(pattern) == self.count else self._weights_of
            self._unused_weights[pattern] = set().union(*self._weights_of).difference(*used)
        return self._unused_weights[pattern]

    def would_free_history(self, inputs: Any) -> bool:
        """Whether one node for the call would let a pass from one output free the graph behind another's input."""
        return self._is_split and any(one.grad_fn is not None for one in tensors_in(inputs))

    def allows_another_pass(self, pattern: Pattern) -> bool:
        """Whether a backward pass from these results leaves another's graph whole, as an actor's leaves a critic's."""
        if not self.has_independent or len(pattern) != self.count:
            return False
        return bool(self._differentiable.difference(*compress(self._spent_with, pattern)))


@cache
def _saves_tensors(kind: type) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(kind))
