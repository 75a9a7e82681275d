"""The classifier's training step as CUDA graphs: one for each shape of step, fed from the classifier's feeds.

`speedups.cuda_graph` captures and checks a graph. This module decides what goes into each, and which one to replay.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from windtunnel.launch.ranks import Ranks
from windtunnel.speedups.cuda_graph import CudaGraphs, FlatGradients, StepFunctions
from windtunnel.speedups.model_state.state import ModelState
from windtunnel.workloads.classifier.data.loading.feeds import Feed, FixedFeed
from windtunnel.workloads.classifier.data.loading.order import Passes, StepShape
from windtunnel.workloads.classifier.training.step import Step


class GraphedStep:
    """One graph makes the batch, and runs the passes, the optimiser and the schedule.

    Collectives and unfused optimisers can't be captured. With either, the passes are one graph that leaves the
    gradients in a flat buffer, the all-reduce runs on that, and the update follows: a second graph, if fused.
    """

    def __init__(self, step: Step, ranks: Ranks, initial: ModelState) -> None:
        self.step, self.ranks = step, ranks
        self.replays = 0
        self.graphs = CudaGraphs(initial, ranks.device)
        self._captured: dict[tuple[StepShape, Feed], tuple[torch.cuda.CUDAGraph, Feed]] = {}
        in_one_graph = ranks.backend is None and step.update.fused
        self._gradients = None if in_one_graph else FlatGradients(step.update.weights, ranks.processes)
        self._update: Callable[[], None] = step.update

    def __call__(self, shape: StepShape, feed: Feed) -> None:
        graph, inputs = self._captured[shape, feed]
        if isinstance(inputs, FixedFeed) and inputs is not feed:
            inputs.refill(feed)
        graph.replay()
        self.replays += 1
        if self._gradients is not None:
            self.ranks.add_up(self._gradients.flat)
            self._update()

    def capture(self, shape: StepShape, feed: Feed, passes: Passes) -> None:
        """Capture the step for this shape and feed. Call it inside `graphs.preparing`, after eager steps like it."""
        step = self.step
        feed.start(passes)
        inputs = feed if feed.capturable else FixedFeed([feed.next(size) for size in shape.sizes])

        def rewind() -> None:
            step.clear_totals()
            step.table.start(1)
            inputs.start(passes)

        functions = StepFunctions(
            forward_backward=partial(step.forward_backward, shape, inputs),
            update=step.update if self._gradients is None else self._gradients.collect,
            zero_grad=step.update.optimizer.zero_grad,
            read_loss=step.loss.item,
            fixed_weights=self._fixed_weights,
            rewind=rewind,
        )
        self._captured[shape, feed] = self.graphs.capture_step(functions), inputs
        if self._gradients is None:
            step.update.optimizer.zero_grad()  # only this graph reads its gradients, so others may use their memory
        elif step.update.fused and self._update is step.update:
            self._update_graph = self.graphs.capture(step.update)
            self._update = self._update_graph.replay

    @contextmanager
    def _fixed_weights(self) -> Iterator[None]:
        self.step.update.reset()
        with self.step.update.at_lr_zero():
            yield
