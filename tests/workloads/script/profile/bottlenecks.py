"""Endless training loops for a GPU, each with a known bottleneck: python bottlenecks.py CASE NUMBER_OF_CASES."""

import fcntl
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset


class SlowSamples(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.ones(64), index % 10


def small_model(layers):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(layers))).cuda()
    return model, torch.optim.SGD(model.parameters(), lr=1e-3)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def starved_loader(host_seconds=0.0):
    model, optimizer = small_model(2)
    for inputs, labels in DataLoader(SlowSamples(), batch_size=32, num_workers=2):
        update(optimizer, cross_entropy(model(inputs.cuda()), labels.cuda()))
        time.sleep(host_seconds)


def starved_loader_and_slow_host():
    """A batch comes every 17 ms or so, and the launch gaps are larger than the wait for it."""
    starved_loader(host_seconds=0.010)


def launch_bound(items=0):
    model, optimizer = small_model(2 if items else 12)
    inputs, labels = torch.ones(256, 64).cuda(), torch.zeros(256, dtype=torch.long).cuda()
    while True:
        losses = cross_entropy(model(inputs), labels, reduction="none")
        update(optimizer, losses.mean())
        for loss in losses.detach()[:items]:
            loss.item()


def item_for_each_sample():
    launch_bound(items=256)


def compute_bound(reads_loss=False):
    """The host's own work takes 70% of the GPU's time, so it is hidden unless the host waits for the GPU first."""
    model = nn.Linear(4096, 4096).cuda()
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=1e-6), torch.randn(8192, 4096, device="cuda")
    step_seconds = []
    for _ in range(3):
        began = time.perf_counter()
        update(optimizer, model(inputs).square().mean())
        torch.cuda.synchronize()
        step_seconds.append(time.perf_counter() - began)
    host_seconds = 0.7 * min(step_seconds)
    while True:
        loss = model(inputs).square().mean()
        update(optimizer, loss)
        if reads_loss:
            loss.item()
        until = time.perf_counter() + host_seconds
        while time.perf_counter() < until:
            pass


def item_in_the_loop():
    compute_bound(reads_loss=True)


def own_cuda_graph():
    model, optimizer = small_model(2)
    inputs, stream, graph = torch.ones(256, 64).cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            update(optimizer, model(inputs).mean())
    with torch.cuda.graph(graph):
        update(optimizer, model(inputs).mean())
    while True:
        graph.replay()


if __name__ == "__main__":
    # The cases import and create their contexts side by side, and then take turns on the GPU.
    torch.optim.SGD([(torch.ones(8, 8).cuda() @ torch.ones(8, 8).cuda()).relu()])
    Path(f"{sys.argv[1]}.ready").touch()
    deadline = time.monotonic() + 10
    while len(list(Path().glob("*.ready"))) < int(sys.argv[2]) and time.monotonic() < deadline:
        time.sleep(0.02)
    with Path("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        globals()[sys.argv[1]]()
