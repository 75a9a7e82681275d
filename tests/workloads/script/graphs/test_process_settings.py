"""What a switch changes for the whole process, and for those that the script forks."""

import gc
import threading
import weakref

import pytest
import torch
from script_loops import Net, squared, train
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from windtunnel.workloads.script.injected.switches.cuda_graph.gpu import Gpu


def test_under_a_graph_the_backward_pass_runs_in_the_scripts_thread(device, run_with):
    def script():
        threads = set()

        def loss_of(model, features, step):
            loss = squared(model, features, step)
            loss.register_hook(lambda _: threads.add(threading.current_thread()))
            return loss

        train(Net(), device, loss_of)
        return threads, torch.autograd.is_multithreading_enabled()

    assert run_with(script, cuda_graph=True).values == ({threading.current_thread()}, False)
    assert torch.autograd.is_multithreading_enabled()


def test_a_loaders_worker_frees_no_graph(device, run_with, monkeypatch):
    graphs, capture = [], Gpu.capture

    def remembering(*args):
        graph, result = capture(*args)
        graphs.append(weakref.ref(graph))
        return graph, result

    def count_graphs(_):
        gc.unfreeze()
        gc.collect()
        return sum(graph() is not None for graph in graphs)

    def script():
        train(Net(), device)
        gpu = Gpu(device)
        with gpu.side_stream():
            garbage = [gpu.capture(lambda: torch.ones(1, device=device), torch.cuda.graph_pool_handle())]
        garbage.append(garbage)
        del garbage
        return next(iter(DataLoader([0], num_workers=1, collate_fn=count_graphs)))

    monkeypatch.setattr(Gpu, "capture", remembering)
    gc.collect()  # the graphs of other tests
    gc.disable()
    try:
        assert run_with(script, cuda_graph=True).values == len(graphs) == 3
    finally:
        gc.enable()


class CheckpointedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(64, 1, 64, batch_first=True)

    def forward(self, tokens):
        return checkpoint(self.layer, tokens, use_reentrant=False)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_avoids_cudnns_attention_in_a_recomputed_pass_too(kind, run_with):
    def script():
        CheckpointedAttention().to(kind)(torch.randn(2, 16, 64, device=kind)).square().mean().backward()
        return torch.backends.cuda.cudnn_sdp_enabled()

    run = run_with(script, amp="bf16")
    assert (run.values, run.results["amp"].acted, run.results["amp"].dropped) == (False, True, False)
    assert torch.backends.cuda.cudnn_sdp_enabled()
