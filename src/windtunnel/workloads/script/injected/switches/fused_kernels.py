"""train.fused_kernels for a script: our Triton kernels for what surrounds convolutions and matrix products.

torch.fx holds a model's Python values as constants, so the model is traced again when the script changes one.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn

from windtunnel.speedups.errors import CannotUse, attribute_errors_to
from windtunnel.speedups.fused_kernels.switch import Fusion
from windtunnel.speedups.model_state.guard import Guard
from windtunnel.workloads.script.injected.switches.checking import SAME_KERNELS, Checker, undisturbed, without_tuning
from windtunnel.workloads.script.injected.switches.nested import map_tensors, tensors_in
from windtunnel.workloads.script.injected.switches.side_effects.rehearsal import lasting_effect
from windtunnel.workloads.script.injected.switches.switch import Call, Forward
from windtunnel.workloads.script.injected.switches.tracing.first_order import FirstOrderOnly, TracingSwitch
from windtunnel.workloads.script.injected.switches.tracing.inspection import Inspection
from windtunnel.workloads.script.injected.switches.tracing.tensors import as_non_leaves
from windtunnel.workloads.script.injected.uncounted import UncountedWork, uncounted

DEVICE_TYPE = "cuda"
_MOST_TRACES = 8


class FusedKernelsSwitch(TracingSwitch):
    name = "fused_kernels"
    why_idle = "the script called no model with Conv2d, BatchNorm2d or LayerNorm on a GPU"
    inside_autocast = check_without_dropout = True
    is_one_node = False

    def wrap(self, call: Call, inner: Forward) -> Forward:
        if (
            not any(map(_may_be_fused, call.module.modules()))
            or next(call.module.parameters()).device.type != DEVICE_TYPE
        ):
            return inner
        fused = _FusedModel(self.key, call, inner)
        self._replaced_layers = fused.fusion.state.ran
        return FirstOrderOnly(self, call, inner, fused)

    def passed_check(self, call: Call, forward: Forward) -> None:
        if layers := len(self._replaced_layers):
            self.acted(type(call.module).__name__, f"kernels ran in place of {layers} of its layers")
        else:
            self.why_idle = "no kernel suits the model's layers"
        del self._replaced_layers


def _may_be_fused(layer: nn.Module) -> bool:
    """Many scripts have a LayerNorm class of their own, which calls `functional.layer_norm`."""
    return isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.LayerNorm) or "LayerNorm" in type(layer).__name__


class _FusedModel:
    def __init__(self, key: str, call: Call, inner: Forward) -> None:
        self._key, self._module, self._inner = key, call.module, inner
        self._traces: list[tuple[Guard, Fusion]] = []
        self._outputs_contiguous = False
        self.fusion = self._trace(call)
        with undisturbed(call) as (_, args, kwargs), without_tuning():
            args, kwargs = as_non_leaves((args, kwargs))
            self._outputs_contiguous = all(output.is_contiguous() for output in tensors_in(inner(*args, **kwargs)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not UncountedWork.depth:
            fusion = self.fusion = self._fusion_for(Call(self._module, args, kwargs))
        else:  # a check may have turned dropout off, so its passes are traced as the model is now
            fusion = Fusion(self._module, stream_dtype=None)
            fusion.state = self.fusion.state
        outputs = self._run(fusion, *args, **kwargs)
        # The kernels write channels_last, on which the script's `.view()` would fail.
        return map_tensors(Tensor.contiguous, outputs, in_place=True) if self._outputs_contiguous else outputs

    def _run(self, fusion: Fusion, /, *args: Any, **kwargs: Any) -> Any:
        with fusion.applied():
            return self._inner(*args, **kwargs)

    def _fusion_for(self, call: Call) -> Fusion:
        for guard, fusion in reversed(self._traces):
            if (change := guard.first_change()) is None:
                return fusion
        if len(self._traces) == _MOST_TRACES:
            raise CannotUse(self._key, f"the script keeps changing {change}, which torch.fx would freeze")
        with uncounted(), attribute_errors_to(self._key):
            if effect := lasting_effect(call, self._inner):
                raise CannotUse(self._key, effect)
            return self._trace(call)

    def _trace(self, call: Call) -> Fusion:
        """Check the trace alone, with PyTorch's own layers in it: torch.fx can misread a model's Python."""
        fusion = Fusion(self._module, stream_dtype=None)
        with without_tuning(), fusion.running("references"):
            difference = Checker(call).difference(partial(self._run, fusion), self._inner, SAME_KERNELS)
        if difference is not None:
            raise CannotUse(self._key, f"once torch.fx has traced the model, {difference}")
        inspection = Inspection(call, self._inner)
        if reason := inspection.opaque_state(inspection.search()):
            raise CannotUse(self._key, reason)
        for layer, name in inspection.kept:
            if name != "weight" and getattr(vars(layer).get(name), "ndim", 4) == 4:
                raise CannotUse(self._key, f"the script could find channels_last in {type(layer).__name__}.{name}")
        self._traces.append((inspection.guard(), fusion))
        return fusion
