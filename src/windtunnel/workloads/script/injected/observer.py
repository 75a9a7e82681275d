"""Keeps the record of one process: its steps, their times, its losses and its memory.

`hooks` calls the observer from inside the script, so no method that it calls may raise or wait for the GPU. A step is
a backward pass. The observation is written at the first step, now and then while the script runs, and at its exit.
"""

from __future__ import annotations

import multiprocessing.util
import os
import resource
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import get_worker_info

from windtunnel.speedups.outside_dynamo import never_compiled
from windtunnel.workloads.script.injected import probe
from windtunnel.workloads.script.injected.loader_timer import LoaderTimer
from windtunnel.workloads.script.injected.observed_steps import ObservedSteps
from windtunnel.workloads.script.injected.profiler import StepTracer
from windtunnel.workloads.script.injected.protocol import Instructions, Observation, RunFolder, SwitchResult
from windtunnel.workloads.script.injected.timeline import evaluation_is_a_pause, steady_and_pauses, steady_timing
from windtunnel.workloads.script.injected.uncounted import UncountedWork

_GPU_PATIENCE = 5.0  # seconds that the last observation waits for the GPU to finish
# Beside `backward`, calls of `torch.autograd.grad` are parts of a step, such as a gradient penalty, unless this many
# come in a row.
_MOST_GRADS_IN_A_STEP = 100
_TORCH = os.path.dirname(torch.__file__) + os.sep  # noqa: PTH120
_INJECTED = os.path.dirname(__file__) + os.sep  # noqa: PTH120
_graph_task, _dispatch_modes = torch._C._current_graph_task_id, torch._C._len_torch_dispatch_stack


