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
from windtunnel.speedups.precision import HALF_DTYPES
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
    start_driver()
    torch.cuda.set_device(gpu_index(torch.cuda.device_count()))
    set_autotuning(train.cudnn_benchmark)
    _run_usual_layers("cuda", HALF_DTYPES.get(train.amp, torch.float32))
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()  # this thread's would stay allocated
    torch.cuda.empty_cache()


def _run_usual_layers(device: str, dtype: torch.dtype) -> None:
    """cuDNN, cuBLAS and each group of PyTorch's kernels are loaded at their first use. This draws no random number."""
    first = torch.zeros(8, dtype=torch.int64, device=device)
    images = torch.ones((8, 64, 8, 8), device=device)[first].to(dtype, memory_format=torch.channels_last)
    filters = torch.ones((64, 64, 3, 3), device=device).to(dtype, memory_format=torch.channels_last)
    features = functional.conv2d(images, filters, padding=1).relu().mean((2, 3))
    functional.cross_entropy(functional.linear(features, features, features[0, :8]).float(), first)
