"""Decides whether a DataLoader's workers limit the rate of training, whichever part of a step is the largest.

The workers load while the host launches kernels. So a step may wait only briefly for workers that need the whole step
for their batches, and removing its launch gaps would only lengthen that wait.
"""

_LEAST_SHARE = 0.8  # of a step. With such a loader, no other change can save more than a fifth
_LEAST_GAIN = 0.05  # the share of a step that a faster loader could save, before the computation limits it


def why_loader_limits(loader_seconds: float | None, compute_seconds: float, step_seconds: float) -> str | None:
    """Return a sentence if it does. `loader_seconds` is what a step's batches take when nothing trains on them."""
    if loader_seconds is None:
        return None
    share = min(1.0, loader_seconds / step_seconds)
    if share < _LEAST_SHARE or share - compute_seconds / step_seconds < _LEAST_GAIN:
        return None
    return f"Loading alone takes {share:.0%} of a step's time, so a faster step would mostly wait longer."
