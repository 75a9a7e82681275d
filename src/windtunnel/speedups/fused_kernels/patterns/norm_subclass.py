"""Finds BatchNorm2d's own work in the traced pass of a subclass, such as timm's BatchNormAct2d, as one call."""

import inspect
import operator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx, nn
from torch.nn import functional

from windtunnel.speedups.fused_kernels.editor import Editor, only_consumer

LAYERS = ()
_TENSORS = "running_mean", "running_var", "weight", "bias"
_plain: WeakKeyDictionary[nn.Module, nn.BatchNorm2d] = WeakKeyDictionary()


def rewrite(editor: Editor) -> None:
    for node in editor.graph.find_nodes(op="call_function", target=functional.batch_norm):
        given = inspect.signature(functional.batch_norm).bind(*node.args, **node.kwargs)
        given.apply_defaults()
        if (run := _run_of(node, given.arguments)) is None:
            continue
        source = given.arguments["input"]
        editor.replace(run, _as_plain(node.meta["owner"]), (source,))
        for unread in editor.graph.find_nodes(op="get_attr"):
            if not unread.users:
                editor.graph.erase_node(unread)
        _drop_check_of_dimensions(editor.graph, source)


def _run_of(node: fx.Node, given: dict[str, Any]) -> list[fx.Node] | None:
    """Return the nodes that do exactly what nn.BatchNorm2d's pass would, or None if this call does something else."""
    layer = node.meta.get("owner")
    if not isinstance(layer, nn.BatchNorm2d) or not layer.track_running_stats or layer.momentum is None:
        return None
    numbers = given["training"], given["momentum"], given["eps"]
    if numbers != (layer.training, layer.momentum, layer.eps) or not all(_is(given[n], layer, n) for n in _TENSORS):
        return None
    if not layer.training:
        return [node]
    counting = node.prev
    while counting.op == "get_attr":
        counting = counting.prev
    counts = (counting.target, counting.args[1:]) == ("add_", (1,)) and not (counting.kwargs or counting.users)
    return [counting, node] if counts and _is(counting.args[0], layer, "num_batches_tracked") else None


def _is(node: Any, layer: nn.Module, name: str) -> bool:
    if not isinstance(node, fx.Node) or node.op != "get_attr":
        return False
    return operator.attrgetter(str(node.target))(node.graph.owning_module) is getattr(layer, name)


def _as_plain(layer: nn.Module) -> nn.BatchNorm2d:
    """Return an nn.BatchNorm2d that shares all of the layer's attributes, and so follows every change to them."""
    if layer not in _plain:
        _plain[layer] = object.__new__(nn.BatchNorm2d)
        object.__setattr__(_plain[layer], "__dict__", vars(layer))
    return _plain[layer]


def _drop_check_of_dimensions(graph: fx.Graph, source: fx.Node) -> None:
    """BatchNorm2d asserts `ndim == 4` itself, and a second reader of its input would end a run of layers."""
    for reading in [user for user in source.users if (user.target, user.args[1:]) == (getattr, ("ndim",))]:
        if (equal := only_consumer(reading)) and (equal.target, equal.args[1:]) == (operator.eq, (4,)):
            asserting = only_consumer(equal)
            if asserting is None or asserting.target is not torch._assert:
                continue
            graph.erase_node(asserting)
            graph.erase_node(equal)
        if not reading.users:
            graph.erase_node(reading)
