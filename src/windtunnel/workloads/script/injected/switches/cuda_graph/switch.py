"""Decides which graphs serve a call, and when a call has come often enough to be worth a capture.

Graphs are valid for one signature of the arguments and one state of the model's Python. A call that comes before an
earlier one's backward pass gets graphs of its own. Any call that no graph serves runs eagerly.
"""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from windtunnel.speedups.errors import CannotUse, type_and_message
from windtunnel.speedups.model_state.guard import Guard
from windtunnel.workloads.script.injected.protocol import SwitchResult
from windtunnel.workloads.script.injected.switches.cuda_graph import gpu
from windtunnel.workloads.script.injected.switches.cuda_graph.capture import checked_capture, fits
from windtunnel.workloads.script.injected.switches.cuda_graph.replay import CapturedCall, Requests
from windtunnel.workloads.script.injected.switches.switch import Call, Forward, patch
from windtunnel.workloads.script.injected.switches.tracing.dependencies import INPUT_WITH_HISTORY
from windtunnel.workloads.script.injected.switches.tracing.first_order import TracingSwitch
from windtunnel.workloads.script.injected.switches.tracing.replay_counts import REPLAYS
from windtunnel.workloads.script.injected.switches.tracing.signature import Opaque, signature
from windtunnel.workloads.script.injected.uncounted import UncountedWork, uncounted

# A capture takes as long as dozens of eager calls. Those that training begins with are likely to repay it.
_EARLY_CALLS, _WAIT_EARLY, _WAIT_LATER = 30, 2, 20
_FREE_CAPTURES, _REPLAYS_FOR_A_CAPTURE = 8, 200
_MOST_REFUSALS = 3
_MOST_GRAPHS, _MOST_FOR_A_SIGNATURE = 12, 4  # of one model in one mode
_MOST_SIGNATURES = 1000  # that are counted


class CudaGraphSwitch(TracingSwitch):
    name = "cuda_graph"
    why_idle = "the script called no model on a GPU"
    runs_same_kernels = checks_itself = True

    def start(self, patches: ExitStack) -> None:
        self.calls: Counter[str] = Counter()  # these three by the model's class
        self.replays: Counter[str] = Counter()
        self.captures: Counter[str] = Counter()
        self.script_captures = False
        self.graphs: weakref.WeakSet[CapturedCall] = weakref.WeakSet()
        self._gpus: dict[torch.device, gpu.Gpu] = {}
        self._devices: set[torch.device] = set()  # of the models so far
        super().start(patches)
        patches.callback(torch.autograd.set_multithreading_enabled, torch._C._is_multithreading_enabled())
        own_begin = torch.cuda.CUDAGraph.capture_begin

        def capture_begin(*args: Any, **kwargs: Any) -> None:
            self.script_captures |= not any(one.is_capturing for one in self._gpus.values())
            own_begin(*args, **kwargs)

        patch(patches, torch.cuda.CUDAGraph, "capture_begin", capture_begin)

    def wrap(self, call: Call, inner: Forward) -> Forward:
        devices = {weight.device for weight in call.module.parameters()}
        if all(device.type != gpu.DEVICE_TYPE for device in devices):
            return inner
        if len(devices) > 1:
            raise CannotUse(self.key, "its parameters are on several devices")
        # Autograd hands each backward pass to a thread for that GPU, which takes about as long as a small replay.
        # Those threads gain something only if several GPUs can work side by side.
        self._devices |= devices
        if torch.is_grad_enabled():
            torch.autograd.set_multithreading_enabled(len(self._devices) > 1)
        self.why_idle = "no call of a model came often enough with the same shapes and arguments"
        return _GraphedModel(self, call.module, inner)

    def gpu_of(self, module: nn.Module) -> gpu.Gpu:
        device = next(module.parameters()).device
        if device not in self._gpus:
            self._gpus[device] = gpu.Gpu(device)
        return self._gpus[device]

    def result(self) -> SwitchResult:
        for model, replays in self.replays.copy().items():
            captures = "1 capture" if self.captures[model] == 1 else f"{self.captures[model]} captures"
            self.acted(model, f"{replays} of {self.calls[model]} calls were replays, after {captures}")
        return super().result()


class _Guarded(NamedTuple):
    guard: Guard
    captured: CapturedCall


