"""The training loop that every variant runs: timed epochs, an evaluation after each, and the trial's `Outcome`.

It knows no switch. `Trainer` has applied them all, and offers one `run_step`.
"""

import hashlib
import os
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save

from windtunnel.config.outcome import Epoch, Observed
from windtunnel.launch.job import Event
from windtunnel.speedups.precision import finite
from windtunnel.workloads.classifier.data.loading.order import Passes
from windtunnel.workloads.classifier.job import Outcome
from windtunnel.workloads.classifier.models.weights_metadata import WeightsMetadata
from windtunnel.workloads.classifier.training.checkpointer import Checkpointer
from windtunnel.workloads.classifier.training.evaluation import EvalResult
from windtunnel.workloads.classifier.training.python_state import with_python_state
from windtunnel.workloads.classifier.training.switch_evidence import switch_evidence
from windtunnel.workloads.classifier.training.trainer import Trainer
from windtunnel.workloads.classifier.training.tta import Views

_NOT_IN_STATE_DICT = (
    "Training changed state that the model keeps outside its state dict, so `load_state_dict` alone may not give the "
    "trained model. Keep that state in a buffer."
)


def train(trainer: Trainer, checkpointer: Checkpointer, weights: Path, stop_after_epochs: int | None = None) -> Outcome:
    """Train after the warm-up, and save the first rank's weights. Stopping early does not change the schedule."""
    checkpointer.begin()
    progress, epochs = checkpointer.progress, trainer.config.train.epochs
    for number in range(len(progress.epochs) + 1, (stop_after_epochs or epochs) + 1):
        epoch, result = run_epoch(trainer, number, checkpointer)
        progress.epochs.append(epoch)
        progress.steps, progress.seconds = 0, 0.0
        trainer.step.clear_totals()
        checkpointer.report(Event(epoch=epoch))
        if diverged := _diverged(epoch, number * len(trainer.shapes), last=number == epochs):
            break
    peaks = trainer.peak_gpu_bytes_by_device()
    error = f"The loss stopped being finite in epoch {number}. Lower optim.lr, or set optim.clip."
    return Outcome(
        status="diverged" if diverged else "ok",
        error=error if diverged else None,
        observed=_observe(trainer, epoch),
        accuracy=None if diverged else result.accuracy,
        macro_f1=None if diverged else result.macro_f1,
        balanced_accuracy=None if diverged else result.balanced_accuracy,
        single_view_accuracy=None if diverged else result.single_view_accuracy,
        confusion=None if diverged else trainer.evaluate.confusion(result, trainer.info.classes),
        chance=result.chance,
        eval_classes=result.classes,
        eval_samples=result.samples,
        optimizer_steps=number * len(trainer.shapes),
        setup_seconds=progress.setup_seconds,
        compile_seconds=trainer.compilation.seconds if trainer.compilation else None,
        checkpoint_seconds=progress.checkpoint_seconds,
        peak_gpu_bytes=max(peaks, default=None),
        peak_gpu_bytes_by_device=peaks,
        weights_sha256=None if diverged or trainer.ranks.rank else _save(trainer, weights, checkpointer),
    )


def _observe(trainer: Trainer, last: Epoch) -> Observed:
    """Read back what really ran, which may differ from what the config asked for."""
    ranks, data_parallel = trainer.ranks, trainer.objective.data_parallel
    return Observed(
        **switch_evidence(trainer).model_dump(),
        device=torch.cuda.get_device_name() if ranks.on_gpu else "cpu",
        processes=ranks.processes,
        backend=ranks.backend,
        threads=torch.get_num_threads(),
        parameters=sum(weight.numel() for weight in trainer.model.parameters()),
        effective_batch=trainer.shapes[0].samples,
        passes=last.epoch * sum(len(shape.sizes) for shape in trainer.shapes),
        skipped_steps=last.skipped_steps,
        amp=trainer.evaluate.amp_diagnostics(),
        nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        data_parallel=len(data_parallel.device_ids) if data_parallel else 0,
        muon_weights=len(trainer.update.muon_weights),
    )


