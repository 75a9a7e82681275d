"""Traces a module's forward pass with torch.fx, unless the graph would behave differently from its Python code."""

import copy
import operator
import warnings
from functools import partial
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

from windtunnel.speedups.fused_kernels.arguments import ONE_TENSOR, Arguments
from windtunnel.speedups.model_state.state import random_state, set_random_state


class FusedForward(partial[Any]):
    """Stands in for a module's `forward` while the kernels are applied. Any other replacement is the user's."""


def unhooked(module: nn.Module) -> bool:
    return not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def runs_own_forward(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), FusedForward | None)


def traced(module: nn.Module, arguments: Arguments = ONE_TENSOR) -> fx.GraphModule | None:
    """Trace this module, or return None if its Python code does more than a graph can. The graph takes only tensors.

    Its children stay calls in the graph, except those that `_unfolds` names. A node's `meta["owner"]` is the module
    whose own code made it.
    """
    closed: set[type] = set()  # the classes that could not be unfolded
    # nn.TransformerEncoderLayer would look at its input to choose a path that only plain inference can take.
    fast_path = torch.backends.mha.get_fastpath_enabled() and not (module.training or torch.is_autocast_enabled())
    while True:
        tracer, drawn = _Tracer(module, arguments, closed), random_state()
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                patch.object(torch.autograd.Function, "apply", _refuse),
                patch.object(torch.backends.mha, "_is_fastpath_enabled", fast_path),
            ):
                return fx.GraphModule(module, tracer.trace(_detached(module)))
        except Exception:  # such as a branch on a tensor
            set_random_state(drawn)
            if len(tracer.owners) <= 1 or type(tracer.owners[-1]) in closed:
                return None
            closed.add(type(tracer.owners[-1]))


def _unfolds(module: nn.Module, arguments: tuple[Any, ...]) -> bool:
    """Whether a child's pass becomes part of its parent's graph, where a pattern can see across the two.

    That is so for an nn.Sequential, a subclass of BatchNorm2d, a layer that takes a list or concatenates,
    squeeze-and-excitation, a part of a transformer, and a layer without children from outside PyTorch, which usually
    wraps a function.
    """
    forward = type(module).forward
    if not unhooked(module) or not runs_own_forward(module):
        return False
    if not isinstance(forward, FunctionType) or type(module).__call__ is not nn.Module.__call__:
        return False
    if forward is nn.Sequential.forward or (isinstance(module, nn.BatchNorm2d) and type(module) is not nn.BatchNorm2d):
        return True
    if forward.__module__.startswith("torch."):
        return False
    asks_for_types = {"isinstance", "is_tensor", "type"} & set(forward.__code__.co_names)  # a traced value is no Tensor
    spanned = "cat" in forward.__code__.co_names or _is_gate(module) or _is_part_of_transformer(module)
    return any(isinstance(given, list) for given in arguments) or (
        not asks_for_types and (spanned or not module._modules)
    )


def _is_part_of_transformer(module: nn.Module) -> bool:
    def holds(*kinds: type) -> bool:
        return any(isinstance(part, kinds) for part in module.modules())

    return holds(nn.Linear, nn.LayerNorm) and not holds(nn.BatchNorm2d) and module._compiled_call_impl is None


def _is_gate(module: nn.Module) -> bool:
    """Whether it has the layers of squeeze-and-excitation: the only ones with weights are two 1 x 1 convolutions."""
    weighted = [child for child in module.children() if any(True for _ in child.parameters())]
    return len(weighted) == 2 and all(type(child) is nn.Conv2d and child.kernel_size == (1, 1) for child in weighted)


def _refuse(*_: Any, **__: Any) -> None:
    raise fx.proxy.TraceError("a graph would lose the backward pass of an autograd.Function")


def _detached(module: nn.Module) -> nn.Module:
    """Return a shallow copy with the same children, so that what the pass writes to it does not reach the model."""
    duplicate = object.__new__(type(module))
    own = {name: value for name, value in vars(module).items() if name != "forward"}
    vars(duplicate).update(own | {name: copy.copy(v) for name, v in own.items() if isinstance(v, list | dict | set)})
    if isinstance(duplicate, nn.BatchNorm2d) and type(duplicate)._check_input_dim is nn.BatchNorm2d._check_input_dim:
        vars(duplicate)["_check_input_dim"] = lambda given: torch._assert(given.ndim == 4, "expected 4D input")
    return duplicate


