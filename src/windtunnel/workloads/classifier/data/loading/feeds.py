"""A feed gives the training step its batches, from a DataLoader or from data on the GPU. Both give equal batches."""

import copy
import ctypes
import gc
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from windtunnel.system.errors import WindtunnelError
from windtunnel.workloads.classifier.data.loading.augment import Batch, BatchMaker
from windtunnel.workloads.classifier.data.loading.order import COLUMNS, Passes

_TRIM_BYTES = 2**26
PIXELS_AHEAD = 2**22  # 4,096 of CIFAR's images, and 12 MiB
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
# A loader's worker that collected its parent's garbage could free a CUDA event or pinned memory, and abort.
os.register_at_fork(after_in_child=gc.freeze)


Transform = Callable[[Batch], Batch]  # the user's; it runs in the training process, on the device


class Feed(Protocol):
    capturable: bool  # `next` only launches kernels, so it can be part of a CUDA graph

    def start(self, passes: Passes) -> None: ...

    def next(self, size: int) -> Batch: ...


def apply(transform: Transform | None, batch: Batch) -> Batch:
    return batch if transform is None else transform(batch)


class DeviceFeed:
    """Keeps the images, an epoch's rows and the position in them on the device."""

    def __init__(self, make: BatchMaker, max_rows: int, transform: Transform | None = None) -> None:
        self.transform, self.capturable = transform, transform is None
        self.make: Callable[[torch.Tensor], Batch] = make
        device = make.device
        # A graph remembers addresses, so these are filled in place and never replaced.
        self.rows = torch.zeros((max_rows, COLUMNS), dtype=torch.int64, device=device)
        self.cursor = torch.zeros((), dtype=torch.int64, device=device)

    def start(self, passes: Passes) -> None:
        rows = torch.from_numpy(passes.rows)
        # Only from pinned memory can the host go on while the steps before are still running.
        self.rows[: len(rows)].copy_(rows.pin_memory() if self.rows.is_cuda else rows, non_blocking=True)
        self.cursor.zero_()

    def next(self, size: int) -> Batch:
        rows = self.rows.index_select(0, self.cursor + torch.arange(size, device=self.rows.device))
        self.cursor += size
        return apply(self.transform, self.make(rows))


class LookaheadFeed:
    """Keeps the images on the device too, for RandAugment or TrivialAugment, whose kernels no graph can replay.

    RandAugment launches about as many kernels for thousands of images as for one batch, and launching them is most of
    its cost. So this augments the images of many passes at once, and hands them out a pass at a time.
    """

    capturable = False

    def __init__(self, make: BatchMaker, transform: Transform | None = None) -> None:
        self.make, self.transform = make, transform
        self._images_ahead = PIXELS_AHEAD // make.images.shape[1] ** 2
        self._batches: Iterator[Batch] = iter(())

    def start(self, passes: Passes) -> None:
        self._batches = self._batches_of(passes, self.make, max(1, self._images_ahead // max(passes.sizes, default=1)))

    def next(self, size: int) -> Batch:
        return apply(self.transform, next(self._batches))

    @staticmethod
    def _batches_of(passes: Passes, make: BatchMaker, at_once: int) -> Iterator[Batch]:
        done = 0
        for first in range(0, len(passes.sizes), at_once):
            sizes = list(passes.sizes[first : first + at_once])
            host_rows = torch.from_numpy(passes.rows[done : done + sum(sizes)])
            done += sum(sizes)
            rows = (host_rows.pin_memory() if make.labels.is_cuda else host_rows).to(make.device, non_blocking=True)
            planes = make.augment(make.pixels_of(rows), rows, host_rows)
            for parts in zip(planes.split(sizes), rows.split(sizes), strict=True):
                yield make.finish(*parts)


Load = Callable[[torch.Tensor], tuple[torch.Tensor, ...]]  # from a pass's rows to what a worker sends


class _Batches(Dataset[tuple[torch.Tensor, ...] | WindtunnelError]):
    def __init__(self, make: Load) -> None:
        self.make, self._made = make, 0

    def __getitem__(self, index: np.ndarray) -> tuple[torch.Tensor, ...] | WindtunnelError:
        try:
            batch = self.make(torch.from_numpy(index))
        except WindtunnelError as error:
            return error  # raised here, the loader would bury its message in a traceback
        self._made += sum(part.nbytes for part in batch)
        if self._made >= _TRIM_BYTES and _malloc_trim and get_worker_info():
            _malloc_trim(0)  # glibc's heap can fragment to 80 times a batch. Doing this for each one would be slow
            self._made = 0
        return batch


class HostFeed:
    """A DataLoader makes float batches on the host, and each is copied to the device."""

    capturable = False

    def __init__(
        self, make: Load, device: torch.device, workers: int, pin: bool, transform: Transform | None = None
    ) -> None:
        self.transform = transform
        self.device, self.pin = device, pin and device.type == "cuda"
        self.clear_counts()
        self.waited = 0.0
        self._queue: list[np.ndarray] = []
        self._iterator: Iterator[Any] = iter(())
        warnings.filterwarnings("ignore", "This DataLoader will create")  # the plan has said so
        self.loader = DataLoader(
            _Batches(make),
            batch_size=None,
            sampler=self._queue,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers else None,
            pin_memory=self.pin,
            generator=torch.Generator(),  # or each epoch would draw from the model's random numbers
        )
        self.most_ahead = workers * (self.loader.prefetch_factor or 0)  # batches that can be ready before their steps

    def start(self, passes: Passes) -> None:
        self._queue[:] = passes.split()
        self._iterator = iter(self.loader)

    def next(self, size: int) -> Batch:
        began = time.perf_counter()
        batch = self._take()
        self.waited += time.perf_counter() - began
        self._count(batch.images)
        return apply(self.transform, Batch(*(part.to(self.device, non_blocking=self.pin) for part in batch)))

    def clear_counts(self) -> None:
        self.batches = self.pinned = 0
        self.decoded = 0  # images, on the device

    def _take(self) -> Any:
        if isinstance(sent := next(self._iterator), WindtunnelError):
            # A copy, or the error and this frame would refer to each other. A loader that is freed with such a cycle
            # waits 5 s for each of its workers.
            raise copy.copy(sent)
        return sent

    def _count(self, sent: torch.Tensor) -> None:
        self.batches += 1
        self.pinned += self.device.type == "cuda" and sent.is_pinned()


class FixedFeed:
    """Gives the same batches again and again: a CUDA graph's inputs, or the ceiling with no loading at all."""

    capturable = True

    def __init__(self, batches: list[Batch]) -> None:
        self.batches = batches
        self._given = 0

    def start(self, passes: Passes) -> None:
        self._given = 0

    def next(self, size: int) -> Batch:
        self._given += 1
        return self.batches[(self._given - 1) % len(self.batches)]

    def refill(self, source: Feed) -> None:
        for batch in self.batches:
            for fixed, fresh in zip(batch, source.next(len(batch.labels)), strict=True):
                fixed.copy_(fresh)
