"""What observing costs a script's steady rate.

    python benchmarks/observing.py [--seconds 10] [--device cpu]

A plain loop with a DataLoader and an optimiser trains for short epochs, in turn with the injected hooks and without.
Both run in one process, because the rates of two processes differ by more than the target. The hooks cost the host a
fixed time for each step, so the two launch-bound models are the hard cases.

The ratio is of the total times, since a median would leave out the costs that come only every so many steps. Those are
overstated here: the observer marks its timeline by the clock, so it marks as often as if every epoch were observed.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.data import DataLoader, dataloader

from windtunnel.workloads.script.injected import hooks
from windtunnel.workloads.script.injected.observer import Observer
from windtunnel.workloads.script.injected.protocol import Instructions, RunFolder

TARGET = 0.98
FEWEST_PAIRS = 10
PATCHED = (torch.autograd, nn.Module, DataLoader, dataloader._BaseDataLoaderIter)  # all that this loop passes through


class RemovableHooks:
    def __init__(self, observer: Observer) -> None:
        before = [dict(vars(owner)) for owner in PATCHED]
        hooks.install(observer)
        self._optimizer_hooks = dict(_global_optimizer_post_hooks)
        self._patches = [
            (owner, name, originals[name], value)
            for owner, originals in zip(PATCHED, before, strict=True)
            for name, value in vars(owner).items()
            if value is not originals.get(name, value)
        ]

    def set(self, observed: bool) -> None:
        for owner, name, original, wrapper in self._patches:
            setattr(owner, name, wrapper if observed else original)
        _global_optimizer_post_hooks.clear()
        if observed:
            _global_optimizer_post_hooks.update(self._optimizer_hooks)


def perceptron() -> tuple[nn.Module, torch.Tensor]:
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*layers), torch.randn(64, 784)


def small_transformer() -> tuple[nn.Module, torch.Tensor]:
    layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 64, 10)), torch.randn(32, 16, 64)


def convolutional_network() -> tuple[nn.Module, torch.Tensor]:
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU()) for inputs in (3, 128, 128)
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)), torch.randn(
        256, 3, 32, 32
    )


def epoch_of(model: nn.Module, inputs: torch.Tensor, steps: int, device: torch.device) -> Callable[[], float]:
    """Return a function that trains for one epoch and gives its seconds."""
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    batches: Any = [(inputs.to(device), torch.randint(10, (len(inputs),), device=device))] * steps
    loader = DataLoader(batches, batch_size=None)

    def epoch() -> float:
        began = time.perf_counter()
        model.train()
        for batch, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), labels).backward()
            optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    return epoch


def take_turns(epoch: Callable[[], float], removable: RemovableHooks, seconds: float) -> list[dict[bool, float]]:
    """Return the seconds of pairs of epochs, by whether they were observed. The first pair is a warm-up."""
    pairs: list[dict[bool, float]] = []
    spent = 0.0
    while len(pairs) <= FEWEST_PAIRS or spent < seconds:
        pair = {}
        for observed in (True, False) if len(pairs) % 2 else (False, True):
            removable.set(observed)
            pair[observed] = epoch()
        spent += sum(pair.values()) if pairs else 0.0
        pairs.append(pair)
    return pairs


def rate_ratio(bare: np.ndarray, observed: np.ndarray, axis: int = -1) -> np.ndarray:
    return bare.sum(axis) / observed.sum(axis)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=10.0, help="of training for each model")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    print(f"{torch.cuda.get_device_name(options.device) if on_gpu else 'CPU'}, torch {torch.__version__}")
    models = [(perceptron, 8), (small_transformer, 2), (convolutional_network, 5)] if on_gpu else [(perceptron, 8)]
    with tempfile.TemporaryDirectory() as folder:
        files = RunFolder(Path(folder))
        observer = Observer(Instructions(), files, launched_at=time.time())
        removable, observed_steps = RemovableHooks(observer), 0
        for build, steps in models:
            pairs = take_turns(epoch_of(*build(), steps, options.device), removable, options.seconds)
            observed_steps += steps * len(pairs)
            bare, observed = (np.array([pair[arm] for pair in pairs[1:]]) for arm in (False, True))
            low, high = stats.bootstrap((bare, observed), rate_ratio, paired=True, n_resamples=2000).confidence_interval
            step = bare.mean() / steps
            print(f"{build.__name__.replace('_', ' ')}, {1000 * step:.2f} ms a step, {len(bare)} pairs of epochs:")
            interval = f"95% interval {low:.3f} to {high:.3f}"
            print(f"    {rate_ratio(bare, observed):.3f} x the bare rate ({interval}); the target is {TARGET}")
        observer.at_exit()
        (seen,) = files.read_observations()
    if seen.steps != observed_steps or seen.problems:
        raise SystemExit(f"These figures are void: {seen.steps} of {observed_steps} steps were seen. {seen.problems}")


if __name__ == "__main__":
    main()
