"""Discards what a check's passes print and log. The script's other threads are heard as usual."""

from __future__ import annotations

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from windtunnel.speedups.outside_dynamo import never_compiled
from windtunnel.workloads.script.injected.switches.switch import patch

_silenced: list[int] = []  # the thread of each open block
_exception = threading.local()  # for a message that is let through


@contextmanager
def silence() -> Iterator[None]:
    own_handle = logging.Logger.handle

    @never_compiled
    def handle(logger: logging.Logger, record: logging.LogRecord) -> None:
        # Hugging Face's `warning_once` would never repeat its message, and PyTorch's are about the compilation.
        if not _is_silenced() or str(record.funcName).endswith("_once") or record.name.startswith("torch."):
            with _heard():
                own_handle(logger, record)

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        patch(stack, logging.Logger, "handle", handle)
        for name in ("stdout", "stderr"):
            if getattr(sys, name) is not None:
                patch(stack, sys, name, _Stream(getattr(sys, name)))
        _silenced.append(threading.get_ident())
        stack.callback(_silenced.pop)
        yield


def _is_silenced() -> bool:
    """Autograd runs a GPU's backward pass on a thread of its own."""
    is_ours = threading.get_ident() in _silenced or torch._C._current_graph_task_id() != -1
    return bool(_silenced) and is_ours and not getattr(_exception, "is_heard", False)


@contextmanager
def _heard() -> Iterator[None]:
    before, _exception.is_heard = getattr(_exception, "is_heard", False), True
    try:
        yield
    finally:
        _exception.is_heard = before


class _Stream:
    """Works as the real stream after the block, since a logging handler that is made in it keeps this one."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    @never_compiled
    def write(self, text: str) -> int:
        return len(text) if _is_silenced() else self._stream.write(text)

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
