"""train.compile for a script: torch.compile around a model's call, in training.

The model itself is not wrapped or changed, so its `state_dict()` has no `_orig_mod.`. Only shapes that come often are
compiled, and each is checked before its first use. Evaluation and an epoch's short last batch stay eager.
"""

from __future__ import annotations

from collections import Counter
from types import FunctionType
from typing import Any, NamedTuple

import torch

from windtunnel.speedups.compile import compilation_so_far
from windtunnel.speedups.errors import CannotUse, type_and_message
from windtunnel.workloads.script.injected.switches.checking import Checker
from windtunnel.workloads.script.injected.switches.nested import tensors_in
from windtunnel.workloads.script.injected.switches.side_effects.rehearsal import lasting_effect
from windtunnel.workloads.script.injected.switches.switch import Call, Forward
from windtunnel.workloads.script.injected.switches.tracing.first_order import FirstOrderOnly, TracingSwitch
from windtunnel.workloads.script.injected.switches.tracing.replay_counts import REPLAYS
from windtunnel.workloads.script.injected.uncounted import UncountedWork, uncounted

BACKEND = "inductor"
_FEWEST_CALLS, _SMALLEST_SHARE = 5, 0.2  # of a further shape that is worth a compilation
_MOST_SHAPES = 3
_CALLS_BEFORE_DYNAMIC = 100  # if half of these had other shapes, one compilation serves all further shapes


class CompileSwitch(TracingSwitch):
    name = "compile"
    why_idle = "the script trained no module with parameters"
    inside_autocast = True

    def wrap(self, call: Call, inner: Forward) -> Forward:
        if not torch.is_grad_enabled():
            return inner
        if any(_is_compiled(layer) for layer in call.module.modules()):
            self.why_idle = "the script already compiles its model"
            return inner
        if isinstance(inner, FirstOrderOnly):
            raise CannotUse(self.key, "train.fused_kernels has replaced its layers, and the two can't be combined")
        self._before = compilation_so_far()
        return FirstOrderOnly(self, call, inner, _CompiledModel(self, call, inner))

    def passed_check(self, call: Call, forward: Forward) -> None:
        after, model = compilation_so_far(), type(call.module).__name__
        graphs, breaks = after.graphs - self._before.graphs, after.graph_breaks - self._before.graph_breaks
        if graphs:
            self.acted(model, f"compiled graphs: {graphs}, graph breaks: {breaks}")
        else:
            self.why_idle = "torch.compile found nothing to compile"


class _Shapes(NamedTuple):
    sizes: tuple[tuple[torch.Size, torch.dtype], ...]
    need_gradients: tuple[bool, ...]


class _CompiledModel:
    def __init__(self, switch: CompileSwitch, call: Call, inner: Forward) -> None:
        self._switch, self._module, self._inner = switch, call.module, inner
        self._static = _compiled(inner, dynamic=False)
        self._forwards: dict[_Shapes, Forward] = {_shapes(call.args, call.kwargs): self._static}
        self._for_other_shapes: Forward | None = None
        self._misses: Counter[_Shapes] = Counter()
        self._calls = -REPLAYS[id(call.module)]  # so that the sum of the two counts from now

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        shapes = _shapes(args, kwargs)
        if not UncountedWork.depth:  # a check or a capture must run what the script's last call ran
            self._calls += 1
            if shapes not in self._forwards and self._for_other_shapes is None:
                self._consider(shapes, Call(self._module, args, kwargs))
        return (self._forwards.get(shapes) or self._for_other_shapes or self._inner)(*args, **kwargs)

    def _consider(self, shapes: _Shapes, call: Call) -> None:
        self._misses[shapes] += 1
        calls = self._calls + REPLAYS[id(self._module)]
        is_frequent = self._misses[shapes] >= max(_FEWEST_CALLS, _SMALLEST_SHARE * calls)
        # A GAN's discriminator gets the same shapes with and without gradients, in each step.
        is_variant = any(shapes.sizes == known.sizes for known in self._forwards)
        if (is_frequent or is_variant) and len(self._forwards) < _MOST_SHAPES:
            del self._misses[shapes]
            self._forwards[shapes] = self._checked(self._static, call)
        elif calls >= _CALLS_BEFORE_DYNAMIC and 2 * self._misses.total() >= calls:
            self._for_other_shapes = self._checked(_compiled(self._inner, dynamic=True), call)

    def _checked(self, compiled: Forward, call: Call) -> Forward:
        try:
            with uncounted():
                if effect := lasting_effect(call, self._inner):
                    raise CannotUse(self._switch.key, effect)
                difference = Checker(call).difference(compiled, self._inner)
            if difference is None:
                return compiled
            reason = f"compared with eager PyTorch, {difference}"
        except Exception as error:
            reason = error.reason if isinstance(error, CannotUse) else type_and_message(error)
        self._switch.dropped(f"{type(self._module).__name__} with other shapes", reason)
        return self._inner


def _compiled(inner: Forward, dynamic: bool) -> Forward:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return inner(*args, **kwargs)

    # Dynamo keeps at most 8 compilations for a code object, so each model gets its own.
    own = FunctionType(forward.__code__.replace(), globals(), closure=forward.__closure__)
    # With eager PyTorch's dropout masks, the check can compare the very code that then trains.
    options: Any = {"fallback_random": True} if BACKEND == "inductor" else None
    return torch.compile(own, backend=BACKEND, dynamic=dynamic, options=options)


def _shapes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Shapes:
    tensors = tensors_in((args, kwargs))
    return _Shapes(tuple((one.shape, one.dtype) for one in tensors), tuple(one.requires_grad for one in tensors))


def _is_compiled(layer: torch.nn.Module) -> bool:
    is_wrapper = type(layer).__name__ == "OptimizedModule" or hasattr(layer.forward, "_torchdynamo_orig_callable")
    return is_wrapper or layer._compiled_call_impl is not None
