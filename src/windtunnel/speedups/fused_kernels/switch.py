"""Runs a plain model through the fused kernels, for the length of a pass. Outside one, the model is untouched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn

from windtunnel.speedups.fused_kernels.arguments import Arguments
from windtunnel.speedups.fused_kernels.patterns import LAYERS, rewrite
from windtunnel.speedups.fused_kernels.state import FusionState, Watch
from windtunnel.speedups.fused_kernels.tracing import FusedForward, traced
from windtunnel.speedups.fused_kernels.weight_grad_stream import WeightGradStream

KEY = "train.fused_kernels"
Mode = Literal["plain", "references", "kernels"]  # "references" is the traced model with PyTorch's own layers
_MOST_GRAPHS = 8  # of one module in one mode, as an argument may be a number that changes in each call


class Fusion:
    def __init__(self, model: nn.Module, stream_dtype: torch.dtype | None) -> None:
        """With a `stream_dtype`, convolutions in that dtype compute their weight gradients on a second stream."""
        self.model = model
        self.state = FusionState(None if stream_dtype is None else WeightGradStream(model, stream_dtype))
        self._containers = [module for module in model.modules() if _holds_layers(module)]
        self._forwards: dict[tuple[nn.Module, bool, bool], dict[Arguments, Callable[..., Any] | None]] = {}
        self._traces, self._outside_checkpoints = True, _checkpointing()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Use the kernels for one forward pass. Call `finish_backward` after its backward pass."""
        if self.state.weight_grad_stream is not None:
            self.state.weight_grad_stream.begin()
        self._outside_checkpoints = _checkpointing()
        for module in self._containers:
            vars(module)["forward"] = FusedForward(self._forward, module)
        try:
            yield
        finally:
            for module in self._containers:
                del vars(module)["forward"]

    def trace_evaluation_again(self) -> None:
        """Forget the traces made without gradients. Those of the checks saw the model before its first evaluation."""
        self._forwards = {key: run for key, run in self._forwards.items() if key[2]}

    def finish_backward(self) -> None:
        if self.state.weight_grad_stream is not None:
            self.state.weight_grad_stream.finish()

    @contextmanager
    def running(self, mode: Mode, watch: Watch | None = None) -> Iterator[None]:
        """Run in this mode, for the checks. `watch` is given each layer that a kernel can replace, with its output."""
        self._traces, self.state.kernels, self.state.watch = mode != "plain", mode == "kernels", watch
        try:
            yield
        finally:
            self._traces, self.state.kernels, self.state.watch = True, True, None

    def _forward(self, module: nn.Module, /, *inputs: Any, **options: Any) -> Any:
        arguments, tensors = Arguments.of(inputs, options)
        # The backward pass repeats a checkpointed module without the kernels, where dropout could draw another mask.
        if self._traces and arguments is not None and _checkpointing() == self._outside_checkpoints:
            forwards = self._forwards.setdefault((module, module.training, torch.is_grad_enabled()), {})
            if arguments not in forwards and len(forwards) < _MOST_GRAPHS:
                graph = traced(module, arguments)
                forwards[arguments] = graph.forward if graph is not None and rewrite(graph, self.state) else None
            if (forward := forwards.get(arguments)) is not None:
                return forward(*tensors)
        return type(module).forward(module, *inputs, **options)


def _checkpointing() -> tuple[Any, bool]:
    """Return what checkpoint() changes: the hooks on saved tensors, or whether an autograd.Function's pass runs."""
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return torch._C._autograd._top_saved_tensors_default_hooks(False), in_function


def _holds_layers(module: nn.Module) -> bool:
    inner = (part for child in module.children() for part in child.modules())
    scripted = isinstance(module, torch.jit.ScriptModule)
    return not scripted and "forward" not in vars(module) and any(isinstance(part, LAYERS) for part in inner)
