"""The calls of CUDA that a capture needs. After one that fails, the script can go on using the GPU."""

from __future__ import annotations

import gc
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakSet

import torch

DEVICE_TYPE = "cuda"
Result = TypeVar("Result")

# A forked loader worker would crash if it collected a graph that was garbage in its parent. So it holds them all.
_graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
_held_over_fork: list[torch.cuda.CUDAGraph] = []
os.register_at_fork(before=lambda: _held_over_fork.extend(_graphs), after_in_parent=_held_over_fork.clear)


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_capturing = False
        self._stream = torch.cuda.Stream(device)
        self._failed: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocator of pinned memory still points to these

    def allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.device)

    def free_and_total_bytes(self) -> tuple[int, int]:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """Warm up and capture in this block. CUDA can't capture its default stream."""
        torch.cuda.synchronize(self.device)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()  # no other stream could use what the warm-up has freed

    def capture(self, work: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Unlike `torch.cuda.graph`, this leaves the stream, the allocator and the generator usable if it fails."""
        torch.cuda.synchronize(self.device)
        graph = torch.cuda.CUDAGraph()
        with self._undisturbed_capture():
            _begin(graph, pool)
            try:
                result = work()
            except BaseException:
                with suppress(RuntimeError):  # the first error is the one that names the cause
                    self._end(graph, pool)
                raise
            self._end(graph, pool)
        return graph, result

    @contextmanager
    def _undisturbed_capture(self) -> Iterator[None]:
        # cuBLAS must take its workspace from the graph's own pool. PyTorch may free a shared one at any time.
        torch._C._cuda_clearCublasWorkspaces()
        collects, self.is_capturing = gc.isenabled(), True
        gc.disable()  # destroying another graph would invalidate the capture
        try:
            with warnings.catch_warnings(action="ignore"):  # a graph may be empty
                yield
        finally:
            self.is_capturing = False
            if collects:
                gc.enable()
            torch._C._cuda_clearCublasWorkspaces()

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self._failed.append(graph)
            with suppress(RuntimeError):  # newer versions of torch have done this
                torch._C._cuda_endAllocateToPool(self.device.index, pool)
                torch._C._cuda_releasePool(self.device.index, pool)
            # The generator refuses to work outside a capture until one has ended well.
            empty = torch.cuda.CUDAGraph()
            _begin(empty, torch.cuda.graph_pool_handle())
            empty.capture_end()
            raise


def _begin(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    _graphs.add(graph)
    # The generator's state on the GPU is made here, and replays outside inference mode write to it.
    with torch.inference_mode(False):
        # The pinning thread and NCCL's watchdog call CUDA meanwhile, which the default mode would forbid.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
