"""Builds a model and trains it for a moment. Run as a program: the model's code is the user's."""

import sys
import sysconfig
import traceback
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from windtunnel.config.errors import BadInput
from windtunnel.config.resolved import ModelConfig
from windtunnel.models.build import build_model
from windtunnel.models.facts import ModelFacts, file_digest

_NOT_THE_USERS = [
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
]


def inspect_model(name: str, classes: int, size: int) -> ModelFacts:
    """On the CPU, where it disturbs no trial, unless the model only runs on a GPU."""
    try:
        return _inspect_on("cpu", name, classes, size)
    except Exception:
        if not torch.cuda.is_available():
            raise
    return _inspect_on("cuda", name, classes, size)


def _inspect_on(device: str, name: str, classes: int, size: int) -> ModelFacts:
    model = build_model(ModelConfig(name=name), classes, size).to(device)
    images = torch.randn(2, 3, size, size, device=device)
    scores = model(images)
    if not isinstance(scores, Tensor):
        raise BadInput(f"its output is a {type(scores).__name__}, not a tensor")
    if scores.shape != (2, classes):
        raise BadInput(f"its output for 2 images has the shape {tuple(scores.shape)}")
    if not scores.requires_grad:
        raise BadInput("its output depends on no trainable parameter")
    scores.sum().backward()
    return ModelFacts(
        layers=sum(any(True for _ in module.parameters(recurse=False)) for module in model.modules()),
        flops_per_image=_flops(model, images),
        has_batch_norm=any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()),
        trains_on_one_sample=_trains(model, images[:1]),
        takes_channels_last=_trains(model, images, torch.channels_last),
        files={str(path): file_digest(path) for path in _users_files()},
    )


def _flops(model: nn.Module, images: Tensor) -> int | None:
    try:
        with FlopCounterMode(display=False) as counter:
            model(images).sum().backward()
    except Exception:
        return None  # an operator that the counter can't follow
    return counter.get_total_flops() // len(images) or None


def _trains(model: nn.Module, images: Tensor, layout: torch.memory_format | None = None) -> bool:
    try:
        if layout is not None:
            model.to(memory_format=layout)
            images = images.contiguous(memory_format=layout)
        model(images).sum().backward()
    except Exception:
        return False
    return True


def _is_users(path: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    own = path.is_absolute() and path.is_file() and not installed
    return own and not any(path.is_relative_to(folder) for folder in _NOT_THE_USERS)


def _users_files() -> list[Path]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    paths = {
        Path(file) for file in files if isinstance(file, str) and not file.endswith("_remote_module_non_scriptable.py")
    }
    return sorted(path for path in paths if _is_users(path))


def _describe(error: BaseException) -> str:
    if isinstance(error, BadInput):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(Path(frame.filename))]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def main(name: str, classes: str, size: str, answer: str) -> int:
    before = set(map(str, _users_files()))  # such as sitecustomize
    try:
        facts = inspect_model(name, int(classes), int(size))
    except (Exception, SystemExit) as error:
        Path(answer).write_text(_describe(error))
        return 1
    files = {path: digest for path, digest in facts.files.items() if path not in before and ":" in name}
    Path(answer).write_text(facts.model_copy(update={"files": files}).model_dump_json())
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
