"""Finds the script's models, by patching `nn.Module.__call__`, and sends their calls through the switches.

A model is an outermost module with parameters. Loss modules and transforms have none, and run as written. DataParallel
and DistributedDataParallel are looked through. A method such as `training_step` may log or step an optimiser, so it is
never wrapped: the modules that it calls are the models. Only `model.forward(x)` counts as a call of the model itself.

Nothing is stored on a module, so the script's pickles and copies of it hold no trace of this.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
import threading
import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DataParallel, DistributedDataParallel

from windtunnel.speedups.outside_dynamo import passes_through
from windtunnel.workloads.script.injected.switches.switch import CallSwitch, FlagSwitch, Forward, patch
from windtunnel.workloads.script.injected.switches.switched_model import SwitchedModel
from windtunnel.workloads.script.injected.uncounted import UncountedWork

_MOST_MODELS = 256  # a script that builds a module for each step would otherwise do nothing but check them
_eval_frame = torch._C._dynamo.eval_frame


class Models:
    def __init__(self, switches: list[CallSwitch | FlagSwitch]) -> None:
        self._switches = switches
        self._known: dict[int, SwitchedModel | None] = {}  # by id(); None for a module that runs as written
        self._inherited: list[dict[int, SwitchedModel | None]] = []
        self._found = 0
        self._wrapped_classes: set[type] = set()
        self._passing_through = False  # while a model's call is under way, and in a forked process
        self._thread = threading.main_thread().ident

    def start(self, patches: ExitStack) -> None:
        self._patches, self._own_call = patches, nn.Module.__call__
        patch(patches, nn.Module, "__call__", self._intercepting(self._own_call))
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._passing_through = False  # a forked rank trains, and a forked loader worker is recognised later
        self._thread = threading.get_ident()
        # The parent's models stay alive, because freeing their CUDA graphs would crash a child.
        self._inherited.append(self._known)
        self._known = dict.fromkeys(self._known)

    def _intercepting(self, own: Forward) -> Forward:
        """Wrap `__call__` or a class's `forward`. Every layer's call passes here, so the first test is all it costs."""

        @functools.wraps(own)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self._passing_through or _is_compiled_region():
                return own(module, *args, **kwargs)
            model = self._model_for(module)
            if model is None:
                return own(module, *args, **kwargs)
            self._passing_through = True
            try:
                return model.run(own, args, kwargs)
            finally:
                self._passing_through = False

        # After a graph break, torch.compile would compile this one function for each module, up to its limit of 8.
        return passes_through(call) if hasattr(_eval_frame, "get_eval_frame_callback") else call

    def _model_for(self, module: nn.Module) -> SwitchedModel | None:
        if threading.get_ident() != self._thread or UncountedWork.depth or _is_transformed():
            return None
        if "forward" in module.__dict__ and hasattr(module, "training_step"):
            return None  # under DDP, Lightning calls `training_step` by making it the module's `forward`
        try:
            return self._known[id(module)]
        except KeyError:
            return self._meet(module)

    def _meet(self, module: nn.Module) -> SwitchedModel | None:
        if any(map(nn.parameter.is_lazy, module.parameters())):
            return None  # this call makes its parameters, and the next one meets it again
        model = None
        if self._is_model(module):
            self._release_abandoned(type(module))
            self._found += 1
            model = SwitchedModel(module, self._switches)
        self._known[id(module)] = model
        weakref.finalize(module, self._forget, id(module))
        return model

    def _forget(self, identity: int) -> None:
        self._known.pop(identity, None)

    def _is_model(self, module: nn.Module) -> bool:
        if torch.utils.data.get_worker_info() is not None or self._found >= _MOST_MODELS:
            return False
        if isinstance(module, DataParallel) and len(module.device_ids) > 1:
            for switch in self._switches:
                switch.dropped("DataParallel", "it copies the model to several GPUs in each pass. Use DDP")
        if not _can_be_model(module):
            return False
        parent = _running_forward_of_parent(module)
        if parent is None:
            return True
        kind = type(parent)
        if kind not in self._wrapped_classes:  # from its next call on, the parent is the model
            self._wrapped_classes.add(kind)
            patch(self._patches, kind, "forward", self._intercepting(kind.forward))
        return False

    def _release_abandoned(self, kind: type) -> None:
        """Free the models of this class that only we still hold, as after a fold of cross-validation."""
        old = [key for key, model in self._known.items() if model and type(model.module) is kind and model.calls > 1]
        if not old:
            return
        for key in old:  # for a moment the module holds our record, and not the other way round
            vars(self._known[key].module)["_switched"] = self._known[key]  # type: ignore[union-attr]
        modules = {key: weakref.ref(self._known.pop(key).module) for key in old}  # type: ignore[union-attr]
        gc.collect()
        for key, reference in modules.items():
            if (module := reference()) is not None:
                self._known[key] = vars(module).pop("_switched")


def _can_be_model(module: nn.Module) -> bool:
    if next(module.parameters(), None) is None:
        return False
    return not any(isinstance(part, (DataParallel, DistributedDataParallel)) for part in module.modules())


def _running_forward_of_parent(module: nn.Module) -> nn.Module | None:
    """Return the outermost module around this one whose `forward` the script has called directly."""
    parent, frame = None, sys._getframe().f_back
    while frame is not None:
        if frame.f_code.co_name == "forward":
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and owner is not module and module in set(owner.modules()):
                parent = owner if _can_be_model(owner) else parent
        frame = frame.f_back
    return parent


def _is_transformed() -> bool:
    """Whether the call is being traced, or belongs to vmap or gradient checkpointing, which must see it as written."""
    return (
        torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or torch._C._current_graph_task_id() != -1
        or _top_saved_tensors_hooks(False) is not None
        or torch.compiler.is_compiling()
        or getattr(sys.modules.get("torch.fx._symbolic_trace"), "_is_fx_tracing_flag", False)
    )


# Older versions of torch lack these. Their compiler then traces `call`, whose first test lets it through.
_top_saved_tensors_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
_is_compiled_region = getattr(_eval_frame, "get_eval_frame_callback", lambda: False)
