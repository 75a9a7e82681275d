"""The train.cuda_graph switch: a training step is captured once as a CUDA graph, and then replayed.

A replay launches all of the step's kernels in one call, and runs no Python. A model that does anything on the host
would therefore train differently without any error, so `CudaGraphs.capture_step` checks for that and raises
`CannotUse`. Run a few eager steps before it, and do both inside `CudaGraphs.preparing`.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from windtunnel.speedups.comparison import StepResult, Tolerances, first_difference, same_random_numbers
from windtunnel.speedups.errors import CannotUse, attribute_errors_to, is_out_of_memory, type_and_message
from windtunnel.speedups.model_state.outside_reads import refusing_outside_reads
from windtunnel.speedups.model_state.state import ModelState, random_state

KEY = "train.cuda_graph"
COMPARED_STEPS = 3
ALLOWED = Tolerances(forward=1e-3, backward=0.1)  # the kernels are the same, but some add up in a changing order


@dataclass(frozen=True)
class StepFunctions:
    """A training step, as functions that read their batch from tensors whose addresses never change."""

    forward_backward: Callable[[], None]  # clears the gradients, and computes new ones
    update: Callable[[], object]  # the rest of the graph, such as a fused optimiser's step
    zero_grad: Callable[[], None]
    # The last three serve to compare replays with eager steps.
    read_loss: Callable[[], float]  # of the step that has just run
    fixed_weights: Callable[[], AbstractContextManager[None]]  # inside it, `update` leaves the weights as they are
    rewind: Callable[[], None] = lambda: None  # makes the next step read the same batch again


class CudaGraphs:
    """Captures the graphs of one model, which share a stream and a memory pool."""

    def __init__(self, initial: ModelState, device: torch.device) -> None:
        """`initial` is the model's state before training, taken with `copy_tensors`."""
        # After the first capture, this holds the Python objects that the graphs point to, such as a mask that the first
        # pass cached, with the tensors' initial values. Restore it before training begins.
        self.initial = initial
        self._model, self._device = initial.model, device
        self._stream = torch.cuda.Stream()
        # No tensor made inside a graph is read after another replay, so the graphs can share memory in any order.
        self._pool = torch.cuda.graph_pool_handle()
        self._has_step = False
        self._later_bytes = 0  # the most that a graph after the first needs

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Run the block on the capture's stream, and its backward passes in this thread.

        cuBLAS keeps a workspace of up to 32 MiB for each pair of a stream and a thread that it has seen.
        """
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
            yield
        torch.cuda.synchronize()

    def make_room_for(self, work: Callable[[], object]) -> None:
        """Size the pool for a later graph of `work` too. The first capture undoes what that does to the model."""
        if not self._has_step:
            self._later_bytes = max(self._later_bytes, _bytes_needed(work))

    def capture_step(self, step: StepFunctions) -> torch.cuda.CUDAGraph:
        """Capture a training step. Call it after eager steps of the same shape, which do all that happens only once.

        The first graph is compared with eager steps from the model's initial state. That finds what no search of the
        model can: state inside a C extension, or work that only the first pass does.
        """
        first, self._has_step = not self._has_step, True

        def work() -> None:
            step.forward_backward()
            step.update()

        def reserve_and_work() -> None:
            _reserve_in_one_piece(needed)
            work()

        eager = self._run_for_comparison(work, step) if first else None
        step.zero_grad()
        step.rewind()
        with refusing_host_work(self._model):
            own_bytes = _bytes_needed(step.forward_backward)
        needed = max(own_bytes, self._later_bytes) if first else 0
        graph = self.capture(reserve_and_work)
        if eager is not None:
            self.initial = ModelState(self._model).with_values_of(self.initial)
            if difference := first_difference(self._run_for_comparison(graph.replay, step), eager, ALLOWED):
                raise CannotUse(KEY, f"a replay does not give what an eager step gives: {difference}")
        return graph

    def capture_function(self, function: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a replay of `function` for inputs like `example`. It copies the output out of the shared pool."""
        static_input, outputs = example.clone(), []
        graph = self.capture(lambda: outputs.append(function(static_input)))

        def replay(given: Tensor) -> Tensor:
            static_input.copy_(given)
            graph.replay()
            return outputs[0].clone()

        return replay

    def capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Capture `work` without any check."""
        graph = torch.cuda.CUDAGraph()
        # The pinning thread and NCCL's watchdog call CUDA meanwhile, which the default mode would forbid.
        with attribute_errors_to(KEY), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            work()
        return graph

    def require_same_state(self) -> None:
        """Check that nothing since the first capture, such as an evaluation, has changed what that graph depends on."""
        if changed := self.initial.first_change():
            raise CannotUse(KEY, f"evaluation or another batch size changes {changed}, which a graph would freeze")

    def _run_for_comparison(self, run: Callable[[], None], step: StepFunctions) -> StepResult:
        """Run a few steps with fixed weights. Otherwise the order of a gradient's sums would make later ones differ."""
        self.initial.restore()
        losses = []
        with step.fixed_weights(), same_random_numbers(self._device):
            for _ in range(COMPARED_STEPS):
                step.rewind()
                run()
                losses.append(step.read_loss())
        return StepResult.of(self._model, losses)


def _bytes_needed(work: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - held


def _reserve_in_one_piece(size: int) -> None:
    """Reserve the pool as one block. In many blocks, freeing small tensors would never make room for a large one."""
    if torch.cuda.memory_stats().get("max_split_size") == -1:  # the user has not forbidden cutting large pieces up
        torch.empty(size, dtype=torch.uint8, device="cuda")


class FlatGradients:
    """One buffer for all gradients. A graph fills it, and one all-reduce outside the graph then sums it up."""

    def __init__(self, weights: list[nn.Parameter], processes: int) -> None:
        self.weights, self.processes = weights, processes
        lengths = [-(-weight.numel() // 64) * 64 for weight in weights]  # aligned, for vectorised kernels
        self.flat = weights[0].new_zeros(sum(lengths))
        parts = zip(self.flat.split(lengths), weights, strict=True)
        self.views = [part.as_strided(weight.shape, weight.stride()) for part, weight in parts]

    def collect(self) -> None:
        """Move the gradients into the buffer, each divided so that a sum over the ranks is the mean."""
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
    """Raise `CannotUse` if the block changes the model's Python state, or as `refusing_host_inputs` does."""
    before = ModelState(model)
    with refusing_host_inputs():
        yield
    if changed := before.first_change():
        raise CannotUse(KEY, f"each pass changes {changed}, which a graph would freeze")


@contextmanager
def refusing_host_inputs() -> Iterator[None]:
    """Raise `CannotUse` if the block waits for the GPU, or reads the host's random generators, clock or files."""
    drawn = random_state()
    with warnings.catch_warnings(action="ignore"):  # "a prototype feature": what it misses fails the capture
        torch.cuda.set_sync_debug_mode("error")
    try:
        with refusing_outside_reads(KEY):
            yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        reason = "it waits for the GPU, as .item() or a branch on a tensor does"
        raise CannotUse(KEY, reason if "synchronizing" in str(error) else type_and_message(error)) from error
    finally:
        torch.cuda.set_sync_debug_mode("default")
    if random_state() != drawn:
        raise CannotUse(KEY, "each pass draws random numbers on the host, which a graph would freeze")
