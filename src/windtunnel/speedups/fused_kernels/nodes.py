"""Questions about a graph's nodes, whichever way the model's code has spelled an operation."""

import operator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_IN_PLACE = operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.setitem


def is_call(node: Any, *targets: Any) -> bool:
    """Return whether the node calls one of these functions, or a method of one of these names."""
    return isinstance(node, fx.Node) and node.op in ("call_function", "call_method") and node.target in targets


def sizes_given(node: fx.Node) -> tuple[Any, ...]:
    """Return the arguments of a call such as `view`, which takes them one by one or as a sequence."""
    given = node.args[1:]
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], list | tuple) else given


def permutes(node: Any, order: tuple[int, ...]) -> bool:
    return is_call(node, "permute", torch.permute) and sizes_given(node) == order


def reads_shape(node: fx.Node) -> bool:
    return is_call(node, "size", "dim") or (is_call(node, getattr) and node.args[1] in ("shape", "ndim", "device"))


def first_reader(node: fx.Node) -> fx.Node | None:
    """Return the first node that reads this one's values."""
    return min((user for user in node.users if not reads_shape(user)), default=None)


def is_changed_in_place(node: fx.Node) -> bool:
    def changes(user: fx.Node) -> bool:
        if user.op == "call_module":
            return getattr(user.graph.owning_module.get_submodule(user.target), "inplace", False)  # type: ignore[union-attr, arg-type]
        name = getattr(user.target, "__name__", str(user.target))
        return user.target in _IN_PLACE or name.endswith("_") or bool(user.kwargs.get("inplace"))

    return any(user.args[:1] == (node,) and changes(user) for user in node.users)


def keep_operands(graph: fx.Graph) -> None:
    """fx writes `b = a; b += 1` as `a += 1; b = a`, which changes `a` if it is a number. Give `b` its own variable."""
    for node in graph.nodes:
        if is_call(node, *_IN_PLACE) and len(node.args[0].users) > 1:
            with graph.inserting_before(node):
                node.update_arg(0, graph.call_function(_same, node.args[:1]))


def _same(value: Any) -> Any:
    return value


def layer_norms(graph: fx.Graph) -> list[fx.Node]:
    """Return the calls of `layer_norm`. After `patterns.transformer`, nn.LayerNorm is among them."""
    return [node for node in graph.nodes if is_call(node, functional.layer_norm)]
