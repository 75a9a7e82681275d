"""The train.cuda_graph switch: the step, recorded once for each shape and then replayed."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from windtunnel.data.feeds import Feed, FixedFeed
from windtunnel.data.order import Passes, StepShape
from windtunnel.training.faults import blaming, first_line, is_out_of_memory
from windtunnel.training.host_state import host_state
from windtunnel.training.job import CannotUse
from windtunnel.training.ranks import Ranks
from windtunnel.training.step import Step

KEY = "train.cuda_graph"


class GraphStep:
    """One graph holds batch making, passes, optimiser and schedule.

    Collectives and unfused optimisers can't be captured. With either, the passes are one graph that leaves the
    gradients in a flat buffer, the all-reduce runs on that, and the update follows: a second graph, if fused.
    """

    def __init__(self, step: Step, ranks: Ranks) -> None:
        self.step, self.ranks = step, ranks
        self.whole = ranks.backend is None and step.update.fused
        self.replays = 0
        self._stream = torch.cuda.Stream()
        # No tensor made inside a graph is read after another replay, so the graphs can share memory in any order.
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[StepShape, Feed], tuple[torch.cuda.CUDAGraph, Feed]] = {}
        self._gradients = None if self.whole else _FlatGradients(step.update.weights, ranks.processes)
        self._update: Callable[[], None] = step.update

    def __call__(self, shape: StepShape, feed: Feed) -> None:
        graph, inputs = self._graphs[shape, feed]
        if isinstance(inputs, FixedFeed) and inputs is not feed:
            inputs.refill(feed)
        graph.replay()
        self.replays += 1
        if self._gradients is not None:
            self.ranks.add_up(self._gradients.flat)
            self._update()

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """All on one stream and in one thread: for each pair of them, cuBLAS keeps a workspace of up to 32 MiB."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
            yield
        torch.cuda.synchronize()

    def capture(self, shape: StepShape, feed: Feed, passes: Passes) -> None:
        """Call while `preparing`, after ordinary steps of this shape, which do all that happens only once."""
        feed.start(passes)
        inputs = feed if feed.capturable else FixedFeed([feed.next(size) for size in shape.sizes])

        def work() -> None:
            _reserve_in_one_piece(needed)
            self.step.passes(shape, inputs)
            if self._gradients is None:
                self.step.update()
            else:
                self._gradients.collect()

        self.step.update.optimizer.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        with refusing_host_work(self.step.objective):
            self.step.passes(shape, inputs)
        needed = 0 if self._graphs else torch.cuda.max_memory_allocated() - held
        self._graphs[shape, feed] = self._record(work), inputs
        if self._gradients is not None and self.step.update.fused and self._update is self.step.update:
            self._update_graph = self._record(self.step.update)
            self._update = self._update_graph.replay

    def recorded(self, function: Callable[[Tensor], Tensor], like: Tensor) -> Callable[[Tensor], Tensor]:
        """Its output lies in the steps' memory, so it is copied at once."""
        fixed, outputs = like.clone(), []
        graph = self._record(lambda: outputs.append(function(fixed)))

        def replay(given: Tensor) -> Tensor:
            fixed.copy_(given)
            graph.replay()
            return outputs[0].clone()

        return replay

    def _record(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # The pinning thread and NCCL's watchdog call CUDA meanwhile, which the default mode would forbid.
        with blaming(KEY), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            work()
        return graph


def _reserve_in_one_piece(size: int) -> None:
    """Reserved tensor by tensor, the small ones that a backward pass frees could never make room for a large one."""
    if torch.cuda.memory_stats().get("max_split_size") == -1:  # the user has not forbidden cutting large pieces up
        torch.empty(size, dtype=torch.uint8, device="cuda")


class _FlatGradients:
    def __init__(self, weights: list[nn.Parameter], processes: int) -> None:
        self.weights, self.processes = weights, processes
        lengths = [-(-weight.numel() // 64) * 64 for weight in weights]  # aligned, for vectorised kernels
        self.flat = weights[0].new_zeros(sum(lengths))
        parts = zip(self.flat.split(lengths), weights, strict=True)
        self.views = [part.as_strided(weight.shape, weight.stride()) for part, weight in parts]

    def collect(self) -> None:
        """Moves the gradients into the buffer, each divided so that a sum over the ranks is the mean."""
        views: list[Tensor] = []
        gradients: list[Tensor] = []
        for weight, view in zip(self.weights, self.views, strict=True):
            if weight.grad is not None:
                views.append(view)
                gradients.append(weight.grad)
                weight.grad = view
        torch._foreach_copy_(views, gradients)
        if self.processes > 1:
            self.flat /= self.processes


@contextmanager
def refusing_host_work(model: nn.Module) -> Iterator[None]:
    """A replay runs no Python. What the model does on the host would fail the capture or, worse, be frozen."""
    before = host_state(model)
    with warnings.catch_warnings(action="ignore"):  # "a prototype feature": what it misses fails the capture
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        reason = "it waits for the GPU, as .item() or a branch on a tensor does"
        raise CannotUse(KEY, reason if "synchronizing" in str(error) else first_line(error)) from error
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for what, state in host_state(model).items():
        if state != before[what]:
            raise CannotUse(KEY, f"each pass changes {what}, which a graph would freeze")
