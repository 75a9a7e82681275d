"""Wraps the few functions of torch through which every training loop passes, and reports their calls to the observer.

A wrapper calls the original with the same arguments and returns its result. Where Dynamo may trace through one, it
does nothing else while it is traced, so it adds no graph break and no guard to the script's own torch.compile.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import dataloader

from windtunnel.speedups.outside_dynamo import passes_through
from windtunnel.workloads.script.injected.observer import Observer


def install(observer: Observer) -> None:
    _watch_backward_passes(observer)
    _watch_optimizers(observer)
    _watch_loaders(observer)
    _call_before(torch.nn.Module, "train", observer.mode_set)
    _call_before(torch.cuda, "reset_peak_memory_stats", observer.note_peak_memory)
    _call_after(torch.cuda.CUDAGraph, "capture_begin", observer.capture_began)
    _call_before(torch.cuda.CUDAGraph, "capture_end", observer.capture_ended)  # which raises if the capture has failed
    _call_after(torch.cuda.CUDAGraph, "replay", observer.graph_replayed)
    _call_after(torch.amp.GradScaler, "scale", observer.loss_scaled)
    _call_before(os, "_exit", observer.before_hard_exit)
    os._exit.__module__ = "os"  # pickle looks the function up by this name


def _watch_backward_passes(observer: Observer) -> None:
    """`Tensor.backward`, `torch.autograd.backward` and `torch.autograd.grad` all call this one function."""
    run_backward = torch.autograd._engine_run_backward

    @passes_through
    def _engine_run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = run_backward(outputs, *args, **kwargs)
        observer.backward_ended(outputs, kwargs.get("accumulate_grad", True))
        return gradients

    torch.autograd._engine_run_backward = _engine_run_backward  # type: ignore[assignment]


def _watch_optimizers(observer: Observer) -> None:
    @passes_through
    def count_optimizer_step(*_: Any) -> None:
        if not is_dynamo_compiling():
            observer.optimizer_stepped()

    register_optimizer_step_post_hook(count_optimizer_step)


def _watch_loaders(observer: Observer) -> None:
    def timed(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(original)
        @passes_through
        def wrapper(loader: Any) -> Any:
            if not torch.is_grad_enabled():
                observer.loader_called_without_gradients()
            began, ended = time.perf_counter(), False
            try:
                return original(loader)
            except StopIteration:
                ended = True
                raise
            finally:
                observer.loader_returned(time.perf_counter() - began, loader, ended)

        return wrapper

    for owner, name in ((dataloader.DataLoader, "__iter__"), (dataloader._BaseDataLoaderIter, "__next__")):
        setattr(owner, name, timed(getattr(owner, name)))


def _call_before(owner: Any, name: str, report: Callable[..., None]) -> None:
    """`report` gets the call's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    @passes_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            report(*args, *kwargs.values())
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def _call_after(owner: Any, name: str, report: Callable[..., None]) -> None:
    """`report` gets the call's result, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    @passes_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_dynamo_compiling():
            report(result, *args, *kwargs.values())
        return result

    setattr(owner, name, wrapper)
