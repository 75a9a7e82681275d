"""Builds and trains a model for a moment, to find out what planning needs to know: its `ModelFacts`."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from windtunnel.system.errors import BadInput
from windtunnel.workloads.classifier.models.facts import ModelFacts
from windtunnel.workloads.classifier.models.stems import colour_convolution


class _ShapeOnlyBatchNorm(TorchFunctionMode):
    """On the meta device BatchNorm is dozens of operators in Python. It counts no FLOPs, so its checks are enough."""

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is not nn.functional.batch_norm:
            return function(*arguments, **keywords or {})
        features = arguments[0]
        if keywords["training"] and features.numel() == features.shape[1]:
            raise ValueError("BatchNorm needs more than one value a channel")
        return features.clone()


def dry_run(model: nn.Module, classes: int, size: int, device: str) -> ModelFacts:
    """The facts, without `files`. On the meta device, which computes nothing, it takes fewer passes."""
    images = torch.randn(2, 3, size, size, device=device)
    if device == "meta":  # a failure here is looked into on a real device
        model.to(memory_format=torch.channels_last)
        with _ShapeOnlyBatchNorm(), _counter() as counter:
            _train(model, images.to(memory_format=torch.channels_last), classes)
        with _ShapeOnlyBatchNorm(), torch.no_grad():
            on_one_sample = _runs(model, images[:1])
        flops, takes_channels_last = counter.get_total_flops(), True
    else:
        _train(model, images, classes)
        flops, on_one_sample = _flops(model, images), _runs(model, images[:1])
        takes_channels_last = _runs(model, images, torch.channels_last)
    return ModelFacts(
        layers=sum(any(True for _ in module.parameters(recurse=False)) for module in model.modules()),
        flops_per_image=flops // len(images) or None,
        has_batch_norm=any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()),
        trains_on_one_sample=on_one_sample,
        takes_channels_last=takes_channels_last,
        files={},
        has_colour_convolution=colour_convolution(model) is not None,
        parameters=sum(weight.numel() for weight in model.parameters() if not nn.parameter.is_lazy(weight)),
    )


def _train(model: nn.Module, images: Tensor, classes: int) -> None:
    logits = model(images)
    if not isinstance(logits, Tensor):
        raise BadInput(f"its output is a {type(logits).__name__}, not a tensor")
    if logits.shape != (len(images), classes):
        raise BadInput(f"its output for {len(images)} images has the shape {tuple(logits.shape)}")
    if not logits.requires_grad:
        raise BadInput("its output depends on no trainable parameter")
    logits.sum().backward()


def _runs(model: nn.Module, images: Tensor, layout: torch.memory_format | None = None) -> bool:
    try:
        if layout is not None:
            model.to(memory_format=layout)
            images = images.contiguous(memory_format=layout)
        logits = model(images)
        if torch.is_grad_enabled():
            logits.sum().backward()
    except Exception:
        return False
    return logits.ndim == 2  # squeeze() drops the batch's dimension if it has one image


def _flops(model: nn.Module, images: Tensor) -> int:
    try:
        with _counter() as counter:
            model(images).sum().backward()
    except Exception:
        return 0  # an operator that the counter can't follow
    return counter.get_total_flops()


def _counter() -> FlopCounterMode:
    """PyTorch's counter takes a grouped convolution's gradient for a dense one's, and skips attention on a CPU."""
    aten = torch.ops.aten
    formulas = {
        aten.convolution_backward: _convolution_backward,
        aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *rest, **__: 2 * _attention(*rest),
    }
    return FlopCounterMode(display=False, custom_mapping=formulas)


def _convolution_backward(output: torch.Size, images: torch.Size, weight: torch.Size, *rest: Any, **_: Any) -> int:
    """Each of the two gradients costs as much as the forward pass."""
    transposed, wanted = rest[4], rest[7]
    places = images[0] * prod((images if transposed else output)[2:])
    return 2 * places * prod(weight) * sum(wanted[:2])


def _attention(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
