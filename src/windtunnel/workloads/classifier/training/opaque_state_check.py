"""Refuses the CUDA graph and the fused kernels if a user's model or loss uses a compiled extension or shared state."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from windtunnel.speedups import cuda_graph
from windtunnel.speedups.cudnn_benchmark import before_autotuning
from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.model_state.call_tracing import recording_code
from windtunnel.speedups.model_state.opaque_state import may_belong_to_extension, opaque_state
from windtunnel.speedups.model_state.pass_search import PassSearch
from windtunnel.speedups.model_state.state import describe
from windtunnel.workloads.classifier.training.evaluation import evaluating

if TYPE_CHECKING:
    from windtunnel.workloads.classifier.training.trainer import Trainer


def refuse_opaque_state(trainer: "Trainer") -> None:
    """Raise `CannotUse` for such a model. Comparing a few steps would miss a change that comes later."""
    train, objective = trainer.config.train, trainer.objective
    images, labels = trainer.one_batch(trainer.shapes[0].sizes[0])

    def passes(with_loss: bool) -> None:
        with before_autotuning() if objective.fusion else nullcontext():
            outputs = objective.plain_outputs(images.clone()).float()
            (objective.criterion(outputs, labels) if with_loss else outputs.sum()).backward()
            objective.zero_grad()
            with evaluating(objective):
                objective.plain_outputs(images.clone())

    # A trace covers the model alone, and a graph the loss too.
    if train.fused_kernels and (reason := _why_not(trainer.model, partial(passes, with_loss=False))):
        raise CannotUse("train.fused_kernels", reason)
    if train.fused_kernels and objective.criterion.own is None:  # a graph then covers nothing further
        return
    if train.cuda_graph and (reason := _why_not(trainer.initial_state.model, partial(passes, with_loss=True))):
        raise CannotUse(cuda_graph.KEY, reason)


def _why_not(model: nn.Module, passes: Callable[[], None]) -> str | None:
    called: set[str] = set()

    def see(function: Any) -> None:
        if may_belong_to_extension(function):
            called.add(function.__module__)

    passes()  # the first ones may import, compile or load a constant
    with torch.autograd.set_multithreading_enabled(False), recording_code(see) as ran:  # it sees only this thread
        passes()
    found = PassSearch(model, ran, only_named=True)  # or a tokenizer that the model merely holds would count
    for place in (*found.shared_parts(), *found.shared_tensors()):
        return f"it uses {describe(place)}, which another process or thread could change unseen"
    return opaque_state(called, found)
