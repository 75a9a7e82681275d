"""Compares the results of two ways to run a training step, for the warm-up's checks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from windtunnel.speedups.model_state.search import Search
from windtunnel.speedups.model_state.state import describe, random_state, set_random_state


class Tolerances(NamedTuple):
    """Relative errors, in the norm."""

    forward: float  # of losses and buffers
    backward: float  # of each layer's gradients


class StepResult(NamedTuple):
    """What a step computed. Unless the GPU has ample room it is kept on the host, so that the largest batch fits."""

    losses: list[float]
    gradients: dict[str, Tensor]  # by layer
    buffers: dict[str, Tensor]  # and the other tensors that the model keeps

    @classmethod
    def of(cls, model: nn.Module, losses: list[float]) -> "StepResult":
        """Read the model's gradients and buffers.

        A layer's weight and bias are joined, as the gradient of one alone may be nothing but rounding errors.
        """
        layers, buffers, tensors = defaultdict(list), {}, Search(model).tensors
        joined = partial(_joined, on_host=not _has_room_for(tensors.values()))
        for place, tensor in tensors.items():
            if not isinstance(tensor, nn.Parameter):
                buffers[describe(place)] = joined([tensor])
            elif tensor.grad is not None:
                layers[describe(place[:-1])].append(tensor.grad.to_dense())
        return cls(losses, {name: joined(gradients) for name, gradients in layers.items()}, buffers)


def first_difference(actual: StepResult, expected: StepResult, allowed: Tolerances) -> str | None:
    for ours, right in zip(actual.losses, expected.losses, strict=True):
        if relative_error(torch.tensor(ours), torch.tensor(right), floor=1.0) > allowed.forward:
            return f"the loss is {ours:.5g} and not {right:.5g}"
    for name, error in relative_errors(actual.gradients, expected.gradients).items():
        if error > allowed.backward:
            return f"the gradient of {name} is off by {error:.0%}"
    for name, error in relative_errors(actual.buffers, expected.buffers).items():
        if error > allowed.forward:
            return f"{name} is off by {error:.1%}"
    return None


def relative_errors(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    """Return each tensor's error. One that is far smaller than most is measured against the others' size."""
    lengths, right_lengths = ({name: len(values) for name, values in side.items()} for side in (actual, expected))
    if unlike := lengths.items() ^ right_lengths.items():
        return {name: 1.0 for name, _ in sorted(unlike)}
    if not expected:
        return {}
    pairs = [_norms(actual[name], right) for name, right in expected.items()]
    norms = torch.stack([pair.to(pairs[0].device) for pair in pairs]).cpu()  # the only wait for the GPU
    sizes = norms[:, 1]
    floor = 0.05 * sizes[sizes.isfinite()].median().nan_to_num().item()
    return {name: _ratio(error, size, floor) for name, (error, size) in zip(expected, norms.tolist(), strict=True)}


def relative_error(actual: Tensor, expected: Tensor, floor: float = 1e-30) -> float:
    """Return the norm of the difference over that of `expected`.

    It is 0 where `expected` is not finite, as after an overflow in fp16, and infinite where only `actual` is not.
    """
    error, size = _norms(actual, expected).tolist()
    return _ratio(error, size, floor)


@torch.no_grad()
def _norms(actual: Tensor, expected: Tensor) -> Tensor:
    difference = actual.to(expected.device) - expected
    return torch.stack([torch.linalg.vector_norm(values, dtype=torch.float32) for values in (difference, expected)])


def _ratio(error: float, size: float, floor: float) -> float:
    if error == 0 or not math.isfinite(size):
        return 0.0
    return error / max(size, floor, 1e-30) if math.isfinite(error) else math.inf


@contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """Every such block draws the same numbers on the GPU, and leaves the host's generators as it found them."""
    before = random_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        yield
    set_random_state(before)


def _has_room_for(tensors: Iterable[Tensor]) -> bool:
    """Return whether the GPU could hold its peak so far once more, and a few float32 copies of the tensors."""
    if not (size := sum(4 * tensor.numel() for tensor in tensors if tensor.is_cuda)):
        return False
    free, total = torch.cuda.mem_get_info()
    allowed = total * torch.cuda.get_per_process_memory_fraction() - torch.cuda.memory_reserved()
    return torch.cuda.max_memory_allocated() + 4 * size < min(free, allowed)


def _joined(tensors: list[Tensor], on_host: bool) -> Tensor:
    real = (torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors)
    joined = torch.cat([tensor.detach().flatten().float() for tensor in real])
    return joined.cpu() if on_host else joined
