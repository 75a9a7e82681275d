"""Loads a rank's libraries: Python's in the main thread, and meanwhile CUDA's and Triton's in others."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch.nn import functional

from windtunnel.config.resolved import Config
from windtunnel.config.switches import TrainConfig
from windtunnel.launch.start import gpu_index, importing, start_driver
from windtunnel.speedups.cudnn_benchmark import set_autotuning
from windtunnel.speedups.precision import HALF_DTYPES, autocast
from windtunnel.workloads.classifier.models.build import find_library, in_library

_SWITCH_SECONDS = 0.0002  # for which an import may keep the GIL from the other threads; Python's own is 0.005


def load_libraries(config: Config) -> None:
    """Do what the first steps would otherwise wait for. An error in another thread is left for those to meet again."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    with importing(), ThreadPoolExecutor(3) as threads:
        if config.launch.device == "cuda":
            threads.submit(_start_cuda, config.train)
        if config.launch.device == "cuda" and config.train.fused_kernels:
            with suppress(ImportError):  # the trainer reports it, and falls back
                from windtunnel.speedups.kernels.compilation import FIRST_USE

                for start in FIRST_USE:
                    threads.submit(start)
        importlib.import_module("torch._dynamo")  # every optimiser imports it
        if in_library(config.model.name):
            find_library(config.model.name)
    sys.setswitchinterval(usual)


def _start_cuda(train: TrainConfig) -> None:
    """cuDNN, cuBLAS and each group of PyTorch's kernels are loaded at their first use. This draws no random number."""
    start_driver()
    device, dtype = torch.device("cuda", gpu_index(torch.cuda.device_count())), HALF_DTYPES.get(train.amp)
    torch.cuda.set_device(device)
    set_autotuning(train.cudnn_benchmark)
    with ThreadPoolExecutor(1) as beside:
        beside.submit(_convolve, device, dtype)
        _train_a_head(device, dtype)
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()  # this thread's would stay allocated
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
