"""torch.cuda's graph API on the CPU. It imports only torch.

As on a GPU, a replay repeats the captured operators on the same tensors and runs none of the Python around them.
Unlike on a GPU, the operators also run during the capture, and streams and memory pools do nothing.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# In inference mode a dispatch mode sees the last two, and not the first, which they call.
READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default, torch.ops.aten.is_nonzero.default)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "aten":
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, captured in self.calls:
            for old, new in zip(tree_leaves(captured), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class SyncDebugMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in READS:
            raise RuntimeError("called a synchronizing CUDA operation")
        return operator(*args, **(kwargs or {}))


@contextmanager
def capturing(graph, pool, stream, capture_error_mode):
    with graph:
        yield


def install(patch=setattr):
    """Replace the API. `patch` is `monkeypatch.setattr` in a test."""
    sync_debug_mode = SyncDebugMode()

    def set_sync_debug_mode(mode):
        if mode == "error":
            sync_debug_mode.__enter__()
        else:
            sync_debug_mode.__exit__(None, None, None)

    fakes = {
        "CUDAGraph": Graph,
        "graph": capturing,
        "graph_pool_handle": object,
        "Stream": SimpleNamespace,
        "stream": nullcontext,
        "synchronize": lambda: None,
        "set_sync_debug_mode": set_sync_debug_mode,
        "reset_peak_memory_stats": lambda: None,
        "memory_allocated": lambda: 0,
        "max_memory_allocated": lambda: 0,
        "memory_stats": dict,
    }
    for name, fake in fakes.items():
        patch(torch.cuda, name, fake)
