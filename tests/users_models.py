"""Models as users write them, good and bad. Tests name them as file.py:function."""

import os
import random
import signal
import subprocess
import time

import numpy as np
import torch
from torch import nn


def plain(num_classes):
    """No BatchNorm, so its weights depend on the effective batch alone."""
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 6 * 6, num_classes))


def narrow(num_classes):
    """The built-in `tiny` with few channels: Triton's interpreter runs a program for each channel."""

    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    body = *block(3, 8), *block(8, 8), nn.MaxPool2d(2), *block(8, 16)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, num_classes))


def dropping(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(192, num_classes))


class Wrapped(nn.Module):
    """`plain`, with `act(self, scores)` applied to its output in training."""

    def __init__(self, num_classes, act):
        super().__init__()
        self.inner, self.act, self.calls = plain(num_classes), act, 0

    def forward(self, images):
        scores = self.inner(images)
        return self.act(self, scores) if self.training else scores


def overflowing(num_classes):
    """Its gradients are too large for fp16 at the first loss scale, so the first steps are skipped."""
    return Wrapped(num_classes, lambda _, scores: scores.detach() + 300 * (scores - scores.detach()))


def deep(num_classes):
    """With a hidden layer, and for any image size."""
    layers = nn.Conv2d(3, 8, 2), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, num_classes))


def deep_overflowing(num_classes):
    model = overflowing(num_classes)
    model.inner = deep(num_classes)
    return model


def syncing(num_classes):
    return Wrapped(num_classes, lambda _, scores: scores * 2 if scores.sum().item() > 1e9 else scores)


def rolling_dice(num_classes):
    return Wrapped(num_classes, lambda _, scores: scores * random.uniform(0.9, 1.1))


def counting(num_classes):
    def count(model, scores):
        model.calls += 1
        return scores

    return Wrapped(num_classes, count)


def rebinding(num_classes):
    def average(model, scores):
        model.mean = 0.9 * model.mean + 0.1 * scores.detach().mean()
        return scores

    model = Wrapped(num_classes, average)
    model.register_buffer("mean", torch.zeros(()))
    return model


def overflowing_once(num_classes):
    def overflow(model, scores):
        model.calls += 1
        return scores * 1e30 if model.calls == 9 else scores

    return Wrapped(num_classes, overflow)


def partly_used(num_classes):
    model = Wrapped(num_classes, lambda _, scores: scores)
    model.spare = nn.Linear(2, 2)
    model.inner[0].requires_grad_(False)
    return model


def lazy_with_frozen_norm(num_classes):
    return nn.Sequential(nn.BatchNorm2d(3).eval(), nn.Flatten(), nn.LazyLinear(num_classes))


def viewing(num_classes):
    class Viewing(nn.Module):
        def forward(self, features):
            return features.view(len(features), -1)

    return nn.Sequential(nn.Conv2d(3, 8, 3), Viewing(), nn.Linear(8 * 6 * 6, num_classes))


def _on_second_rank(num_classes, fault):
    def act(model, scores):
        model.calls += 1
        if os.environ.get("RANK") == "1" and model.calls == 12:
            fault()
        return scores

    return Wrapped(num_classes, act)


def raising_on_second_rank(num_classes):
    return _on_second_rank(num_classes, lambda: int("the cause"))


def killed_on_second_rank(num_classes):
    return _on_second_rank(num_classes, lambda: os.kill(os.getpid(), signal.SIGKILL))


def _pause_torchrun():
    """Both ranks have then ended when torchrun next looks at them, as on a busy host."""
    subprocess.Popen(["sh", "-c", f"sleep 1; kill -CONT {os.getppid()}"])
    os.kill(os.getppid(), signal.SIGSTOP)


def killed_while_torchrun_is_paused(num_classes):
    return _on_second_rank(num_classes, lambda: (_pause_torchrun(), os.kill(os.getpid(), signal.SIGKILL)))


def exiting_while_torchrun_is_paused(num_classes):
    return _on_second_rank(num_classes, lambda: (_pause_torchrun(), os._exit(3)))


def hanging_on_second_rank(num_classes):
    return _on_second_rank(num_classes, lambda: time.sleep(1000))


def restless(num_classes):
    """Depends on all that a checkpoint must hold: statistics, three random generators and a count of its passes."""

    def shake(model, scores):
        model.calls += 1
        return scores * random.uniform(0.9, 1.1) * np.random.uniform(0.9, 1.1) * (1 + 0.1 / model.calls)

    model = Wrapped(num_classes, shake)
    model.inner = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.2), *plain(num_classes))
    return model


def dying_while_told_to(num_classes):
    """In the second epoch. Until it learns, it names one class."""

    def act(model, scores):
        model.calls += 1
        if model.calls == 22 and "DIE" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        return scores

    model = Wrapped(num_classes, act)
    model.inner[-1].bias.data[0] = 5
    return model


def fitting_up_to_40(num_classes):
    def limit(_, scores):
        if len(scores) > 40:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return scores

    return Wrapped(num_classes, limit)


def uncompilable_on_second_rank(num_classes):
    """The second rank's compiler fails. The first one's hands the graph back, which keeps the test quick."""

    def backend(graph, inputs):
        if os.environ["RANK"] == "1":
            raise NotImplementedError("no lowering for this operator")
        return graph

    real = torch.compile
    torch.compile = lambda function, **options: real(function, backend=backend, **options)
    return plain(num_classes)


def too_large(num_classes):
    return Wrapped(num_classes, lambda _, s: s + torch.empty(2**46, device=s.device)[0] if len(s) > 2 else s)


def wrong_shape(num_classes):
    return plain(num_classes + 1)


def not_a_module(num_classes):
    return "resnet"


def broken(num_classes):
    return 1 / 0


class OwnNorm(nn.BatchNorm2d):
    pass


def own_norm(classes):
    return nn.Sequential(OwnNorm(3), nn.Flatten(), nn.Linear(192, classes))


class Caching(nn.Linear):
    """As some transformers do with their attention biases."""

    cached = None

    def train(self, mode=True):
        self.cached = None if mode else self.cached
        return super().train(mode)

    def forward(self, features):
        if not self.training and self.cached is None:
            self.cached = self.weight.clone()
        return features @ (self.weight if self.training else self.cached).T


def caching(classes):
    return nn.Sequential(nn.Flatten(), Caching(192, classes, bias=False))


class Reporting(nn.Linear):
    def forward(self, features):
        return super().forward(features if self.training else features + 0 * features.max().item())


def reporting(classes):
    return nn.Sequential(nn.Flatten(), Reporting(192, classes))


def telling_queues(num_classes):
    print("work queues:", os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS"), flush=True)
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(num_classes))


class _NormBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)

    def forward(self, x):
        return torch.relu(self.norm(self.conv(x)) + x)


class _WaveBlock(_NormBlock):
    """No kernel takes its activation."""

    def forward(self, x):
        x = self.norm(self.conv(x))
        return x + torch.sin(x) * torch.cos(x)


def partly_covered(classes):
    blocks = _NormBlock(), _NormBlock(), _WaveBlock(), _WaveBlock()
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), *blocks, nn.Flatten(), nn.Linear(32, classes))
