"""The warm-up of train.fused_kernels: it compiles the kernels, and compares them with PyTorch's layers."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import functional

from windtunnel.speedups.cudnn_benchmark import without_autotuning
from windtunnel.speedups.errors import attribute_errors_to
from windtunnel.speedups.fused_kernels.checks import FusionCheck, check_muon
from windtunnel.speedups.fused_kernels.dry_run import compile_for
from windtunnel.speedups.muon import Muon
from windtunnel.system.errors import WindtunnelError
from windtunnel.workloads.classifier.data.loading.order import StepShape
from windtunnel.workloads.classifier.training.evaluation import evaluating

if TYPE_CHECKING:
    from windtunnel.workloads.classifier.training.trainer import Trainer


def warm_up_fusion(trainer: "Trainer", shapes: list[StepShape]) -> None:
    """Cover each batch size and resolution, as Triton recompiles for some. Only the usual batch size is autotuned."""
    objective, optimizer, usual = trainer.objective, trainer.update.optimizer, trainer.shapes[0].sizes[0]
    cases = dict.fromkeys((size, shape.side) for shape in shapes for size in shape.sizes)
    batches = {size: trainer.one_batch(size) for size in dict.fromkeys(size for size, _ in cases)}

    def forward(size: int = usual, side: int | None = None) -> tuple[Tensor, Tensor]:
        images, labels = batches[size]
        logits = objective.logits(images.clone(), mixed=True, side=side)
        smoothing = trainer.config.optim.label_smoothing
        return logits, functional.cross_entropy(logits.float(), labels, label_smoothing=smoothing)

    def in_training(run: Callable[..., None], size: int, side: int | None) -> None:
        suspect = attribute_errors_to("data.early_sizes", unless=WindtunnelError) if side else nullcontext()
        with nullcontext() if size == usual else without_autotuning(), suspect:
            run(partial(forward, size, side))

    def passes(run: Callable[..., None]) -> Iterator[Callable[[], None]]:
        yield from (partial(in_training, run, size, side) for size, side in cases)
        yield partial(run, forward, training=False)
        if isinstance(optimizer, Muon):
            yield partial(check_muon, optimizer)

    assert objective.fusion is not None
    check = FusionCheck(objective.fusion, partial(evaluating, objective), trainer.initial_state)
    check.check_tracing(forward)
    if trainer.ranks.on_gpu:
        for size, side in cases:
            if (size, side) != (usual, None):
                in_training(check.run_plainly, size, side)
        compile_for(passes(check.run_kernels), trainer.ranks.device, trainer.threads)
    for run in passes(check.check_kernels):
        run()
