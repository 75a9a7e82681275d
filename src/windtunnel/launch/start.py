"""Starts torchrun and its ranks with less delay, since every trial's time includes their imports.

Run as a program, this module is torchrun. It also keeps a single node's rendezvous on the loopback interface, and
logs how each failed rank ended.
"""

import ctypes
import gc
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from windtunnel.system.network import is_loopback


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector during imports, which create many objects that it would only scan repeatedly."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def start_driver() -> None:
    """Create the CUDA context through ctypes, which releases the GIL. PyTorch reuses it, and reports any error."""
    with suppress(OSError):
        cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
        if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
            return
        if not cuda.cuDeviceGet(ctypes.byref(device), gpu_index(count.value)):
            cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device)


def gpu_index(gpu_count: int) -> int:
    """Return this rank's GPU. With more ranks than GPUs they share, which only gloo allows and tests make use of."""
    return int(os.environ["LOCAL_RANK"]) % max(gpu_count, 1)


def _serve_store(host: str, port: int) -> Any:
    """Start torchrun's store on one address. By itself torchrun would listen on every interface.

    The static rendezvous asks for a multi-tenant store on the same port, and so shares this one while it lives.
    """
    from torch.distributed import TCPStore

    listener = socket.create_server((host, port), backlog=512)
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


@contextmanager
def _logging_each_failed_rank() -> Iterator[None]:
    """Log the ranks' failures in torchrun's own words. If several end between two of its polls, it logs only one."""
    import torch.multiprocessing

    start_processes, ranks = torch.multiprocessing.start_processes, []

    def start_and_keep(*args: Any, **kwargs: Any) -> Any:
        context = start_processes(*args, **kwargs)
        ranks.extend(context.processes)
        return context

    torch.multiprocessing.start_processes = start_and_keep
    try:
        yield
    finally:
        for local_rank, process in enumerate(ranks):
            if process.exitcode and process.exitcode != -signal.SIGTERM:  # with which torchrun ends the others
                print(f"failed (exitcode: {process.exitcode}) local_rank: {local_rank}", file=sys.stderr, flush=True)


def main() -> None:
    # torchrun counts the GPUs. It must not start CUDA for that, or the ranks that it forks could not use them.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    with importing():
        from torch.distributed import run

    arguments = run.parse_args(sys.argv[1:])
    host, _, port = arguments.rdzv_endpoint.rpartition(":")
    if arguments.node_rank == 0 and is_loopback(host):
        store = _serve_store(host, int(port))
        arguments.rdzv_endpoint = f"{host}:{store.port}"
    with _logging_each_failed_rank():
        run.run(arguments)
    sys.stdout.flush()
    os._exit(0)  # the ranks have ended, and unloading PyTorch takes a while


if __name__ == "__main__":
    main()
