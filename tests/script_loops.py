"""Small models and a training loop, for the tests of the switches that trace a script's model."""

import torch
from torch import nn


class Net(nn.Module):
    """Two layers. `body` is the forward pass, and the other keywords become attributes."""

    def __init__(self, body=None, **attributes):
        super().__init__()
        self.first, self.last, self.body = nn.Linear(4, 8), nn.Linear(8, 4), body
        for name, value in attributes.items():
            setattr(self, name, value)

    def plain(self, features):
        return self.last(self.first(features).tanh())

    def forward(self, *args, **kwargs):
        return self.plain(*args) if self.body is None else self.body(self, *args, **kwargs)


def squared(model, batch, step):
    return model(batch).square().mean()


def train(model, device, loss_of=squared, steps=8, shape=(6, 4), set_to_none=True):
    """Return the losses and the final state. Weight decay tells a gradient of zero from none."""
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, weight_decay=0.05)
    losses = []
    for step in range(steps):
        optimizer.zero_grad(set_to_none)
        losses.append(loss_of(model, torch.randn(shape, device=device), step))
        losses[-1].backward()
        optimizer.step()
    return [loss.detach() for loss in losses], model.state_dict()


def gradient_penalty(model, batch):
    batch = batch.clone().requires_grad_()
    scores = model(batch)
    (slope,) = torch.autograd.grad(scores.sum(), batch, create_graph=True)
    return scores.square().mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()


def conv_net():
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 4 * 4, 2))


def logits_and_loss(model, features):
    logits = model.plain(features)
    return logits, logits.square().mean()


def reading_inner_gradients(way):
    """Return a loss function for a model with the body `logits_and_loss`."""

    def loss_of(model, batch, step):
        logits, loss = model(batch)
        if way == "hook":
            logits.register_hook(lambda gradient: gradient * 0.5)
            return loss
        return loss * torch.autograd.grad(loss, logits, retain_graph=True)[0].norm()

    return loss_of


def assert_replayed(run, replays, captures):
    assert (run.replays, run.captures, run.graph.dropped) == (replays, captures, False), run.graph.detail
