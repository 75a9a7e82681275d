"""What the patterns use to find runs of layers in a graph, and to replace them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.fused_kernels.tracing import unhooked
from windtunnel.speedups.kernels.activation import Activation

_ACTIVATIONS: dict[Any, Activation] = {
    **dict.fromkeys((nn.ReLU, functional.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **dict.fromkeys((nn.GELU, functional.gelu), "gelu"),
    **dict.fromkeys((nn.SiLU, functional.silu), "silu"),
    **dict.fromkeys((nn.ReLU6, functional.relu6), "relu6"),
    **dict.fromkeys((nn.Hardswish, functional.hardswish), "hardswish"),
}


class Editor:
    def __init__(self, module: fx.GraphModule, state: FusionState) -> None:
        self.module, self.graph, self.state = module, module.graph, state
        self.replaced = 0

    def layer(self, node: Any, *kinds: type) -> Any:
        """Return the module that the node calls, if it is of exactly one of these classes and has no hooks."""
        if not isinstance(node, fx.Node) or node.op != "call_module" or node.kwargs or not node.args:
            return None
        layer = self.module.get_submodule(str(node.target))
        return layer if type(layer) in kinds and unhooked(layer) and "forward" not in vars(layer) else None

    def calls(self, *kinds: type) -> list[fx.Node]:
        return [node for node in self.graph.nodes if self.layer(node, *kinds) is not None]

    def called_once(self, layer: nn.Module) -> bool:
        called = (self.module.get_submodule(node.target) for node in self.graph.nodes if node.op == "call_module")
        return sum(part is layer for module in called for part in module.modules()) == 1

    def take_activation(self, run: list[fx.Node]) -> Activation:
        """Add the activation that directly follows the run to it, and return its name."""
        if (node := follower(run[-1])) is None or node.args != (run[-1],):
            return "none"
        kind: Callable[..., Any] | str = node.target
        options: dict[str, Any] = dict(node.kwargs)
        if node.op == "call_module":
            layer = self.layer(node, *(known for known in _ACTIVATIONS if isinstance(known, type)))
            kind, options = type(layer), getattr(layer, "__dict__", {})
        if node.op == "output" or kind not in _ACTIVATIONS:
            return "none"
        run.append(node)
        return "gelu_tanh" if options.get("approximate") == "tanh" else _ACTIVATIONS[kind]

    def replace(self, run: list[fx.Node], fused: nn.Module, arguments: tuple[Any, ...]) -> fx.Node:
        """Call `fused` where the run ended, and return that call. Only the run's last node may have other readers."""
        self.replaced += 1
        self.module.add_submodule(name := f"_fused_{self.replaced}", fused)
        with self.graph.inserting_after(run[-1]):
            run[-1].replace_all_uses_with(call := self.graph.call_module(name, arguments))
        for node in reversed(run):
            self.graph.erase_node(node)
        return call


def only_consumer(node: Any) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def follower(node: fx.Node) -> fx.Node | None:
    """Return the node that runs next, if it alone reads this one. Nothing can then change a tensor between the two."""
    return node.next if only_consumer(node) is node.next else None
