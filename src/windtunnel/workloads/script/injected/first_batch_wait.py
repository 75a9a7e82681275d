"""Measures how long a script waits for its first training batch after an evaluation.

That wait counts as training time, and the waits for the evaluation's batches do not. Between the evaluation and the
next step, the training's loader is the last one to start, is not read under `no_grad`, and has batches left. Either of
the last two is waived for a training that was seen to read in that way.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader


class FirstBatchWait:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.may_lack_gradients = self.may_be_whole_pass = False
        self._batches: dict[int, int] = {}  # by data set, since a script may read several loaders side by side

    def add(self, seconds: float, loader: Any) -> None:
        """`loader` is a DataLoader that has begun a pass, or its iterator that was asked for a batch."""
        if isinstance(loader, DataLoader):
            if any(self._batches.values()):
                self.clear()
            self._batches[id(loader.dataset)] = 0
        else:
            dataset, given = id(getattr(loader, "_dataset", None)), getattr(loader, "_num_yielded", 0)
            known = self._batches.get(dataset)
            is_of_last_pass = known == given - 1 or (known == given and self.may_be_whole_pass)
            if not is_of_last_pass or not (torch.is_grad_enabled() or self.may_lack_gradients):
                self.clear()
                return
            self._batches[dataset] = given
        self.seconds += seconds

    def clear(self) -> None:
        self.seconds = 0.0
        self._batches.clear()
