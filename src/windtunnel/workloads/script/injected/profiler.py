"""Traces a few of a script's steps with torch.profiler, and marks the script's lines that wait for the GPU.

The profiler slows its process for good, so it starts only after the steps have been timed, and the script ends with it.
CUDA's sync debug mode makes torch warn whenever the host has waited for the GPU. Each such warning becomes a mark in
the trace with the line that caused it, and `step_trace` pairs the mark with the wait just before it.
"""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from windtunnel.speedups.outside_dynamo import never_compiled
from windtunnel.workloads.script.injected.protocol import PAUSE_ENDED, STEP_ENDED, WAITED_AT

# A multiple of 12 steps holds whole iterations of loops with 1, 2, 3, 4 or 6 backward passes.
_STEPS_AT_A_TIME, _MOST_STEPS, _ENOUGH_SECONDS = 12, 60, 0.3
_SYNC_WARNING = "called a synchronizing CUDA operation"
_NEVER_NAMED = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[3]}{os.sep}", "<")


class StepTracer:
    """Starts to trace when it is made, at the end of a step."""

    def __init__(self, path: Path, device: torch.device, evaluation_is_a_pause: bool) -> None:
        self.steps_written = 0
        self.lines = WaitingLines()
        self._path, self._evaluation_is_a_pause = path, evaluation_is_a_pause
        self._thread, self._is_running = threading.get_ident(), True
        activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
            torch.cuda.synchronize(device)  # or kernels of earlier steps would be in the trace
            self.lines.install()
            torch.cuda.set_sync_debug_mode("warn")
        self._profiler = profile(activities=activities)
        self._profiler.start()
        _mark(PAUSE_ENDED)
        self._steps, self._began = 0, time.perf_counter()

    def step(self, evaluated: bool) -> bool:
        """Mark the end of a step, and return whether the trace is long enough."""
        if evaluated and self._evaluation_is_a_pause:
            _mark(PAUSE_ENDED)
            return self._steps >= _STEPS_AT_A_TIME
        _mark(STEP_ENDED)
        self._steps += 1
        if self._steps % _STEPS_AT_A_TIME:
            return False
        return self._steps >= _MOST_STEPS or time.perf_counter() - self._began >= _ENOUGH_SECONDS

    def finish(self) -> None:
        if self._is_running and threading.get_ident() == self._thread:  # only the thread that started it can stop it
            self._is_running = False
            self._profiler.stop()  # this waits for the GPU
            self._profiler.export_chrome_trace(str(self._path))
            self.steps_written = self._steps


class WaitingLines:
    def __init__(self) -> None:
        self.code_by_place: dict[str, str] = {}
        self._folder = f"{Path.cwd()}{os.sep}"
        self._standard_library = sysconfig.get_path("stdlib") + os.sep

    def install(self) -> None:
        """From now on, turn torch's warnings of a wait for the GPU, and explicit waits, into marks in the trace."""
        show_warning = warnings.showwarning

        @never_compiled
        def mark_or_show(message: Any, *args: Any, **kwargs: Any) -> None:
            if _SYNC_WARNING in str(message):
                self._mark_line()
            else:
                show_warning(message, *args, **kwargs)

        warnings.showwarning = mark_or_show
        warnings.filterwarnings("always", message=f".*{_SYNC_WARNING}")
        warnings.filterwarnings("ignore", message="Synchronization debug mode is a prototype")
        # The debug mode does not cover these two.
        torch.cuda.synchronize = self._marking(torch.cuda.synchronize)
        torch.cuda.Event.synchronize = self._marking(torch.cuda.Event.synchronize)  # type: ignore[method-assign]

    def _marking(self, synchronize: Callable[..., None]) -> Callable[..., None]:
        @never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> None:
            synchronize(*args, **kwargs)
            self._mark_line()

        return wrapper

    def _mark_line(self) -> None:
        """Name the script's innermost line, and the library's line too if the script called one that waited."""
        library = None
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            file = frame.f_code.co_filename
            _, in_library, in_package = file.rpartition(f"-packages{os.sep}")
            if in_library and library is None and not file.startswith(_NEVER_NAMED):
                library = f"{in_package}:{frame.f_lineno}"
            if not in_library and not file.startswith((*_NEVER_NAMED, self._standard_library)):
                place = f"{file.removeprefix(self._folder)}:{frame.f_lineno}"
                self._mark_place(
                    f"{place} via {library}" if library else place, linecache.getline(file, frame.f_lineno)
                )
                return
            frame = frame.f_back
        if library is not None:
            self._mark_place(library, "")

    def _mark_place(self, place: str, code: str) -> None:
        place = place.replace('"', "'").replace("\\", "/")  # the profiler does not escape a label in its JSON
        self.code_by_place[place] = code.strip()
        _mark(WAITED_AT + place)


def _mark(label: str) -> None:
    with record_function(label):
        pass
