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
from windtunnel.speedups.fused_kernels.dry_run import Convolutions, compile_for
from windtunnel.speedups.muon import Muon
from windtunnel.system.errors import WindtunnelError
from windtunnel.workloads.classifier.data.loading.order import StepShape
from windtunnel.workloads.classifier.training.evaluation import evaluating
from windtunnel.workloads.classifier.training.warm_up_record import Case, WarmUpRecord

if TYPE_CHECKING:
    from windtunnel.workloads.classifier.training.trainer import Trainer


def warm_up_fusion(trainer: "Trainer", shapes: list[StepShape], earlier: WarmUpRecord | None = None) -> WarmUpRecord:
    """Cover each batch size and resolution, as Triton recompiles for some. Return the record for later launches."""
    cases: list[Case] = [*dict.fromkeys((size, shape.side) for shape in shapes for size in shape.sizes)]
    if earlier is not None and earlier.checked.issuperset(cases):
        return earlier
    found = _compile_and_check(trainer, cases)
    return WarmUpRecord(
        tuned=tuple(call.plain() for call in found.tuned),
        untuned=tuple(call.plain() for call in found.untuned),
        checked=frozenset(() if _must_always_check(trainer) else cases),
    )


def _must_always_check(trainer: "Trainer") -> bool:
    """A user's code may act differently for another seed. And the checks' passes prepare some models for training."""
    fusion = trainer.objective.fusion
    assert fusion is not None
    if trainer.job.has_users_code or trainer.config.train.compile:
        return True
    stream = fusion.state.weight_grad_stream
    return (stream is not None and stream.has_left_out) or trainer.initial_state.first_change() is not None


def _compile_and_check(trainer: "Trainer", cases: list[Case]) -> Convolutions:
    """Only the usual batch size is autotuned."""
    objective, optimizer, usual = trainer.objective, trainer.update.optimizer, trainer.shapes[0].sizes[0]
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
    found = Convolutions([], [])
    if trainer.ranks.on_gpu:
        for size, side in cases:
            if (size, side) != (usual, None):
                in_training(check.run_plainly, size, side)
        found = compile_for(passes(check.run_kernels), trainer.ranks.device, trainer.threads)
    for run in passes(check.check_kernels):
        run()
    return found
