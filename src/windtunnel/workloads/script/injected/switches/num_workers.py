"""train.num_workers for a script: each DataLoader's batches are read by that many workers, in the same order.

The script's loader is never changed. A second one reads for it, and keeps its workers from epoch to epoch while the
data set stays the same. If the script changes the data set during an epoch, or a worker fails, the rest of that epoch
and all later ones are read as the script was written.
"""

from __future__ import annotations

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader, get_worker_info

from windtunnel.workloads.script.injected.switches.dataset_state import (
    Fingerprint,
    NotForWorkers,
    fingerprint,
    last_line,
    require_fit_for_workers,
)
from windtunnel.workloads.script.injected.switches.switch import Switch, patch
from windtunnel.workloads.script.injected.switches.worker_exit import outlive, stopped_at_exit
from windtunnel.workloads.script.injected.uncounted import UncountedWork, uncounted

_WATCHING_SHARE = 0.01  # of an epoch's time, spent on looking for changes to the data set


class NumWorkersSwitch(Switch):
    name = "num_workers"
    why_idle = "the script trained from no DataLoader"

    def start(self, patches: ExitStack) -> None:
        self.own_iter: Callable[[DataLoader[Any]], Any] = DataLoader.__iter__
        self._records: WeakKeyDictionary[DataLoader[Any], _Record] = WeakKeyDictionary()

        def __iter__(loader: DataLoader[Any]) -> Any:
            return self._iterate(loader)

        patch(patches, DataLoader, "__iter__", __iter__)
        patches.callback(self._records.clear)

    def _iterate(self, loader: DataLoader[Any]) -> Any:
        if UncountedWork.depth or get_worker_info() is not None:
            return self.own_iter(loader)
        is_first_pass = loader not in self._records
        record = self._records.setdefault(loader, _Record())
        # A loader that is made for one evaluation would spend longer starting its workers than reading.
        if record.is_dropped or (is_first_pass and not loader.num_workers and not torch.is_grad_enabled()):
            return self.own_iter(loader)
        try:
            if type(loader)._get_iterator is not DataLoader._get_iterator or not getattr(loader, "in_order", True):
                raise NotForWorkers("its loader has an iterator or an order of its own")
            if not record.is_checked:
                with uncounted():
                    require_fit_for_workers(loader, self.value)
                record.is_checked = True
            return _Epoch(self, loader, record)
        except NotForWorkers as obstacle:
            self.drop(loader, str(obstacle))
            return self.own_iter(loader)

    def drop(self, loader: DataLoader[Any], reason: str) -> None:
        self._records[loader].is_dropped = True
        self.dropped(type(loader.dataset).__name__, reason)


class _Workers(NamedTuple):
    reader: DataLoader[Any]
    indices: _Indices
    state: Fingerprint  # of the data set, when they copied it


class _Record:
    """What is known of one of the script's loaders. It must not refer to the loader, or that would never be freed."""

    def __init__(self) -> None:
        self.is_checked = self.is_dropped = False
        self.idle_workers: _Workers | None = None


class _Indices:
    """A sampler that passes on another's indices, and remembers those whose batches the script has yet to get."""

    def __init__(self) -> None:
        self.sampler: Iterable[Any] = ()
        self.pending: deque[Any] = deque()
        self.rest: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        self.pending.clear()
        self.rest = iter(self.sampler)
        for index in self.rest:
            self.pending.append(index)
            yield index


class _Epoch:
    """One pass over a loader of the script's."""

    def __init__(self, switch: NumWorkersSwitch, loader: DataLoader[Any], record: _Record) -> None:
        self._switch, self._loader, self._record = switch, loader, record
        self._is_switched, self._served, self._next_look_at = True, 0, 0.0
        state = self._look()
        idle, record.idle_workers = record.idle_workers, None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            if idle is not None and idle.state == state:
                self._workers = idle
                # A new iterator draws its workers' seed. Without this draw, the script would shuffle differently.
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            else:
                indices = _Indices()
                reader = _loader_like(loader, indices, _useful_workers(loader, switch.value))
                self._workers = _Workers(reader, indices, state)
            self._workers.indices.sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            self._batches: Iterator[Any] = stopped_at_exit(switch.own_iter(self._workers.reader))
        outlive(self._batches, self)

    def __iter__(self) -> _Epoch:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._is_switched and not self._loader.num_workers and self._dataset_has_changed():
            self._fall_back("the script changed it during an epoch, which workers don't see")
        if not self._is_switched:
            return next(self._batches)
        try:
            batch = next(self._batches)
        except StopIteration:
            self._finish()
            raise
        except Exception as error:
            if not self._workers.indices.pending:
                raise
            self._fall_back(f"a worker failed ({last_line(error)})")
        else:
            self._workers.indices.pending.popleft()
            self._served += 1
            proof = f"{self._workers.reader.num_workers} workers read its batches"
            self._switch.acted(type(self._loader.dataset).__name__, proof)
            return batch
        return next(self._batches)

    def _look(self) -> Fingerprint:
        began = time.perf_counter()
        state = fingerprint(self._loader.dataset, self._loader.collate_fn)
        self._next_look_at = began + (time.perf_counter() - began) / _WATCHING_SHARE
        return state

    def _dataset_has_changed(self) -> bool:
        """Look after the first batch, and from then on as often as it costs little."""
        if self._served != 1 and time.perf_counter() < self._next_look_at:
            return False
        try:
            return self._look() != self._workers.state
        except NotForWorkers:
            return True

    def _fall_back(self, reason: str) -> None:
        self._switch.drop(self._loader, reason)
        self._batches._shutdown_workers()  # type: ignore[attr-defined]
        rest = _Indices()
        rest.sampler = chain(list(self._workers.indices.pending), self._workers.indices.rest)
        as_written = _loader_like(self._loader, rest, self._loader.num_workers)
        self._is_switched, self._batches = False, stopped_at_exit(self._switch.own_iter(as_written))

    def _finish(self) -> None:
        # The script's own `worker_init_fn` must run again for each epoch, unless it asked for persistent workers.
        restarts = self._workers.reader.worker_init_fn is not None and not self._loader.persistent_workers
        if self._workers.state.complete and not restarts:
            self._record.idle_workers = self._workers
        self._is_switched, self._batches = False, iter(())
        del self._workers


def _useful_workers(loader: DataLoader[Any], wanted: int) -> int:
    with suppress(TypeError):  # a sampler need not know its length
        return max(1, min(wanted, len(loader)))
    return wanted


def _loader_like(loader: DataLoader[Any], indices: _Indices, workers: int) -> DataLoader[Any]:
    options: dict[str, Any] = {"batch_sampler": indices}
    if loader.batch_sampler is None:
        options = {"batch_size": None, "sampler": indices}
    if loader.num_workers:
        names = ("multiprocessing_context", "worker_init_fn", "prefetch_factor", "timeout")
        options |= {name: getattr(loader, name) for name in names}
    elif workers:
        options["multiprocessing_context"] = "fork"  # any other way would run the script again in each worker
    return DataLoader(
        loader.dataset,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        generator=loader.generator,
        **options,
    )
