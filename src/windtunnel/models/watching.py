"""Finds the user's files that a model is built from: those that it imports, and those that it opens."""

import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import safetensors.torch
import torch

from windtunnel.models.weights import torch_home

_NOT_THE_USERS = [
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
    *map(Path, ("/proc", "/sys", "/dev", "/etc")),
]


def is_users(path: Path) -> bool:
    installed = {"site-packages", "dist-packages", "__pycache__"} & set(path.parts)
    own = path.is_absolute() and not installed and not any(path.is_relative_to(folder) for folder in _NOT_THE_USERS)
    return own and path.is_file()


class Watch:
    """From its creation to the end of the process, since an audit hook can't be removed."""

    def __init__(self) -> None:
        self.before = _imported()  # such as sitecustomize
        self.read: set[Path] = set()
        self.written: set[Path] = set()
        sys.addaudithook(self._audit)
        # These open their files outside Python, where no audit hook sees it.
        safetensors.safe_open = safetensors.torch.safe_open = self._noting(safetensors.safe_open)  # type: ignore
        torch.jit.load = self._noting(torch.jit.load)

    def files(self) -> set[Path]:
        """Not what the model writes, nor the libraries' downloads: either would differ from plan to plan."""
        from huggingface_hub import constants

        caches = str(torch_home()), constants.HF_HOME, constants.HF_HUB_CACHE
        opened = {path for path in self.read - self.written if not any(map(path.is_relative_to, caches))}
        return (_imported() - self.before) | set(filter(is_users, opened))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            file, _, flags = arguments
            self._note(file, self.written if flags & (os.O_WRONLY | os.O_CREAT) else self.read)

    def _noting(self, opener: Callable[..., Any]) -> Callable[..., Any]:
        def noting(*arguments: Any, **keywords: Any) -> Any:
            self._note(next(iter((*arguments, *keywords.values())), None), self.read)
            return opener(*arguments, **keywords)

        return noting

    def _note(self, file: object, kind: set[Path]) -> None:
        if isinstance(file, str | bytes | os.PathLike) and _for_the_user(sys._getframe()):
            kind.add(Path(os.fsdecode(file)).absolute())


def _for_the_user(frame: FrameType | None) -> bool:
    """Whether the user's code made the call, and not a library while it is imported."""
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        if is_users(Path(frame.f_code.co_filename)):
            return True
        frame = frame.f_back
    return False


def _imported() -> set[Path]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    paths = {
        Path(file) for file in files if isinstance(file, str) and not file.endswith("_remote_module_non_scriptable.py")
    }
    return set(filter(is_users, paths))
