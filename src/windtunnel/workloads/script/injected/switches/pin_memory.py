"""train.pin_memory for a script: each DataLoader puts its batches in page-locked memory, which the GPU reads faster.

A loader is changed only while it makes an iterator, so the script finds its own settings on it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from windtunnel.workloads.script.injected.protocol import SwitchResult
from windtunnel.workloads.script.injected.switches.nested import map_tensors
from windtunnel.workloads.script.injected.switches.switch import Switch, patch
from windtunnel.workloads.script.injected.switches.worker_exit import stopped_at_exit
from windtunnel.workloads.script.injected.uncounted import UncountedWork


class PinMemorySwitch(Switch):
    name = "pin_memory"
    why_idle = "no DataLoader gave a tensor that was yet to be pinned and copied to a GPU"

    def start(self, patches: ExitStack) -> None:
        own_iter = DataLoader.__iter__
        _Batch.pinned = 0

        def __iter__(loader: DataLoader[Any]) -> Any:
            if loader.pin_memory:
                self.why_idle = "the script already pins its batches"
            if loader.pin_memory or UncountedWork.depth or not torch.cuda.is_available():
                return own_iter(loader)
            collate = loader.collate_fn
            loader.pin_memory, loader.collate_fn = True, partial(_collate_for_pinning, collate)
            try:
                return stopped_at_exit(own_iter(loader))
            finally:
                loader.pin_memory, loader.collate_fn = False, collate

        patch(patches, DataLoader, "__iter__", __iter__)

    def result(self) -> SwitchResult:
        if _Batch.pinned:
            self.acted("DataLoader", f"{_Batch.pinned} tensors were pinned")
        return super().result()


def _collate_for_pinning(collate: Callable[[Any], Any], samples: Any) -> _Batch:
    return _Batch(collate(samples))


class _Batch:
    """PyTorch's own pinning turns tuples into lists, and fails on a tensor that is sparse or on the GPU already."""

    pinned = 0

    def __init__(self, contents: Any) -> None:
        self._contents = contents

    def pin_memory(self) -> Any:
        """The loader calls this, and hands the result to the script."""
        return map_tensors(_pinned, self._contents)


def _pinned(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout != torch.strided or tensor.requires_grad:
        return tensor
    if 0 in tensor.stride():  # an expanded tensor can't be copied with its strides
        return tensor
    copy = tensor.pin_memory()
    _Batch.pinned += copy.is_pinned()
    return copy
