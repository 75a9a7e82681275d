"""Reads a file of weights into a model. Only the head may stay as it was built."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from windtunnel.config.errors import BadInput

Weights = dict[str, Tensor]
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_RESAVE = "Save it with torch.save(model.state_dict(), path), or as safetensors"


class Misfit(BadInput):
    """Names the tensors in which the weights and the model differ."""


def read_weights(path: Path) -> Weights:
    """By its content, whatever its ending. No code in it is run."""
    content = _read(path)
    while isinstance(content, Mapping):
        inner = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)), None)
        if inner is None:
            break
        content = inner
    found = content.items() if isinstance(content, Mapping) else ()
    weights = {key: value for key, value in found if isinstance(key, str) and isinstance(value, Tensor)}
    if not weights:
        raise BadInput(f"the weights file {path.name} holds no state dict. {_RESAVE}")
    return weights


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise BadInput(f"the weights file {path.name} is only a Git LFS pointer. Run `git lfs pull`")
    try:
        if start[8:9] == b"{":
            return load_file(path)
        with path.open("rb") as file:  # by its name, torch would take a .safetensors ending at its word
            mapped = zipfile.is_zipfile(path) and path.suffix != ".safetensors"
            return torch.load(path if mapped else file, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL (\S+)", str(error))):
            raise BadInput(
                f"the weights file {path.name} holds a {named[1]}, and loading more than tensors could run code. "
                + _RESAVE
            ) from None
        raise BadInput(
            f"the weights file {path.name} is damaged, or is neither safetensors nor a saved state dict. "
            f"Copy or download it again. {_RESAVE}"
        ) from None


def fitted(
    weights: Weights, model: nn.Module, head: list[str], new_head: bool, translate: Callable[[Weights], Weights] | None
) -> Weights:
    """The tensors to load. The file's head is among them if it fits, unless `new_head`."""
    wanted = model.state_dict(keep_vars=True)
    of_head = {f"{layer}.{kind}".lstrip(".") for layer in head for kind in ("weight", "bias")}
    body = {key: tensor for key, tensor in wanted.items() if key not in of_head}
    weights = _unwrapped(weights, wanted)
    if translate and any(_differences(weights, body, of_head)):
        with suppress(Exception):  # another model's weights, which the differences describe better
            weights = translate(dict(weights))
    if differences := list(_differences(weights, body, of_head)):
        raise Misfit("; ".join(differences))
    fits = all(key in weights and _fits_head(weights[key], model, key) for key in of_head & wanted.keys())
    return {key: tensor for key, tensor in weights.items() if key in (wanted if fits and not new_head else body)}


def load(weights: Weights, model: nn.Module) -> None:
    state = model.state_dict(keep_vars=True)  # carries the layers' versions, which some need in order to load
    state.update(weights)
    model.load_state_dict(state)


def _unwrapped(weights: Weights, wanted: Weights) -> Weights:
    """Without what DDP, torch.compile or Lightning put before the names. The model's own names may start so too."""
    if any("_orig_mod." in key for key in weights) and not any("_orig_mod." in key for key in wanted):
        weights = {key.replace("_orig_mod.", ""): tensor for key, tensor in weights.items()}
    while not weights.keys() & wanted.keys():
        prefix = next((p for p in ("module.", "model.") if all(key.startswith(p) for key in weights)), None)
        if prefix is None:
            break
        weights = {key.removeprefix(prefix): tensor for key, tensor in weights.items()}
    return weights


def _differences(weights: Weights, body: Weights, of_head: set[str]) -> Iterator[str]:
    given = {id(body[key]) for key in weights if key in body}  # safetensors keeps one name of a shared tensor
    missing = [
        key
        for key, tensor in body.items()
        if isinstance(tensor, Tensor) and id(tensor) not in given and not key.endswith("num_batches_tracked")
    ]
    unknown = [key for key in weights if key not in body and key not in of_head]
    reshaped = [
        f"{key} is {tuple(tensor.shape)} for the model's {tuple(body[key].shape)}"
        for key, tensor in weights.items()
        if key in body and not nn.parameter.is_lazy(body[key]) and tensor.shape != body[key].shape
    ]
    for opening, keys in (("they lack ", missing), ("the model has no ", unknown), ("", reshaped)):
        if keys:
            yield opening + ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")


def _fits_head(tensor: Tensor, model: nn.Module, key: str) -> bool:
    layer, _, kind = key.rpartition(".")
    head: Any = model.get_submodule(layer)
    if nn.parameter.is_lazy(own := getattr(head, kind)):
        return tensor.shape[:1] == (getattr(head, "out_features", None) or head.out_channels,)
    return tensor.shape == own.shape