def _marked(value: Any) -> Any:
    if isinstance(value, dict | list | set | tuple):
        return [_marked(item) for item in (value.values() if isinstance(value, dict) else value)]
    return id(value), value._version if isinstance(value, Tensor) else None


def _modes() -> tuple[Any, ...]:
    casting = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    cuda, saving = torch.backends.cuda, torch._C._autograd._top_saved_tensors_default_hooks(False)
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return torch.is_grad_enabled(), casting, attention, saving


def _in_place(operation: Any) -> Any:
    return lambda value, other: value.tracer.create_proxy("call_function", operation, (value, other), {})


class _Value(fx.Proxy):
    """fx alone would record `a += b` as `a = a + b`, which leaves other names of `a` as they were."""

    __iadd__, __isub__, __imul__, __itruediv__ = map(
        _in_place, (operator.iadd, operator.isub, operator.imul, operator.itruediv)
    )

    def __getattr__(self, name: str) -> "_Attribute":
        return _Attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("tracer", "node", "root", "attr", "_node"):  # fx's own
            raise fx.proxy.TraceError("a graph would lose an assignment such as `weight.data *= mask`")
        super().__setattr__(name, value)


class _Attribute(fx.proxy.Attribute, _Value):
    """Such as `weight.data`."""


class _OnlyTracedValues(TorchDispatchMode):
    """A pass can reach real tensors, as through `parameters()`. What it does with those happens only while tracing."""

    def __torch_dispatch__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function._schema.is_mutable or isinstance(result := function(*arguments, **keywords or {}), int | float):
            raise fx.proxy.TraceError("a graph would not change this tensor, or read its value, again")
        return result


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, module: nn.Module, arguments: Arguments, closed: set[type]) -> None:
        super().__init__()
        self._module, self._arguments, self._closed, self._modes = module, arguments, closed, _modes()
        self.owners: list[nn.Module] = []  # whose passes are running, or were when one failed

    def create_args_for_root(self, *_: Any, **__: Any) -> tuple[Any, list[Any]]:
        values = [self.create_proxy("placeholder", f"tensor_{n}", (), {}) for n in range(self._arguments.tensors)]

        def run() -> Any:
            inputs, options = given = self._arguments.filled(values)
            before = _marked(given)
            with _OnlyTracedValues():
                result = self._run(self._module, self.root, inputs, options)
            if _marked(given) != before:
                raise fx.proxy.TraceError("a graph would not change its caller's list")
            return result

        return run, []

    def call_module(self, module: nn.Module, _: Any, arguments: Any, keywords: Any) -> Any:
        path = self.path_of_module(module)
        if type(module) in self._closed or not _unfolds(module, arguments):
            return self.create_proxy("call_module", path, arguments, keywords)
        return self._run(module, _detached(module), arguments, keywords)

    def create_node(self, *given: Any, **options: Any) -> fx.Node:
        node = super().create_node(*given, **options)
        node.meta["owner"] = self.owners[-1] if self.owners else self._module
        return node

    def _run(self, module: nn.Module, duplicate: Any, inputs: Any, options: Any) -> Any:
        def state() -> Any:  # fx keeps a tensor that the pass made from constants as a new attribute of the root
            return _marked(vars(duplicate)), len(vars(self.root)), random_state()

        self.owners.append(module)
        before, result = state(), type(module).forward(duplicate, *inputs, **options)
        self.create_arg(result)
        if state() != before:
            raise fx.proxy.TraceError("the pass changes Python's state")
        self.owners.pop()
        return result

    def proxy(self, node: fx.Node) -> fx.Proxy:
        if _modes() != self._modes:
            raise fx.proxy.TraceError("a graph would lose no_grad(), autocast(), sdpa_kernel() or checkpoint()")
        return _Value(node, self)
