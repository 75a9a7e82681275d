"""Shortens a rank's set-up by running its slow parts in parallel threads.

The main thread starts CUDA and has cuDNN choose its kernels. Meanwhile other threads import Python's libraries, build
the model and load Triton. Errors from the GPU, Triton or the model are ignored here, as the trainer meets them again.
"""

import importlib
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from windtunnel.launch.start import gpu_index, importing, start_driver
from windtunnel.measure.probe import usable_cores
from windtunnel.speedups.comparison import relative_errors
from windtunnel.speedups.cudnn_benchmark import set_autotuning, without_autotuning
from windtunnel.speedups.precision import HALF_DTYPES, autocast, set_tf32
from windtunnel.workloads.classifier.data.stored import Dataset
from windtunnel.workloads.classifier.job import Job
from windtunnel.workloads.classifier.models.build import find_library, in_library
from windtunnel.workloads.classifier.training.seeding import build_seeded_model
from windtunnel.workloads.classifier.training.warm_up_record import WarmUpRecord

_SWITCH_SECONDS = 0.0002  # for which an import may keep the GIL from the other threads; Python's own is 0.005
_KERNELS_MODULES = (
    "windtunnel.workloads.classifier.training.fusion_warm_up",
    "triton.experimental.gluon",  # which Triton's first launch imports
)


class Preloaded(NamedTuple):
    model: nn.Module | None  # None if the trainer must build it
    choosing_seconds: float  # in which cuDNN chose its kernels; they belong to the warm-up, whose length `auto` goes by


@contextmanager
def preloading(job: Job) -> Iterator[Preloaded]:
    """Build the trainer in this block, during which a thread may still be loading PyTorch's kernels."""
    usual, choosing, loading = sys.getswitchinterval(), 0.0, None
    sys.setswitchinterval(_SWITCH_SECONDS)
    with ThreadPoolExecutor(1) as beside:
        with importing(), ThreadPoolExecutor(4) as threads:
            imports = threads.submit(_import_libraries, job, threads)
            if job.config.launch.device == "cuda":
                with suppress(Exception):
                    dtype = HALF_DTYPES.get(job.config.train.amp)
                    device = _start_cuda(dtype)
                    began = time.monotonic()
                    _plan_convolutions(job)
                    choosing = time.monotonic() - began
                    loading = beside.submit(_load_kernels, device, dtype)  # only now, as it would disturb that timing
            building = imports.result()
        sys.setswitchinterval(usual)
        if loading and (job.backend or job.has_users_code):
            wait([loading])  # collectives and a user's code are the only work on the GPU while they run
        yield Preloaded(None if building.exception() else building.result(), choosing)
    if loading:
        _free_memory()


def _import_libraries(job: Job, threads: ThreadPoolExecutor) -> Future[nn.Module | None]:
    """Start to build the model as soon as its library is there. The imports after that draw no random number."""
    has_kernels = job.config.launch.device == "cuda" and job.config.train.fused_kernels
    if has_kernels:
        with suppress(Exception):  # the trainer reports it, and falls back
            from windtunnel.speedups.kernels.compilation import FIRST_USE

            for start in FIRST_USE:
                threads.submit(start)
    importlib.import_module("torch._dynamo")  # every optimiser imports it
    if in_library(job.model.name):
        find_library(job.model.name)
    building = threads.submit(_build_model, job)
    for name in _KERNELS_MODULES if has_kernels else ():
        with suppress(Exception):
            importlib.import_module(name)
    return building


def _build_model(job: Job) -> nn.Module | None:
    """A user's code runs in the main thread, and may change how any model is built when its file is loaded."""
    return None if job.has_users_code else build_seeded_model(job, Dataset.open(job.dataset).info)


def _start_cuda(dtype: torch.dtype | None) -> torch.device:
    """Start this rank's GPU, and load cuDNN."""
    start_driver()
    device = torch.device("cuda", gpu_index(torch.cuda.device_count()))
    torch.cuda.set_device(device)
    with without_autotuning():
        _convolve(device, dtype)
    torch.cuda.empty_cache()
    return device


def _load_kernels(device: torch.device, dtype: torch.dtype | None) -> None:
    """cuBLAS and each group of PyTorch's kernels are loaded at their first use."""
    torch.cuda.set_device(device)
    with torch.cuda.stream(torch.cuda.Stream()):  # so that the trainer's tensors never share a block with these
        _train_a_head(device, dtype)


def _free_memory() -> None:
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()  # the other thread's would stay allocated
    torch.cuda.empty_cache()


def _plan_convolutions(job: Job) -> None:
    """PyTorch keeps cuDNN's picks by thread and by these settings, so both must be the training's."""
    train = job.config.train
    if train.deterministic or (record := WarmUpRecord.read(job.warm_up_record)) is None:
        return
    set_tf32(train.amp)
    set_autotuning(train.cudnn_benchmark)
    with torch.autograd.set_multithreading_enabled(not train.cuda_graph):
        record.plan_convolutions(max(1, usable_cores() // job.config.launch.processes))
    torch.cuda.empty_cache()


def _convolve(device: torch.device, dtype: torch.dtype | None) -> None:
    ones = torch.ones((64, 3, 3, 64), device=device, dtype=dtype).permute(0, 3, 1, 2)
    functional.conv2d(ones, ones, padding=1)


def _train_a_head(device: torch.device, dtype: torch.dtype | None) -> None:
    labels = torch.arange(8, device=device)
    labels = labels.index_select(0, labels).masked_fill_(labels == 0, 1)
    weight = torch.ones((8, 8), device=device, requires_grad=True)
    features = torch.where(weight > 0, 1 / weight[labels], -weight.flip(0)).detach()
    logits = functional.linear(features, weight, weight.mean(0)).relu()
    with autocast(device, dtype):
        loss = functional.cross_entropy(functional.linear(logits, weight, weight[0]), labels)
    with torch.autograd.set_multithreading_enabled(False):
        loss.backward()
    gradients = {"head": torch.cat([weight.detach().flatten(), logits.detach().flatten()])}
    relative_errors(gradients, gradients)  # as the check of a CUDA graph does
