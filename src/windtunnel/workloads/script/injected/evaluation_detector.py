"""Detects an evaluation in a script that does not call `model.eval()`, from how it reads its DataLoader.

An evaluation reads with gradients off, or reads a whole pass between two steps. Some training loops do so too. The last
batch before the first step shows whether this one does, and then neither is taken for an evaluation.
"""

from __future__ import annotations

from typing import Any

import torch


class EvaluationDetector:
    def __init__(self) -> None:
        self.differ_from_training = True
        self._steps = 0
        self._begun: set[int] = set()  # the iterators that gave their first batch after that many steps

    def add(self, loader: Any, ended: bool, steps: int) -> bool:
        """Note a call of a DataLoader or its iterator, and return whether it ended a pass that fed no step."""
        if not steps:
            self.differ_from_training = torch.is_grad_enabled() and not ended
        elif ended:
            return steps == self._steps and id(loader) in self._begun
        elif getattr(loader, "_num_yielded", 0) == 1:
            if steps != self._steps:
                self._steps, self._begun = steps, set()
            self._begun.add(id(loader))
        return False