def _diverged(epoch: Epoch, steps: int, last: bool) -> bool:
    if epoch.eval_loss is None:
        return last or epoch.train_loss is None
    # A pass that overflows in fp16 spoils the epoch's mean loss, but the scaler keeps it from the weights.
    return epoch.train_loss is None and not 0 < epoch.skipped_steps < steps / 2


def run_steps(trainer: Trainer, number: int, checkpointer: Checkpointer) -> None:
    """Run the rest of an epoch's steps. Only a checkpoint reads from the device, so the host runs ahead of it."""
    for shape in trainer.shapes_in(number)[checkpointer.progress.steps :]:
        checkpointer.before_step()
        trainer.run_step(shape, trainer.feed)
        checkpointer.progress.steps += 1


def train_epoch(trainer: Trainer, number: int, checkpointer: Checkpointer) -> None:
    trainer.feed.start(_passes_left(trainer, number, checkpointer.progress.steps))
    trainer.step.table.start(number, checkpointer.progress.steps)
    run_steps(trainer, number, checkpointer)
    if number < trainer.config.train.epochs:
        trainer.passes_in(number + 1)  # drawn while the device still works


def run_epoch(trainer: Trainer, number: int, checkpointer: Checkpointer) -> tuple[Epoch, EvalResult]:
    ranks, step, update = trainer.ranks, trainer.step, trainer.update
    checkpointer.clock.start()
    train_epoch(trainer, number, checkpointer)
    checkpointer.progress.seconds += checkpointer.clock.stop()
    trained = time.monotonic()
    result = _evaluate(trainer, number == trainer.config.train.epochs, checkpointer)
    eval_seconds, elapsed = time.monotonic() - trained, checkpointer.clock.elapsed
    loss, correct = ranks.add_up(torch.stack([step.loss, step.correct.double()])).tolist()
    samples = trainer.order.samples
    epoch = Epoch(
        epoch=number,
        samples_seen=number * samples,
        train_loss=finite(loss / samples),
        train_accuracy=correct / samples,
        eval_loss=result.loss,
        accuracy=result.accuracy,
        seconds=checkpointer.progress.seconds,
        eval_seconds=eval_seconds,
        elapsed=elapsed,
        lr=update.lr.item(),
        loss_scale=update.loss_scale().item() if update.scaler.is_enabled() else None,
        skipped_steps=number * len(trainer.shapes) - int(update.steps_taken),
    )
    return epoch, result


def _evaluate(trainer: Trainer, last: bool, checkpointer: Checkpointer) -> EvalResult:
    """Evaluate after an epoch. The last time is in float32, so that plain PyTorch gives the same result."""
    ema, views = trainer.update.ema, Views(trainer.config.data.test_views, trainer.config.data.view_share)
    evaluate = partial(trainer.evaluate, heartbeat=lambda: checkpointer.report(Event()))
    if not last:
        with nullcontext() if ema is None else ema.in_model():
            return evaluate(mixed=True)
    if ema is not None:
        ema.put_in_model()
    plain = evaluate(mixed=False)
    if views.number == 1:
        return plain
    return evaluate(mixed=True, views=views)._replace(single_view_accuracy=plain.accuracy)


def _passes_left(trainer: Trainer, number: int, steps_done: int) -> Passes:
    passes = trainer.passes_in(number)
    done = sum(len(shape.sizes) for shape in trainer.shapes[:steps_done])
    return Passes(passes.rows[sum(passes.sizes[:done]) :], passes.sizes[done:])


def _save(trainer: Trainer, path: Path, checkpointer: Checkpointer) -> str:
    data, info = trainer.config.data, trainer.info
    size, mean, std = data.image_size or info.size, data.mean or info.mean, data.std or info.std
    note = with_python_state(
        WeightsMetadata(stem=trainer.config.model.stem, size=size, mean=mean, std=std), trainer.as_built
    )
    if note.python_state or note.unsaved_state:
        checkpointer.report(Event(notice=_NOT_IN_STATE_DICT))
    # Copies, because safetensors refuses tied and channels_last tensors.
    state = trainer.model.state_dict().items()
    tensors = {name: value.cpu().clone(memory_format=torch.contiguous_format) for name, value in state}
    content = save(tensors, note.metadata())
    path.write_bytes(content)
    return hashlib.sha256(content).hexdigest()
