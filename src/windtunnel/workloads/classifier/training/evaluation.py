"""Evaluates the model on every test image exactly once, whatever the number of ranks."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from windtunnel.config.outcome import AmpDiagnostics, Confusion
from windtunnel.launch.ranks import Ranks
from windtunnel.speedups.cuda_graph import CudaGraphs, refusing_host_work
from windtunnel.speedups.cudnn_benchmark import without_autotuning
from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.precision import finite, quantisation_error, watching_dtypes
from windtunnel.workloads.classifier.data.loading.augment import IGNORED, Batch
from windtunnel.workloads.classifier.data.loading.feeds import Feed
from windtunnel.workloads.classifier.data.loading.order import Passes
from windtunnel.workloads.classifier.models.modes import evaluation_mode
from windtunnel.workloads.classifier.training.objective import Objective
from windtunnel.workloads.classifier.training.tta import ONE_VIEW, Views, augmented_views, least_confident

LabelledLogits = tuple[torch.Tensor, torch.Tensor]  # logits, with their labels


class EvalResult(NamedTuple):
    loss: float | None
    accuracy: float
    macro_f1: float
    balanced_accuracy: float  # the mean recall of the classes that have images
    samples: int
    classes: int  # those that have images
    chance: float  # the accuracy of always predicting the commonest class
    cells: torch.Tensor  # of this rank's images: the true class times the number of classes, plus the predicted one
    single_view_accuracy: float | None = None  # without test-time augmentation, if the others are with it


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    with evaluation_mode(model), torch.no_grad(), without_autotuning():
        yield


class Evaluation:
    """Runs the uncompiled model, and no collective until the end."""

    def __init__(self, objective: Objective, feed: Feed, passes: Passes, classes: int, ranks: Ranks) -> None:
        self.objective, self.feed, self.passes = objective, feed, passes
        self.classes, self.ranks = classes, ranks
        self.replays: dict[bool, Callable[[torch.Tensor], torch.Tensor]] = {}  # by `mixed`

    def __call__(
        self, mixed: bool, views: Views = ONE_VIEW, heartbeat: Callable[[], None] = lambda: None
    ) -> EvalResult:
        # Each rank has its own BatchNorm statistics. The first rank's are saved, so they are the ones scored.
        self.ranks.copy_from_first(self.objective.buffers())
        with evaluating(self.objective):
            batches = self._batches(self.passes, heartbeat)
            labelled: Iterable[LabelledLogits] = ((self._logits(images, mixed), labels) for images, labels in batches)
            if views.number > 1:
                labelled = [self._with_tta(labelled, mixed, views, heartbeat)]
            results = [(*self.objective.loss_and_predictions(logits, labels), labels) for logits, labels in labelled]
        losses, predicted, actual = zip(*results, strict=True)
        return self._metrics(torch.stack(losses).double().sum(), torch.cat(predicted), torch.cat(actual))

    def confusion(self, result: EvalResult, names: tuple[str, ...]) -> Confusion:
        """Count all the ranks' predictions. Only those travel, as a dense matrix grows with the classes squared."""
        cells, counts = torch.cat(self.ranks.gather(result.cells)).unique(return_counts=True)
        rows: list[dict[int, int]] = [{} for _ in names]
        for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
            actual, predicted = divmod(cell, self.classes)
            rows[actual][predicted] = count
        return Confusion(classes=names, counts=tuple(rows))

    def warm_up(self) -> tuple[str, ...]:
        """Run one batch in each precision, and return the dtypes that the layers computed in."""
        batch = self._first_batch()
        with evaluating(self.objective):
            self.objective.detect_probabilities(batch.images, mixed=False)  # which also warms up the last evaluation
            with watching_dtypes(self.objective) as seen:  # through hooks, which the fused kernels would not call
                logits = self.objective.plain_outputs(batch.images)
            if self.objective.fusion is not None:
                self.objective.fusion.trace_evaluation_again()
                logits = self.objective.logits(batch.images, mixed=True)
            self._metrics(*self.objective.loss_and_predictions(logits, batch.labels), batch.labels)
        return tuple(sorted(seen))

    def run_in_float32(self) -> None:
        """Run one batch as the last evaluation does, which can need more memory than a step in half precision."""
        if self.objective.half_dtype is not None:
            images = self._first_batch().images
            with evaluating(self.objective):
                self.objective.plain_outputs(images, mixed=False)

    def capture(self, graphs: CudaGraphs) -> None:
        """Capture CUDA graphs after `warm_up`. A model that works on the host during evaluation stays eager there."""
        images = self._first_batch().images
        # The final float32 evaluation too, which would otherwise need memory beside the steps'.
        for mixed in (True, False):
            forward = partial(self.objective.logits, mixed=mixed)
            with evaluating(self.objective):
                try:
                    with refusing_host_work(self.objective.model):
                        forward(images)
                except CannotUse:
                    return
            with evaluating(self.objective):  # anew, so that the graph fills the layers' caches itself
                self.replays[mixed] = graphs.capture_function(forward, images)

    def amp_diagnostics(self) -> AmpDiagnostics | None:
        if self.objective.half_dtype is None:
            return None
        batch = self._first_batch()
        with evaluating(self.objective):
            full, mixed = (self.objective.eager(*batch, mixed=choice)[0] for choice in (False, True))
        return AmpDiagnostics(
            quantisation_error=quantisation_error(self.objective, self.objective.half_dtype),
            loss_ratio=finite((full / mixed).item()),
        )

    def _logits(self, images: torch.Tensor, mixed: bool) -> torch.Tensor:
        return self.replays[mixed](images) if mixed in self.replays else self.objective.logits(images, mixed)

    def _batches(self, passes: Passes, heartbeat: Callable[[], None]) -> Iterator[Batch]:
        self.feed.start(passes)
        told = time.monotonic()
        for size in passes.sizes:
            if time.monotonic() - told > 1:
                told = time.monotonic()
                heartbeat()
            yield self.feed.next(size)

    def _with_tta(
        self, labelled: Iterable[LabelledLogits], mixed: bool, views: Views, heartbeat: Callable[[], None]
    ) -> LabelledLogits:
        logits, labels = map(torch.cat, zip(*labelled, strict=True))
        logits, size = logits.float(), self.passes.sizes[0]
        chosen = least_confident(logits, labels != IGNORED, views.share, self.ranks)
        if not (count := -(-len(chosen) // size)):
            return logits, labels
        rows = self.passes.rows[np.resize(chosen.cpu().numpy(), count * size)]  # full passes, which cuDNN knows
        further = []
        for images, _ in self._batches(Passes(rows, (size,) * count), heartbeat):
            each = augmented_views(images, views.number)
            weighted = [weight * self._logits(view, mixed).float() for view, weight in each]
            further.append(torch.stack(weighted).sum(0))
        logits[chosen] = (logits[chosen] + torch.cat(further)[: len(chosen)]) / views.total_weight
        return logits, labels

    def _first_batch(self) -> Batch:
        size = self.passes.sizes[0]
        self.feed.start(Passes(self.passes.rows[:size], (size,)))
        return self.feed.next(size)

    def _metrics(self, loss: torch.Tensor, predicted: torch.Tensor, actual: torch.Tensor) -> EvalResult:
        predicted, actual = predicted.cpu(), actual.cpu()
        predicted, actual = predicted[actual != IGNORED], actual[actual != IGNORED]
        counts = [part.bincount(minlength=self.classes) for part in (actual[predicted == actual], predicted, actual)]
        totals = torch.cat([loss.cpu().double().view(1), *(count.double() for count in counts)])
        totals = self.ranks.add_up(totals.to(self.ranks.device)).cpu()
        hits, predictions, present = totals[1:].view(3, -1)
        samples = int(present.sum())
        f1 = (2 * hits / (predictions + present))[predictions + present > 0].mean()
        recalls = (hits / present)[present > 0]
        return EvalResult(
            loss=finite(totals[0].item() / samples),
            accuracy=int(hits.sum()) / samples,
            macro_f1=f1.item(),
            balanced_accuracy=recalls.mean().item(),
            samples=samples,
            classes=len(recalls),
            chance=int(present.max()) / samples,
            cells=actual * self.classes + predicted,
        )