class _GraphedModel:
    """One model in one mode."""

    def __init__(self, switch: CudaGraphSwitch, module: nn.Module, inner: Forward) -> None:
        self._switch, self._module, self._inner = switch, module, inner
        self._name = type(module).__name__
        self._subject = self._name if torch.is_grad_enabled() else f"{self._name} without gradients"
        self._graphs: dict[Hashable, list[_Guarded]] = defaultdict(list)  # the most recently used last
        self._misses: Counter[Hashable] = Counter()  # since the last capture
        self._refused: set[Hashable] = set()
        self._requests = Requests()
        self._known_patterns = 0
        self._calls = self._replays = self._captures = 0
        self._last_change: str | None = None
        self._is_dropped = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if UncountedWork.depth:
            return self._inner(*args, **kwargs)
        self._calls += 1
        self._switch.calls[self._name] += 1
        inputs: list[Tensor] = []
        captured = None if self._is_dropped else self._graphs_for(Call(self._module, args, kwargs), inputs)
        if captured and captured.inspection.dependencies.would_free_history(inputs):
            captured = self._note(INPUT_WITH_HISTORY)
        if captured is None:
            return self._inner(*args, **kwargs)
        self._replays += 1
        REPLAYS[id(self._module)] += torch.is_grad_enabled()
        self._switch.replays[self._name] += 1
        return captured.inspection.deliver(captured.run(args, kwargs, inputs))

    def _graphs_for(self, call: Call, inputs: list[Tensor]) -> CapturedCall | None:
        if self._requests.why_eager is not None:
            return self._drop(self._requests.why_eager)
        if self._switch.script_captures:
            return self._drop("the script captures CUDA graphs of its own")
        if _has_global_hooks() or torch.is_anomaly_enabled():
            return self._note("a hook for all modules, or anomaly detection, needs each pass to run in Python")
        try:
            key = signature((call.args, call.kwargs), inputs), _settings()
        except Opaque as error:
            return self._note(f"it is called with {error}, whose contents could change unseen")
        if len(self._requests.patterns) != self._known_patterns:
            self._forget_graphs_that_lack_a_pattern()
        candidates = self._graphs.get(key, [])
        for guarded in reversed(candidates):
            if guarded.captured.is_free:
                change = guarded.guard.first_change()
                if change is None:
                    self._mark_as_used(key, guarded)
                    return guarded.captured
                self._last_change = change
        return self._capture(key, call) if self._is_worth_a_capture(key) else None

    def _mark_as_used(self, key: Hashable, guarded: _Guarded) -> None:
        self._graphs[key] = [*(other for other in self._graphs.pop(key) if other is not guarded), guarded]

    def _is_worth_a_capture(self, key: Hashable) -> bool:
        if len(self._misses) >= _MOST_SIGNATURES:
            self._misses.clear()
        self._misses[key] += 1
        is_early = self._calls <= _EARLY_CALLS and torch.is_grad_enabled()
        if key in self._refused or self._misses[key] <= (_WAIT_EARLY if is_early else _WAIT_LATER):
            return False
        if self._captures < _FREE_CAPTURES + self._replays // _REPLAYS_FOR_A_CAPTURE:
            return sum(not one.captured.is_free for one in self._graphs.get(key, ())) < _MOST_FOR_A_SIGNATURE
        if self._last_change is not None and self._replays < self._calls // 2:
            self._note(f"the script keeps changing {self._last_change}, which a graph would freeze")
        return False

    def _capture(self, key: Hashable, call: Call) -> CapturedCall | None:
        del self._misses[key]
        self._captures += 1
        self._make_room(key)
        held_bytes = sum(captured.size for captured in self._switch.graphs)
        try:
            with uncounted():
                device = self._switch.gpu_of(self._module)
                captured = checked_capture(call, self._inner, device, self._requests, held_bytes)
                guarded = _Guarded(captured.inspection.guard(), captured)
        except Exception as error:
            self._refused.add(key)
            reason = error.reason if isinstance(error, CannotUse) else f"its capture failed ({_first_line(error)})"
            return (
                self._drop(reason) if len(self._refused) >= _MOST_REFUSALS and not self._graphs else self._note(reason)
            )
        self._graphs[key].append(guarded)
        self._switch.graphs.add(captured)
        self._switch.captures[self._name] += 1
        return captured

    def _make_room(self, key: Hashable) -> None:
        """Forget the graphs that were used longest ago. A call that awaits its backward pass still holds its own."""
        candidates = self._graphs.get(key, [])
        outdated = [guarded for guarded in candidates if guarded.captured.is_free][:-1]  # one state may come back
        candidates[:] = [guarded for guarded in candidates if guarded not in outdated]
        while sum(map(len, self._graphs.values())) >= _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def _forget_graphs_that_lack_a_pattern(self) -> None:
        """The script's loss leaves out some outputs. The next capture adds a backward graph for just the others."""
        self._known_patterns = len(self._requests.patterns)
        for key, candidates in self._graphs.items():
            complete = [guarded for guarded in candidates if not self._lacks_a_pattern(guarded.captured)]
            if len(complete) < len(candidates):
                candidates[:], self._misses[key] = complete, _WAIT_LATER

    def _lacks_a_pattern(self, captured: CapturedCall) -> bool:
        everything = tuple(output.requires_grad for output in captured.outputs)
        return any(fits(everything, pattern) for pattern in self._requests.patterns - captured.backwards.keys())

    def _note(self, reason: str) -> Any:
        self._switch.dropped(self._subject, reason)

    def _drop(self, reason: str) -> Any:
        self._is_dropped = True
        self._graphs.clear()
        self._note(reason)


def _first_line(error: Exception) -> str:
    return type_and_message(error).partition("\n")[0]


def _has_global_hooks() -> bool:
    return bool(
        module_hooks._global_forward_pre_hooks
        or module_hooks._global_forward_hooks
        or module_hooks._global_backward_pre_hooks
        or module_hooks._global_backward_hooks
    )


def _settings() -> Hashable:
    """Return PyTorch's settings that decide the arithmetic of a call."""
    return (
        torch.get_autocast_dtype(gpu.DEVICE_TYPE),
        getattr(torch.backends.cuda.matmul, "fp32_precision", None),
        torch._C._get_cudnn_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    )
