"""Turns a script's switches on in the test's own process, and trains small models under them."""

from contextlib import contextmanager

import torch
from torch import nn

from windtunnel.workloads.script.injected import switches

EAGER = {"amp": "bf16", "channels_last": True, "fused_optimizer": True}


class Net(nn.Module):
    """A linear layer, with the test's function as the forward pass."""

    def __init__(self, forward, layer=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self._forward = layer or nn.Linear(8, 4), forward

    def forward(self, *inputs):
        return self._forward(self, *inputs)


class Results:
    def __init__(self, active):
        self._active = active

    def __getattr__(self, name):
        return next(result for result in self._active.results() if result.name == name)


@contextmanager
def switched(**wanted):
    active = switches.install(wanted)
    try:
        yield Results(active)
    finally:
        active.uninstall()


def conv_net():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1), nn.Conv2d(8, 8, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(128, 4))


def train(model, optimizer=None, steps=6, shape=(16, 3, 8, 8)):
    """Return the losses of a few steps on the same batches each time."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    device = next(model.parameters()).device
    torch.manual_seed(1)
    inputs, targets = torch.randn(shape).to(device), torch.randint(4, shape[:1]).to(device)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
