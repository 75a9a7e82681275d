"""Makes a script's randomness follow the round's seed, even if the script fixes its own.

The global generators of torch, NumPy and `random` are seeded at start-up. Each seed that the script then gives them is
shifted by one offset, which depends only on the round's seed. Seeds that were equal stay equal, and those that differed
still differ, in all ranks. So a script that seeds twice to repeat its split of the data still gets the same split
twice, and ranks that rely on equal seeds still agree. Generator objects, such as `torch.Generator().manual_seed(42)`
and scikit-learn's `random_state`, are how scripts pin a split, and are left alone.
"""

from __future__ import annotations

import functools
import hashlib
import multiprocessing
import operator
import os
import pickle
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import get_worker_info

from windtunnel.speedups.outside_dynamo import never_compiled

_RANGE = 2**32  # NumPy takes no larger seed
_NAMES = {"torch": "torch", "numpy.random": "NumPy", "random": "random"}


def shifted(own_seed: int, offset: int) -> int:
    """Shift the low 32 bits only, so that a seed which a library accepts stays one that it accepts."""
    return own_seed - own_seed % _RANGE + (own_seed + offset) % _RANGE


def _number(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "big")


class Seeding:
    def __init__(self, seed: int) -> None:
        self._seed, self._offset = seed, _number("offset", seed)
        self._seeded: list[str] = []
        self._left_alone: list[str] = []
        self._first_calls: dict[str, int] = {}
        self._thread = threading.local()

    def install(self, after_import: Callable[[str, Callable[[Any], None]], None], first_states: dict[str, Any]) -> None:
        """`first_states` has the state of each generator that was imported before torch, as it was then."""
        # Processes that the script does not seed draw different numbers, so ours must differ between them too.
        ranks = [os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "NODE_RANK")]  # Lightning sets no RANK
        start = _number("start", self._seed, ranks, multiprocessing.current_process().name)

        def take_over(module: Any, get_state: str) -> None:
            name = module.__name__
            if pickle.dumps(first_states[name]) != pickle.dumps(getattr(module, get_state)()):
                # A split drawn before now must come out the same if the script seeds again to repeat it.
                self._left_alone.append(_NAMES[name])
                return
            module.seed(_number(start, name))
            module.seed = self._shifting(module, "seed")
            self._seeded.append(_NAMES[name])

        torch.manual_seed(start)
        torch.manual_seed = torch.random.manual_seed = self._shifting(torch, "manual_seed")
        torch.cuda.manual_seed = self._shifting(torch.cuda, "manual_seed")
        torch.cuda.manual_seed_all = self._shifting(torch.cuda, "manual_seed_all")
        self._seeded.append("torch")
        after_import("numpy.random", lambda module: take_over(module, "get_state"))
        after_import("random", lambda module: take_over(module, "getstate"))

    def describe(self) -> str:
        seeded = ", ".join(name for name in _NAMES.values() if name in self._seeded)
        text = f"The generators of {seeded} were seeded from {self._seed} at start-up."
        if self._first_calls:
            calls = ", ".join(f"{name}({seed})" for name, seed in self._first_calls.items())
            text += f" The script's own seeds were shifted by {self._offset}: {calls}."
        for name in self._left_alone:
            text += f" The generator of {name} was used before torch was imported, so it was left as written."
        return text

    def _shifting(self, module: Any, name: str) -> Callable[..., Any]:
        original = getattr(module, name)

        @functools.wraps(original)
        @never_compiled
        def seed(*args: Any, **kwargs: Any) -> Any:
            # A `worker_init_fn` derives its seeds from one that is shifted, and `torch.manual_seed` calls CUDA's.
            if get_worker_info() is not None or getattr(self._thread, "is_seeding", False):
                return original(*args, **kwargs)
            if args:
                args = (self._shift(args[0], f"{module.__name__}.{name}"), *args[1:])
            for keyword in kwargs.keys() & {"seed", "a"}:
                kwargs[keyword] = self._shift(kwargs[keyword], f"{module.__name__}.{name}")
            self._thread.is_seeding = True
            try:
                return original(*args, **kwargs)
            finally:
                self._thread.is_seeding = False

        # Pickle finds a function by these, as when it is a loader's `worker_init_fn`.
        seed.__module__, seed.__qualname__ = module.__name__, name
        return seed

    def _shift(self, own_seed: Any, function: str) -> Any:
        try:
            number = operator.index(own_seed)
        except TypeError:  # such as None, which asks for a seed from the operating system
            return own_seed
        self._first_calls.setdefault(function, number)
        return shifted(number, self._offset)
