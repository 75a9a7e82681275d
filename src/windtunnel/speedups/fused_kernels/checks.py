"""The warm-up's checks of train.fused_kernels. One that fails makes `auto` fall back to PyTorch's own layers.

torch.fx can misread a model's Python, and a kernel can be miscompiled on a GPU or a Triton that it has never run on.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from windtunnel.speedups.comparison import (
    StepResult,
    Tolerances,
    first_difference,
    relative_error,
    same_random_numbers,
)
from windtunnel.speedups.cudnn_benchmark import before_autotuning, without_autotuning
from windtunnel.speedups.cudnn_plans import depthwise_without_cudnn
from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.fused_kernels.state import Watch
from windtunnel.speedups.fused_kernels.switch import KEY, Fusion, Mode
from windtunnel.speedups.model_state.outside_reads import refusing_outside_reads
from windtunnel.speedups.model_state.state import ModelState
from windtunnel.speedups.muon import Muon

Forward = Callable[[], tuple[Tensor, Tensor]]  # runs the model on one fixed batch, and gives the logits and mean loss
Evaluating = Callable[[], AbstractContextManager[None]]

ALLOWED = Tolerances(forward=0.03, backward=0.35)
_LOSS_SCALE = 1024.0  # keeps fp16's gradients from underflowing


class FusionCheck:
    def __init__(self, fusion: Fusion, evaluating: Evaluating, initial: ModelState) -> None:
        """The model is in its `initial` state, and has not been traced yet."""
        self._fusion, self._evaluating, self._start = fusion, evaluating, initial
        self._device = next(fusion.model.parameters()).device

    def check_tracing(self, forward: Forward) -> None:
        """Check that the traced model computes what the plain one does. Call this first.

        A trace holds Python's values as constants, and can't see what isinstance() decides. Behind a layer that starts
        at zero, as many heads and layer scales do, a mistake shows only in that layer's gradient.
        """
        with self._without_kernels("plain"):
            plain, _ = self._run(forward)
            expected = self._gradients()
            self._start = ModelState(self._fusion.model).with_values_of(self._start)
            stream = self._fusion.state.weight_grad_stream
            with nullcontext() if stream is None else stream.leaving_out_written_weights():
                with refusing_outside_reads(KEY):
                    self._run(forward)
                with self._evaluating():
                    self._run(forward)
        if changed := self._start.first_change():
            raise CannotUse(KEY, f"running it changes {changed}, which torch.fx would freeze")
        self._start.restore()
        with self._without_kernels("references"):
            traced, _ = self._run(forward)
        if not torch.allclose(plain, traced, rtol=1e-3, atol=0, equal_nan=True):
            raise CannotUse(KEY, "its forward pass gives other logits once torch.fx has traced it")
        if difference := first_difference(self._gradients(), expected, ALLOWED):
            raise CannotUse(KEY, f"once torch.fx has traced the model, {difference}")

    def run_plainly(self, forward: Forward) -> None:
        """Run the plain model once, so that what it caches for this shape does not come from a dry run."""
        with self._without_kernels("plain"), same_random_numbers(self._device):
            forward()

    def run_kernels(self, forward: Forward, training: bool = True) -> None:
        """Run the kernels' half of `check_kernels`, for a dry run."""
        try:
            with nullcontext() if training else self._evaluating():
                self._run(forward)
        finally:
            self._fusion.finish_backward()
            self._fusion.model.zero_grad()

    def check_kernels(self, forward: Forward, training: bool = True) -> None:
        """Compare each fused layer's output, the loss, every gradient and BatchNorm's statistics with PyTorch's.

        In a deep network, rounding errors grow from layer to layer until two correct passes have unrelated gradients.
        So PyTorch's pass continues after each layer from the kernel's output, once the two have been compared.
        """
        outputs: deque[tuple[Tensor, int]] = deque()

        def record(_: nn.Module, output: Tensor) -> None:
            outputs.append((output.detach(), output._version))

        def compare(layer: nn.Module, expected: Tensor) -> None:
            actual, version = outputs.popleft()
            if actual._version != version:  # the model has changed it in place since
                return
            if (error := relative_error(actual, expected)) > ALLOWED.forward:
                modules = self._fusion.model.named_modules()
                name = next((name for name, one in modules if vars(one) is vars(layer)), type(layer).__name__)
                raise kernels_disagree(f"the output of model.{name} is off by {error:.0%}")
            expected.data.copy_(actual)

        def result(mode: AbstractContextManager[None]) -> StepResult:
            self._start.restore()
            _fill_weights_of_zeros(self._fusion.model)
            with nullcontext() if training else self._evaluating(), mode:
                _, loss = self._run(forward)
            return StepResult.of(self._fusion.model, [loss])

        actual = result(self._fusion.running("kernels", record))
        difference = first_difference(actual, result(self._without_kernels("references", compare)), ALLOWED)
        self._fusion.model.zero_grad()
        self._start.restore()
        if difference:
            raise kernels_disagree(difference)

    @contextmanager
    def _without_kernels(self, mode: Mode, watch: Watch | None = None) -> Iterator[None]:
        """Spare cuDNN its slow preparations for convolutions that the training may never give it."""
        tuning = before_autotuning() if watch is None else without_autotuning()  # the kernels' pass has not run, or has
        with self._fusion.running(mode, watch), tuning, depthwise_without_cudnn(self._fusion.model):
            yield

    def _gradients(self) -> StepResult:
        return StepResult.of(self._fusion.model, [])._replace(buffers={})

    def _run(self, forward: Forward) -> tuple[Tensor, float]:
        self._fusion.model.zero_grad()
        with same_random_numbers(self._device):
            logits, loss = forward()
            if torch.is_grad_enabled():
                (_LOSS_SCALE * loss).backward()
                self._fusion.finish_backward()
        return logits.detach(), loss.item()


@torch.no_grad()
def _fill_weights_of_zeros(model: nn.Module) -> None:
    """Many heads and scales start at zero. No gradient would pass them to check the layers before them."""
    named = model.named_parameters()
    weights: list[Tensor] = [one for name, one in named if one.requires_grad and not name.endswith("bias")]
    norms = torch.stack(torch._foreach_norm(weights)).tolist() if weights else []
    for weight in (weight for weight, norm in zip(weights, norms, strict=True) if norm == 0):
        generator = torch.Generator(weight.device).manual_seed(0)
        weight.normal_(std=0.02 if weight.dim() > 1 else 0.2, generator=generator)


def check_muon(optimizer: Muon) -> None:
    """Take one step with the kernels and one without, on random gradients for a copy of one weight of each shape."""
    for first, *_ in optimizer.by_shape.values() if optimizer.kernels else ():
        gradient, steps = torch.randn_like(first), []
        for kernels in (True, False):
            weight = nn.Parameter(first.detach().clone())
            weight.grad = gradient
            config = optimizer.config
            Muon([weight], [weight], config, first.new_tensor(config.lr), fused=True, kernels=kernels).step()
            steps.append(weight - first)
        if (error := relative_error(steps[0], steps[1], floor=1e-4 * first.norm().item())) > ALLOWED.backward:
            raise kernels_disagree(f"Muon's step is off by {error:.0%}")


def kernels_disagree(difference: str) -> CannotUse:
    return CannotUse(KEY, f"the kernels disagree with PyTorch on this GPU and Triton: {difference}")
