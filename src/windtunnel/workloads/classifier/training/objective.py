"""The forward pass, with the precision, resizing and the other switches applied to a plain model from outside."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.nn import functional

from windtunnel.config.resolved import Config
from windtunnel.speedups.activations import ActivationOffload, GradientCheckpointing
from windtunnel.speedups.compile import compile_for_fixed_shapes
from windtunnel.speedups.cudnn_plans import depthwise_without_cudnn
from windtunnel.speedups.data_parallel import data_parallel
from windtunnel.speedups.precision import HALF_DTYPES, autocast
from windtunnel.workloads.classifier.data.loading.augment import IGNORED
from windtunnel.workloads.classifier.models.outputs import gives_probabilities, log_probabilities
from windtunnel.workloads.classifier.training.criterion import Criterion
from windtunnel.workloads.classifier.training.mixing import Partners

if TYPE_CHECKING:
    from windtunnel.speedups.compiled_blocks import CompiledBlocks
    from windtunnel.speedups.fused_kernels.switch import Fusion


class Objective(nn.Module):
    """Takes images and labels, and returns the summed loss and the predictions. As a module, DDP can wrap it."""

    def __init__(self, model: nn.Module, config: Config, usual_size: int, criterion: Criterion) -> None:
        super().__init__()
        self.model, self.usual_size = model, usual_size
        self.half_dtype = HALF_DTYPES.get(config.train.amp)
        self.image_size, self.criterion = config.data.image_size, criterion
        on_gpu, activations = config.launch.device == "cuda", config.train.activations
        self.checkpointing = GradientCheckpointing(model) if activations == "recompute" else None
        self.offload = ActivationOffload(model) if activations == "offload" and on_gpu else None
        gpus = config.launch.data_parallel if on_gpu else 0
        self.data_parallel = data_parallel(model, gpus, self.half_dtype) if gpus else None
        self.gives_probabilities = {True: False, False: False}  # by `training`: many models add softmax in evaluation
        self.compiled: Callable[..., tuple[Tensor, Tensor]] | None = None
        if config.train.compile and not config.train.fused_kernels:
            self.compiled = compile_for_fixed_shapes(self.eager)
        self.compiled_blocks: CompiledBlocks | None = None  # beside the kernels, once `compile_blocks` has run
        self.fusion: Fusion | None = None
        if config.train.fused_kernels:
            from windtunnel.speedups.fused_kernels import switch

            # Without a graph, DDP may need the gradients, and a second stream would only cost the host time.
            self.fusion = switch.Fusion(model, self.half_dtype if config.train.cuda_graph else None)

    def forward(
        self, images: Tensor, labels: Tensor, side: int | None = None, partners: Partners | None = None
    ) -> tuple[Tensor, Tensor]:
        # An epoch's short last batch is not worth a second compilation.
        if self.compiled is not None and len(labels) == self.usual_size:
            return self.compiled(images, labels, side=side, partners=partners)
        with self.offloading():
            logits = self.logits(images, True, side, compiled=len(labels) == self.usual_size)
            return self._without_padding(logits, labels, partners)

    def compile_blocks(self, like: Tensor) -> None:
        """Choose the blocks that torch.compile takes from the kernels, after a training pass with them has run."""
        from windtunnel.speedups.compiled_blocks import CompiledBlocks

        self.compiled_blocks = CompiledBlocks(self.model)
        self.compiled_blocks.choose(lambda: self.logits(like.clone(), mixed=True, compiled=True))

    def offloading(self) -> AbstractContextManager[None]:
        return self.offload() if self.offload else nullcontext()

    def eager(
        self,
        images: Tensor,
        labels: Tensor,
        mixed: bool = True,
        side: int | None = None,
        partners: Partners | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self._without_padding(self.logits(images, mixed, side), labels, partners)

    def _without_padding(self, logits: Tensor, labels: Tensor, partners: Partners | None) -> tuple[Tensor, Tensor]:
        """Images beyond the last label are padding."""
        if len(labels) < len(logits):
            logits = logits[: len(labels)]
        return self.loss_and_predictions(logits, labels, partners)

    def logits(self, images: Tensor, mixed: bool, side: int | None = None, compiled: bool = False) -> Tensor:
        """Return the logits. Where the model gives probabilities, their logarithms serve as logits."""
        images = resized(images, side or self.image_size)
        kernels = self.fusion.applied() if self.fusion and mixed else self.without_kernels()
        blocks = self.compiled_blocks.applied() if self.compiled_blocks and compiled else nullcontext()
        with autocast(images.device, self.half_dtype, mixed), kernels, blocks:
            outputs = self._outputs(images)
        return log_probabilities(outputs) if self.gives_probabilities[self.training] else outputs

    def detect_probabilities(self, like: Tensor, mixed: bool = True) -> None:
        """Find out whether the model ends in a softmax, by running it. The warm-up calls this once in each mode."""
        found = gives_probabilities(partial(self.plain_outputs, mixed=mixed), resized(like, self.image_size))
        self.gives_probabilities[self.training] = found

    def plain_outputs(self, images: Tensor, mixed: bool = True) -> Tensor:
        """Run the model's own Python, with no trace, kernel or compiled code."""
        with autocast(images.device, self.half_dtype, mixed), self.offloading(), self.without_kernels():
            return self._outputs(resized(images, self.image_size))

    def without_kernels(self) -> AbstractContextManager[object]:
        """The context for the few passes that a run with the fused kernels makes through PyTorch's own layers."""
        return depthwise_without_cudnn(self.model) if self.fusion else nullcontext()

    def finish_backward(self) -> None:
        if self.fusion is not None:
            self.fusion.finish_backward()

    def _outputs(self, images: Tensor) -> Tensor:
        return self.data_parallel(images) if self.data_parallel is not None and self.training else self.model(images)

    def loss_and_predictions(
        self, logits: Tensor, labels: Tensor, partners: Partners | None = None
    ) -> tuple[Tensor, Tensor]:
        if self.training:
            loss = self.criterion(logits.float(), labels, partners)
        else:  # always plain cross-entropy, so that variants' evaluation losses compare
            loss = functional.cross_entropy(logits.float(), labels, reduction="sum", ignore_index=IGNORED)
        return loss, logits.argmax(1)


def resized(images: Tensor, side: int | None) -> Tensor:
    if side is None or side == images.shape[-1]:
        return images
    return functional.interpolate(images, side, mode="bilinear", antialias=side < images.shape[-1])
