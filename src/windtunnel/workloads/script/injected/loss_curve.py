"""Samples the tensors that a script calls `backward` on, without making the host wait for the GPU.

A sample is copied to pinned memory in the GPU's own order, and read once the timeline shows that the GPU has got there.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

import torch

# A curve keeps between this many and twice as many. Each sample costs the host as much as several kernel launches.
_POINTS = 32
_SLOTS = 32 * _POINTS  # never reused, because a copy may be under way. They last for 2**30 steps
_MOST_CURVES = 8


class _Curve:
    def __init__(self, pinned: bool) -> None:
        self.calls, self.stride, self.next_slot = 0, 1, 0
        self.values = torch.empty(_SLOTS, dtype=torch.float32, device="cpu", pin_memory=pinned)
        self.samples: list[tuple[int, int]] = []  # the step, and the slot of `values`

    def add(self, step: int, loss: torch.Tensor) -> None:
        if self.calls % self.stride == 0:
            if len(self.samples) == 2 * _POINTS:
                self.samples, self.stride = self.samples[::2], 2 * self.stride
            scalar = loss.detach().reshape(()) if loss.ndim else loss.detach()
            self.values[self.next_slot].copy_(scalar, non_blocking=loss.is_cuda)
            self.samples.append((step, self.next_slot))
            self.next_slot += 1
        self.calls += 1


class LossCurves:
    """One curve for each line that calls `backward`, so that the losses of a GAN's two networks are not mixed."""

    def __init__(self) -> None:
        self.next_step = 0  # the losses of earlier steps are not needed, which spares the caller finding their line
        self._curves: dict[Hashable, _Curve] = {}

    def add(self, line: Hashable, step: int, loss: torch.Tensor) -> None:
        if type(loss) is not torch.Tensor or loss.numel() != 1 or torch._C._functorch.is_functorch_wrapped_tensor(loss):
            return
        if line not in self._curves:
            if len(self._curves) == _MOST_CURVES:
                return
            self._curves[line] = _Curve(pinned=loss.is_cuda)
        curve = self._curves[line]
        curve.add(step, loss)
        if len(self._curves) == 1:
            skipped = -curve.calls % curve.stride
            curve.calls, self.next_step = curve.calls + skipped, step + 1 + skipped

    def points(self, steps_done: int) -> tuple[tuple[int, float | None], ...]:
        """Return the curve of the line that ran most often, as far as the GPU has come."""
        if not self._curves:
            return ()
        curve = max(self._curves.values(), key=lambda curve: curve.calls)
        values = curve.values[: curve.next_slot].tolist()
        done = [(step, values[slot]) for step, slot in curve.samples if step <= steps_done]
        return tuple((step, loss if math.isfinite(loss) else None) for step, loss in done)
