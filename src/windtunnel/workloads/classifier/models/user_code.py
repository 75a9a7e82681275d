"""Loads what the user names as `file.py:function`: a model's builder, a loss or a batch transform."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from windtunnel.system.errors import BadInput, suggest


class UserFiles:
    """Runs each file once, so that a model and a loss from one file share its globals."""

    def __init__(self, model_name: str = "") -> None:
        """`model_name` is the located model.name. Saved Python state refers to that file by its module's name."""
        self._model_file = model_name.rpartition(":")[0]
        self._modules: dict[str, ModuleType] = {}

    def load(self, key: str, name: str) -> Callable[..., Any]:
        """`name` is the value of the parameter `key`, with an absolute path."""
        file, _, function = name.rpartition(":")
        if file not in self._modules:
            role = "model" if file == self._model_file else key.rpartition(".")[2]
            self._modules[file] = _run(file, f"windtunnel_user_{role}")
        module = self._modules[file]
        if not callable(getattr(module, function, None)):
            functions = [known for known, value in vars(module).items() if callable(value)]
            raise BadInput(f"the file has no function {function}.{suggest(function, functions)}")
        return getattr(module, function)

    def load_for_batches(self, key: str, name: str, device: torch.device | str) -> Callable[..., Any]:
        """Load a function that is called on each batch. A class is made into an object, and a module is moved."""
        function = self.load(key, name)
        if isinstance(function, type):
            function = function()
        if isinstance(function, nn.Module):
            if any(weight.requires_grad for weight in function.parameters()):
                raise BadInput("it has trainable parameters, and the optimiser trains only the model's")
            function.to(device)
        return function


def _run(file: str, module_name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(module_name, file)
    assert spec and spec.loader  # always, for a .py file
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Its imports are looked up as a script's are, beside it, and then from the project's folder.
    sys.path[:0] = [str(Path(file).parent), str(Path.cwd())]
    # A .pyc goes by the second and the size, so a quick edit could run the old code under the new digest.
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module
