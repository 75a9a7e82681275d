"""From a model's name to a plain module."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

from torch import nn

from windtunnel.config.errors import BadInput, suggest
from windtunnel.config.resolved import ModelConfig
from windtunnel.models import builtin
from windtunnel.models.names import BUILT_IN


def build_model(config: ModelConfig, num_classes: int, size: int) -> nn.Module:
    """`config` is located, and `size` is an image's side."""
    name = config.name
    model = (getattr(builtin, name) if name in BUILT_IN else _load_function(name))(num_classes)
    if not isinstance(model, nn.Module):
        raise BadInput(f"it returned {type(model).__name__}; it must return a torch.nn.Module")
    # A model in training mode is left alone, since train() would also thaw the layers that its builder froze.
    return model if model.training else model.train()


def _load_function(name: str) -> Callable[[int], object]:
    file, _, function = name.rpartition(":")
    spec = importlib.util.spec_from_file_location("windtunnel_user_model", file)
    assert spec and spec.loader  # always, for a .py file
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Its imports are looked up as a script's are, beside it, and then from the project's folder.
    sys.path[:0] = [str(Path(file).parent), str(Path.cwd())]
    # A .pyc goes by the second and the size, so a quick edit could run the old code under the new digest.
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))
    if not callable(getattr(module, function, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise BadInput(f"the file has no function {function}.{suggest(function, functions)}")
    return getattr(module, function)
