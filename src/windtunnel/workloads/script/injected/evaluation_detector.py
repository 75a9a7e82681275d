"""Detects an evaluation in a script that does not call `model.eval()`, from how it reads its DataLoader.

There are two signs: reading with gradients off, and reading a whole pass between two steps. A training loop may show
one of them too. The last loader call before the first step reveals that, and this sign is then ignored.
"""

from __future__ import annotations

from typing import Any

import torch


class EvaluationDetector:
    def __init__(self) -> None:
        self.training_reads_without_gradients = self.training_reads_whole_passes = False
        self._steps = 0
        self._begun: set[int] = set()  # the iterators that gave their first batch after that many steps

    def add(self, loader: Any, ended: bool, steps: int) -> bool:
        """Note a call of a DataLoader or its iterator, and return whether it ended an evaluation's whole pass."""
        if not steps:  # a call with both signs is that of an evaluation before the training
            self.training_reads_without_gradients = not torch.is_grad_enabled() and not ended
            self.training_reads_whole_passes = torch.is_grad_enabled() and ended
        elif ended:
            return steps == self._steps and id(loader) in self._begun and not self.training_reads_whole_passes
        elif getattr(loader, "_num_yielded", 0) == 1:
            if steps != self._steps:
                self._steps, self._begun = steps, set()
            self._begun.add(id(loader))
        return False
