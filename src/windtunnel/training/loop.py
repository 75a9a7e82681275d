"""The training loop that every variant runs."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save

from windtunnel.config.outcome import Epoch
from windtunnel.training.compilation import compilation_so_far
from windtunnel.training.evaluation import Scores
from windtunnel.training.job import Event, Outcome
from windtunnel.training.observe import observe
from windtunnel.training.precision import finite
from windtunnel.training.trainer import Trainer

Tell = Callable[[Event], None]
PROGRESS_SECONDS = 0.25


def train(trainer: Trainer, launched: float, tell: Tell, weights: Path) -> Outcome:
    """Call after the warm-up. The first rank saves the weights."""
    compiled = compilation_so_far() if trainer.config.train.compile else None
    trainer.ranks.wait()
    setup_seconds = time.monotonic() - launched
    epochs = trainer.config.train.epochs
    for number in range(1, epochs + 1):
        epoch, scores = run_epoch(trainer, number, launched, tell)
        tell(Event(epoch=epoch))
        if diverged := _diverged(epoch, number * len(trainer.shapes), last=number == epochs):
            break
    peak = trainer.peak_gpu_bytes()
    error = f"The loss stopped being finite in epoch {number}. Lower optim.lr, or set optim.clip."
    return Outcome(
        status="diverged" if diverged else "ok",
        error=error if diverged else None,
        observed=observe(trainer, epoch, compiled),
        accuracy=None if diverged else scores.accuracy,
        macro_f1=None if diverged else scores.macro_f1,
        eval_samples=scores.samples,
        optimizer_steps=number * len(trainer.shapes),
        setup_seconds=setup_seconds,
        compile_seconds=compiled.seconds if compiled else None,
        peak_gpu_bytes=peak,
        weights_sha256=None if diverged or trainer.ranks.rank else _save(trainer.model, weights),
    )


def _diverged(epoch: Epoch, steps: int, last: bool) -> bool:
    if epoch.eval_loss is None:
        return last or epoch.train_loss is None
    # A pass that overflows in fp16 spoils the epoch's mean loss, but the scaler keeps it from the weights.
    return epoch.train_loss is None and not 0 < epoch.skipped_steps < steps / 2


def run_steps(trainer: Trainer, number: int, tell: Tell) -> None:
    """An epoch's steps. Nothing here reads from the device, so the host runs ahead of it."""
    told = time.monotonic()
    for done, shape in enumerate(trainer.shapes, 1):
        trainer.run_step(shape, trainer.feed)
        if time.monotonic() - told > PROGRESS_SECONDS:
            told = time.monotonic()
            tell(Event(progress=(number - 1 + done / len(trainer.shapes)) / trainer.config.train.epochs))


def run_epoch(trainer: Trainer, number: int, launched: float, tell: Tell) -> tuple[Epoch, Scores]:
    ranks, step, update = trainer.ranks, trainer.step, trainer.update
    step.clear_totals()
    ranks.wait()
    began = time.monotonic()
    trainer.feed.start(trainer.order.epoch(number))
    run_steps(trainer, number, tell)
    ranks.wait()
    trained = time.monotonic()
    # The last score is taken in float32, so that the saved weights give it in plain PyTorch.
    scores = trainer.evaluate(mixed=number < trainer.config.train.epochs)
    ended = time.monotonic()
    loss, correct = ranks.add_up(torch.stack([step.loss, step.correct.double()])).tolist()
    samples = trainer.order.samples
    epoch = Epoch(
        epoch=number,
        samples_seen=number * samples,
        train_loss=finite(loss / samples),
        train_accuracy=correct / samples,
        eval_loss=scores.loss,
        accuracy=scores.accuracy,
        seconds=trained - began,
        eval_seconds=ended - trained,
        elapsed=ended - launched,
        lr=update.rate.item(),
        loss_scale=update.loss_scale().item() if update.scaler.is_enabled() else None,
        skipped_steps=number * len(trainer.shapes) - int(update.taken),
    )
    return epoch, scores


def _save(model: torch.nn.Module, path: Path) -> str:
    # Copies, because safetensors refuses tied and channels_last tensors.
    state = model.state_dict().items()
    content = save({name: value.cpu().clone(memory_format=torch.contiguous_format) for name, value in state})
    path.write_bytes(content)
    return hashlib.sha256(content).hexdigest()
