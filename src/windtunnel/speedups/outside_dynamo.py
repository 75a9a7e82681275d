"""Keeps torch.compile from compiling our functions, when a script calls into them from a compiled function.

`torch.compiler.disable` does the same, but it imports Dynamo, which takes a second, and it adds to the cost of a call.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Compile neither the function nor anything that it calls."""
    return _skip(function, callees="SKIP")


def passes_through(function: Function) -> Function:
    """Do not compile this wrapper, but treat what it calls as if the script had called it."""
    return _skip(function, callees="DEFAULT")


def _skip(function: Function, callees: str) -> Function:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(actions.SKIP, getattr(actions, callees))
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:  # before torch 2.7
        frames.skip_code(function.__code__)
    return function
