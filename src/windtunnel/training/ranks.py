"""This process's place among the ranks, and the collectives. Without a process group they do nothing."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from windtunnel.training.start import card_number

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    processes: int = 1
    backend: str | None = None
    _board: "dist.Store | None" = None
    _messages: Iterator[int] = field(default_factory=itertools.count)

    @classmethod
    def join(cls, device_type: str, backend: str | None) -> "Ranks":
        """Reads what torchrun put in the environment."""
        device = torch.device("cpu")
        if device_type == "cuda":
            device = torch.device("cuda", card_number(torch.cuda.device_count()))
            torch.cuda.set_device(device)
        if backend is None:
            return cls(device)
        dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
        board = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(days=1))
        return cls(device, dist.get_rank(), dist.get_world_size(), dist.get_backend(), board)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.backend:
            dist.all_reduce(tensor)
        return tensor

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if self.backend:
            for tensor in tensors:
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, 0)
                tensor.detach().copy_(dense)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.processes
        if self.backend:
            dist.all_gather_object(values, value)
        return values

    def hear_first(self, numbers: tuple[int, ...]) -> tuple[int, ...]:
        """The first rank's numbers, through torchrun's store: a collective would wait for the device."""
        if self._board is None:
            return numbers
        key = f"windtunnel/{next(self._messages)}"
        if self.rank == 0:
            self._board.set(key, json.dumps(numbers))
            return numbers
        return tuple(json.loads(self._board.get(key)))

    def wait(self) -> None:
        """Until every rank's device is idle. Both ends of a timed section call this."""
        if self.backend:
            self.add_up(torch.zeros(1, device=self.device))
        if self.on_gpu:
            torch.cuda.synchronize()

    def leave(self) -> None:
        """Only after success: with a dead peer it would hang."""
        if self.backend:
            dist.destroy_process_group()
