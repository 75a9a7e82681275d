"""Counts one process's training steps and loader waits, and groups the steps into the intervals that are timed."""

from __future__ import annotations

import threading
import time
from typing import Any

import torch

from windtunnel.workloads.script.injected.evaluation_detector import EvaluationDetector
from windtunnel.workloads.script.injected.first_batch_wait import FirstBatchWait
from windtunnel.workloads.script.injected.loss_curve import LossCurves
from windtunnel.workloads.script.injected.timeline import Interval, Timeline
from windtunnel.workloads.script.injected.uncounted import UncountedWork

# After the first steps, quick ones share a mark, which bounds the cost of marking. The marks of a long run move further
# apart, which bounds their memory.
_SINGLY_MARKED_STEPS, _MARK_SECONDS, _MARK_SHARE_OF_RUN = 32, 0.05, 1e-4
_MOST_MARKS = 100_000  # after these, an evaluation no longer gets a mark of its own
# Workers refill their queue as it is read. If they are a quarter too slow, a full one lasts for four times its length.
_HEAD_START_QUEUES = 4


class ObservedSteps:
    def __init__(self) -> None:
        self.count = self.optimizer_steps = 0
        self.timeline, self.losses = Timeline(), LossCurves()
        self.device = torch.device("cpu")
        self.device_name: str | None = None
        self.rank = 0
        self.thread = threading.get_ident()
        self.batches_by_workers: dict[int, int] = {}
        self.batches_since_setup = 0
        self.longest_wait = 0.0  # for one batch from workers
        self.evaluation_detector = EvaluationDetector()
        self.operators: dict[str, int] = {}
        self.first_at = self.last_at = 0.0  # these and the other times are `time.perf_counter()`
        self.next_mark_at = self.next_snapshot_at = self.next_probe_check_at = 0.0
        self.routine_until = 0.0  # before this, a call of `backward` needs no mark, snapshot or check
        # The interval since the last mark:
        self.marked_at, self.marked_count, self.marked_blocks = 0.0, 0, 0
        self.marked_uncounted_seconds = 0.0
        self.loader_wait = self.loader_wait_at_last_step = 0.0
        self.batches = self.workers = 0
        self.first_batch_wait = FirstBatchWait()
        self.evaluated = self.captured = self.prefetched = False

    def add_loader_call(self, seconds: float, loader: Any) -> None:
        workers = getattr(loader, "_num_workers", None)
        if threading.get_ident() == self.thread:  # a thread that prefetches does not hold up the step
            self.loader_wait += seconds
            if self.evaluated:
                self.first_batch_wait.add(seconds, loader)
        if workers is not None:
            self.batches_by_workers[workers] = self.batches_by_workers.get(workers, 0) + 1
            self.batches_since_setup += 1
        if workers:
            self.batches, self.workers = self.batches + 1, workers
            if seconds > self.longest_wait:
                self.longest_wait = seconds
            if self.batches_since_setup <= _HEAD_START_QUEUES * workers * getattr(loader, "_prefetch_factor", 0):
                self.prefetched = True

    def needs_mark(self, now: float) -> bool:
        return now >= self.next_mark_at or (self.evaluated and len(self.timeline.intervals) < _MOST_MARKS)

    def needs_mark_before_evaluation(self) -> bool:
        """Quick steps that have no mark yet must be kept apart from it. A whole short epoch may have none."""
        unmarked = self.count - self.marked_count
        if not unmarked or threading.get_ident() != self.thread or len(self.timeline.intervals) >= _MOST_MARKS:
            return False
        # A GPU's mark is of this moment, so it would also time what has followed the last step, such as a checkpoint.
        is_late = time.perf_counter() - self.last_at > 2 * (self.last_at - self.marked_at) / unmarked
        return not (is_late and self.device.type == "cuda")

    def forget_time_since_last_step(self) -> None:
        self.loader_wait, self.evaluated = self.loader_wait_at_last_step, False
        self.first_batch_wait.clear()

    def mark(self, now: float) -> None:
        prepared = self.captured or self.marked_blocks != UncountedWork.blocks
        interval = Interval(
            steps=self.count - self.marked_count,
            seconds=now - self.marked_at,
            loader_wait=self.loader_wait,
            evaluated=self.evaluated,
            prepared=prepared,
            prefetched=self.prefetched,
            batches=self.batches,
            workers=self.workers,
            epoch_start=self.first_batch_wait.seconds,
            check_seconds=UncountedWork.seconds - self.marked_uncounted_seconds,
        )
        self.timeline.mark(interval, self.device)
        self.marked_at, self.marked_count, self.marked_blocks = now, self.count, UncountedWork.blocks
        self.marked_uncounted_seconds = UncountedWork.seconds
        self.loader_wait, self.batches, self.workers = 0.0, 0, 0
        self.first_batch_wait.clear()
        if self.count == 1 and not self.evaluated:  # after `eval()`, the last loader call may have been an evaluation's
            self.first_batch_wait.may_lack_gradients = self.evaluation_detector.training_reads_without_gradients
            self.first_batch_wait.may_be_whole_pass = self.evaluation_detector.training_reads_whole_passes
        self.evaluated = self.captured = self.prefetched = False
        if prepared or self.count == 1:
            self.batches_since_setup = 0
        if self.count >= _SINGLY_MARKED_STEPS:
            self.next_mark_at = now + max(_MARK_SECONDS, _MARK_SHARE_OF_RUN * (now - self.first_at))
