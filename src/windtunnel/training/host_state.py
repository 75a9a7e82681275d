"""What a model's Python can change on the host. Whatever replays a pass without that Python would freeze it."""

import pickle
import random

import numpy as np
import torch
from torch import Tensor, nn


def random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes()))


def set_random_state(state: bytes) -> None:
    pythons, numpys, torchs = pickle.loads(state)
    random.setstate(pythons)
    np.random.set_state(numpys)
    torch.set_rng_state(torch.frombuffer(bytearray(torchs), dtype=torch.uint8))


def host_state(model: nn.Module) -> dict[str, object]:
    numbers = [
        [repr(value) for value in vars(module).values() if isinstance(value, int | float)] for module in model.modules()
    ]
    return {
        "the host's random state": random_state(),
        "a Python number in the model": numbers,
        "which tensor a buffer is (update it in place)": _Addresses([*model.parameters(), *model.buffers()]),
    }


class _Addresses:
    """Keeps the tensors' memory alive, so that no later tensor can have one of their addresses."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = [tensor.detach() for tensor in tensors]

    def __eq__(self, other: object) -> bool:
        theirs = [tensor.data_ptr() for tensor in other.tensors] if isinstance(other, _Addresses) else None
        return [tensor.data_ptr() for tensor in self.tensors] == theirs