class Observer:
    def __init__(self, instructions: Instructions, folder: RunFolder, launched_at: float) -> None:
        self.describe_seeding: Callable[[], str | None] = lambda: None
        self.switch_results: Callable[[], list[SwitchResult]] = list
        self._instructions, self._folder = instructions, folder
        self._is_probe = instructions.is_probe
        self._launched_at = time.perf_counter() - (time.time() - launched_at)
        self._steps = ObservedSteps()
        self._discarded: list[ObservedSteps] = []
        self._lock = threading.RLock()
        self._problems: list[str] = []
        self._observing, self._finished, self._forked = True, False, False
        self._grads_since_backward: int | None = None  # None until the first `backward`
        self._scaled_loss: tuple[weakref.ref[torch.Tensor], torch.Tensor] | None = None
        self._capturing: Any = None
        self._passes_by_graph: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._peak_gpu_bytes: int | None = None
        self._tracer: StepTracer | None = None
        self._loader_timer = LoaderTimer() if instructions.profile else None
        self._loader_seconds: float | None = None

    @contextmanager
    def reporting(self, consequence: str) -> Iterator[None]:
        """Turn an error in the block into a problem in the observation, so that it never reaches the script."""
        try:
            yield
        except Exception as error:
            self._report(consequence, error)

    def _report(self, consequence: str, error: Exception) -> None:
        if not any(problem.startswith(consequence) for problem in self._problems):
            self._problems.append(f"{consequence}: {error!r}")

    # The life of the process

    def begin(self) -> None:
        self._write(complete=True)
        self._watch_for_end_of_probe()

    def after_fork(self) -> None:
        # The parent's record stays alive, because freeing its CUDA events and pinned memory would crash a child.
        self._discarded.append(self._steps)
        self._steps, self._lock, self._tracer = ObservedSteps(), threading.RLock(), None
        self._finished, self._forked = False, True
        self._watch_for_end_of_probe()

    def at_exit(self) -> None:
        if self._is_probe and self._folder.stop.exists():  # a rank that lost its peers has not failed
            probe.end(self._folder, self._finish_probe)
        self._finish(stopped=False)

    @never_compiled
    def before_hard_exit(self, *_: Any) -> None:
        """`os._exit` runs no `atexit` functions, and scripts call it to get past a thread that would hang."""
        self._finish(stopped=False)

    def _watch_for_end_of_probe(self) -> None:
        if self._is_probe:
            # This thread can't wait for the GPU, which may be stuck in a collective with the rank that has stopped.
            probe.watch_for_end(self._folder, lambda: self._finish(stopped=True, patience=0.0))

    def _finish_probe(self) -> None:
        self._finish(stopped=True)

    def _finish(self, stopped: bool, patience: float = _GPU_PATIENCE) -> None:
        with self._lock:
            if self._finished or (self._forked and not self._steps.count):
                return
            self._finished = True
            with self.reporting("The last steps could not be timed"):
                if self._tracer is not None:
                    self._tracer.finish()
                elif patience and self._steps.count > self._steps.marked_count and self._steps.device.type != "cuda":
                    self._mark_last_step()
                self._steps.timeline.read_finished(patience)
            self._write(complete=True, stopped=stopped)

    # What the hooks report

    @never_compiled
    def backward_ended(self, outputs: Any, accumulates: bool) -> None:
        if not self._observing:
            return
        try:
            # Most steps are only counted, as each further call would slow a launch-bound script.
            steps, now = self._steps, time.perf_counter()
            is_routine = now < steps.routine_until and steps.count + 1 < steps.losses.next_step and not steps.evaluated
            if is_routine and accumulates and not (UncountedWork.depth or _dispatch_modes()) and _graph_task() == -1:
                steps.count += 1
                steps.last_at, steps.loader_wait_at_last_step, self._grads_since_backward = now, steps.loader_wait, 0
                return
            if not self._is_the_scripts_own() or not self._is_a_step(accumulates):
                return
            if self._capturing is not None:
                self._passes_by_graph[self._capturing] = self._passes_by_graph.get(self._capturing, 0) + 1
            elif outputs and isinstance(outputs[0], torch.Tensor):
                self._step(outputs[0].device, outputs[0])
            else:
                self._step(self._steps.device, None)
        except Exception as error:
            self._give_up(error)

    @never_compiled
    def graph_replayed(self, _: None, graph: Any) -> None:
        """If the script captured backward passes in this graph, the replay has run them."""
        try:
            passes = self._passes_by_graph.get(graph, 0)
            if passes and self._observing and self._is_the_scripts_own():
                self._steps.count += passes - 1 if self._steps.count else 0
                self._step(torch.device("cuda", torch.cuda.current_device()), None)
        except Exception as error:
            self._give_up(error)

    @never_compiled
    def capture_began(self, _: None, graph: Any, *_options: Any) -> None:
        self._capturing, self._steps.routine_until = graph, 0.0

    @never_compiled
    def capture_ended(self, *_: Any) -> None:
        self._capturing, self._steps.captured = None, True

    @never_compiled
    def optimizer_stepped(self) -> None:
        if not UncountedWork.depth:
            self._steps.optimizer_steps += 1

    @never_compiled
    def loader_returned(self, seconds: float, loader: Any, ended: bool) -> None:
        """`loader` is a DataLoader that has started an epoch, or its iterator that has given a batch or has `ended`."""
        steps = self._steps
        steps.add_loader_call(seconds, loader)
        is_evaluation = not UncountedWork.depth and steps.evaluation_detector.add(loader, ended, steps.count)
        if is_evaluation and threading.get_ident() == steps.thread:
            self._evaluation_began()
        if self._loader_timer is not None:
            is_traced = self._tracer is not None and threading.get_ident() == steps.thread
            self._loader_timer.add_call(
                seconds, loader, steps.count if is_traced and not (ended or steps.evaluated) else None
            )

    @never_compiled
    def loader_called_without_gradients(self) -> None:
        steps = self._steps
        is_evaluation = steps.count and not steps.evaluation_detector.training_reads_without_gradients
        if is_evaluation and threading.get_ident() == steps.thread:
            self._evaluation_began()

    @never_compiled
    def mode_set(self, _module: Any = None, training: Any = True, *_: Any) -> None:
        if training is False:
            self._evaluation_began()

    @never_compiled
    def loss_scaled(self, scaled: Any, _scaler: Any, loss: Any, *_: Any) -> None:
        if type(scaled) is torch.Tensor and scaled is not loss and scaled.numel() == 1:
            self._scaled_loss = weakref.ref(scaled), loss.detach()

    @never_compiled
    def note_peak_memory(self, *_: Any) -> None:
        with self.reporting("GPU memory could not be read"):
            if torch.cuda.is_initialized():
                peaks = [torch.cuda.max_memory_allocated(index) for index in range(torch.cuda.device_count())]
                self._peak_gpu_bytes = max(self._peak_gpu_bytes or 0, *peaks)

    # Steps

    def _give_up(self, error: Exception) -> None:
        self._observing = False
        self._report("Observing stopped early", error)

    def _is_the_scripts_own(self) -> bool:
        """A pass is not if a switch runs it, if it is nested in another, or if torch.compile traces it."""
        if UncountedWork.depth or _graph_task() != -1 or get_worker_info() is not None:
            return False
        if not _dispatch_modes():  # far quicker than the next line
            return True
        return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None

    def _is_a_step(self, accumulates: bool) -> bool:
        if not accumulates:
            if self._grads_since_backward is None:
                return True
            self._grads_since_backward += 1
            return self._grads_since_backward > _MOST_GRADS_IN_A_STEP
        if self._grads_since_backward is None and 0 < self._steps.count <= _MOST_GRADS_IN_A_STEP:
            self._discarded.append(self._steps)  # those calls of `grad` were parts of this step
            self._steps = ObservedSteps()
        self._grads_since_backward = 0
        return True

    def _step(self, device: torch.device, loss: torch.Tensor | None) -> None:
        steps = self._steps
        if self._tracer is not None:
            steps.count += 1
            evaluated, steps.evaluated = steps.evaluated, False
            if self._tracer.step(evaluated):
                self._end_trace(self._tracer)
            return
        now = time.perf_counter()
        steps.count += 1
        steps.last_at, steps.device, steps.loader_wait_at_last_step = now, device, steps.loader_wait
        if steps.count >= steps.losses.next_step and loss is not None:
            self._sample(loss)
        if steps.count == 1:
            self._first_step(now)
            if self._is_probe and loss is not None:
                steps.operators = probe.operators_behind(loss)
        if steps.needs_mark(now):
            self._mark(now)
        if now >= steps.next_snapshot_at:  # in case the process is killed
            steps.next_snapshot_at = now + max(2.0, now - steps.first_at)
            self._write(complete=False)
        if self._is_probe and self._probe_is_due(now):
            self._end_probe()
        if not self._is_probe and self._grads_since_backward is not None:
            steps.routine_until = min(steps.next_mark_at, steps.next_snapshot_at)

    def _first_step(self, now: float) -> None:
        steps = self._steps
        steps.first_at, steps.thread = now, threading.get_ident()
        steps.device_name = steps.device.type
        if steps.device.type == "cuda":
            steps.device_name = torch.cuda.get_device_name(steps.device)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            steps.rank = torch.distributed.get_rank()
        elif os.environ.get("RANK", "").isdecimal():
            steps.rank = int(os.environ["RANK"])
        # A process that multiprocessing has forked runs no `atexit` functions.
        multiprocessing.util.Finalize(None, self.at_exit, exitpriority=0)

    def _sample(self, loss: torch.Tensor) -> None:
        try:
            if self._scaled_loss is not None:
                (scaled, unscaled), self._scaled_loss = self._scaled_loss, None
                if scaled() is loss:
                    loss = unscaled
            frame = sys._getframe(3)
            while frame.f_back is not None and frame.f_code.co_filename.startswith((_TORCH, _INJECTED)):
                frame = frame.f_back
            self._steps.losses.add((frame.f_code.co_filename, frame.f_lasti), self._steps.count, loss)
        except Exception as error:
            self._report("A loss could not be read", error)

    def _evaluation_began(self) -> None:
        steps = self._steps
        if UncountedWork.depth or steps.evaluated:
            return
        can_mark = self._observing and self._tracer is None and self._capturing is None and not self._finished
        with self.reporting("The steps before an evaluation could not be timed"):
            if can_mark and steps.needs_mark_before_evaluation():
                self._mark_last_step()
        steps.evaluated = True

    def _mark_last_step(self) -> None:
        """What has followed the last step, such as an evaluation, is no part of its interval."""
        self._steps.forget_time_since_last_step()
        self._mark(self._steps.last_at)

    def _mark(self, now: float) -> None:
        with self._lock:
            self._steps.mark(now)

    # Probes

    def _probe_is_due(self, now: float) -> bool:
        steps, instructions = self._steps, self._instructions
        if instructions.profile and steps.rank != 0:
            return False
        if instructions.stop_after_steps is not None and steps.count >= instructions.stop_after_steps:
            return True
        if instructions.stop_after_seconds is None or now < steps.next_probe_check_at:
            return False
        steady, _ = steady_and_pauses(steps.timeline.intervals)
        missing = instructions.stop_after_seconds - sum(interval.seconds for interval in steady)
        steps.next_probe_check_at = now + max(missing, instructions.stop_after_seconds / 20)
        return missing <= 0 and probe.has_enough_steps(steady, steps.longest_wait)

    def _end_probe(self) -> None:
        steps = self._steps
        if steps.count > steps.marked_count:
            self._mark(steps.last_at)
        if self._instructions.profile and torch.autograd._profiler_enabled():
            self._problems.append("The steps can't be traced while the script runs its own profiler. Turn that off")
        elif self._instructions.profile:
            with self.reporting("The steps could not be traced"):
                self.note_peak_memory()
                evaluates_seldom = evaluation_is_a_pause(steps.timeline.intervals)
                self._tracer = StepTracer(self._folder.trace, steps.device, evaluates_seldom)
                return
        probe.end(self._folder, self._finish_probe)

    def _end_trace(self, tracer: StepTracer) -> None:
        steps = self._steps
        with self._lock, self.reporting("The trace could not be written"):
            tracer.finish()
        with self.reporting("The DataLoader could not be timed"):
            if self._loader_timer is not None:
                timing = steady_timing(steps.timeline.intervals, 0.0)
                self._loader_seconds = self._loader_timer.seconds_per_step(timing)
        probe.end(self._folder, self._finish_probe)

    # The observation

    def _write(self, complete: bool, stopped: bool = False) -> None:
        with self._lock, self.reporting("The observation could not be written"):
            if complete or not self._finished:
                self._folder.write_observation(self._observation(complete, stopped))

    def _observation(self, complete: bool, stopped: bool) -> Observation:
        steps = self._steps
        self.note_peak_memory()
        switches: list[SwitchResult] = []
        with self.reporting("The switches' results could not be read"):
            switches = self.switch_results()
        first_at = last_at = timing = None
        if steps.count:
            first_at = steps.first_at - self._launched_at
            by_marks = first_at + sum(interval.seconds for interval in steps.timeline.intervals)
            last_at = max(steps.last_at - self._launched_at, by_marks)
            timing = steady_timing(steps.timeline.intervals, first_at) if self._observing else None
        on_gpu = steps.device.type == "cuda"
        return Observation(
            torch_version=str(torch.__version__),
            rank=steps.rank,
            device=steps.device_name,
            on_gpu=on_gpu,
            steps=steps.count,
            optimizer_steps=steps.optimizer_steps or None,
            first_step_at=first_at,
            last_step_at=last_at,
            timing=timing,
            losses=steps.losses.points(steps.timeline.steps_done if on_gpu else steps.count),
            peak_gpu_bytes=self._peak_gpu_bytes,
            peak_cpu_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            loader_workers=max(steps.batches_by_workers, key=steps.batches_by_workers.__getitem__, default=None),
            loader_seconds=self._loader_seconds,
            operators=steps.operators,
            seeding=self.describe_seeding(),
            switches=tuple(switches),
            traced_steps=self._tracer.steps_written if self._tracer else 0,
            waiting_lines=self._tracer.lines.code_by_place if self._tracer else {},
            stopped=stopped,
            complete=complete and self._observing,
            problems=tuple(self._problems),
        )
