"""The modules that `patterns.residual` puts in a graph."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from windtunnel.speedups.fused_kernels.nodes import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from windtunnel.speedups.fused_kernels.patterns.linear import Unbiased
from windtunnel.speedups.fused_kernels.state import FusionState, half_dtype
from windtunnel.speedups.kernels import layer_norm, operands

Step = Literal["permute", "scale", "drop"]  # to channels first, layer scale, stochastic depth


class NormArguments(NamedTuple):
    """Those of `functional.layer_norm`, after its input."""

    normalized_shape: Any
    weight: Any = None
    bias: Any = None
    eps: Any = 1e-5


class LayerNormLayer(nn.Module):
    """Returns its input again beside the result, as `layer_norm.fused` does.

    With `casts`, all readers of the result would cast it to half precision, so the kernel writes it in that.
    """

    def __init__(self, layer: nn.Module, casts: bool, state: FusionState) -> None:
        super().__init__()
        self.layer, self.casts, self.state = layer, casts, state

    def forward(self, features: Tensor, *given: Any) -> tuple[Tensor, Tensor]:
        if not self.takes(features, NormArguments(*given)):
            return features, self.state.watched(self.layer, functional.layer_norm(features, *given))
        self.state.ran.add(self.layer)
        dtype = self.output_dtype(features, features.dtype)
        alias, output = layer_norm.fused(features, None, layer_norm.Norm(*given[1:]), dtype)
        return alias if features.is_contiguous() else features, self.state.watched(self.layer, output)

    def takes(self, features: Tensor, given: NormArguments) -> bool:
        return (
            self.state.kernels
            and layer_norm.takes(features, given.weight, given.bias)
            and given.normalized_shape in (features.shape[-1:], list(features.shape[-1:]))
            and (features.dtype == torch.float32 or half_dtype(features) is not None)
        )

    def output_dtype(self, like: Tensor, of_input: torch.dtype) -> torch.dtype:
        """Autocast runs LayerNorm in float32 on a GPU, and leaves it alone on the CPU."""
        if (half := half_dtype(like)) is not None and self.casts:
            return half
        return torch.float32 if half is not None and like.is_cuda else of_input


@dataclass(frozen=True)
class Addition:
    """How a graph gets from a branch to its sum with the residual."""

    add: Callable[[Tensor, Tensor], Tensor]
    branch_first: bool  # among the operands
    steps: tuple[Step, ...]
    drop: nn.Module | None
    channels_first: bool  # the sum is images (N, C, H, W), and a LayerNorm reads their permutation

    def reference(self, branch: Tensor, scale: Any, residual: Tensor) -> Tensor:
        for step in self.steps:
            if step == "permute":
                branch = branch.permute(TO_CHANNELS_FIRST)
            else:
                branch = branch * scale if step == "scale" else self.drop(branch)  # type: ignore[misc]
        return self.add(branch, residual) if self.branch_first else self.add(residual, branch)

    def as_rows(self, branch: Any, scale: Any, residual: Any) -> tuple[Tensor, Tensor | None, Tensor] | None:
        """Return the three with their channels last, or None if the kernel does not take them."""
        if not (operands.is_rows(branch) and operands.is_rows(residual) and branch.device == residual.device):
            return None
        if self.channels_first:
            if not branch.dim() == residual.dim() == 4:
                return None
            residual = residual.permute(TO_CHANNELS_LAST)
            branch = branch if "permute" in self.steps else branch.permute(TO_CHANNELS_LAST)
        if scale is not None:
            on_images = self.channels_first and "permute" not in self.steps[self.steps.index("scale") :]
            channels = (branch.shape[-1], 1, 1) if on_images else (branch.shape[-1],)
            if not operands.is_plain(scale) or scale.dim() > branch.dim():
                return None
            if scale.shape != (1,) * (scale.dim() - len(channels)) + channels:
                return None
            scale = scale.flatten()
        # In another layout, the sum would have other strides than PyTorch's.
        alike = branch.shape == residual.shape and branch.is_contiguous() and residual.is_contiguous()
        return (branch, scale, residual) if alike and layer_norm.takes(branch, scale) else None

    def dtypes(self, branch: Tensor, residual: Tensor) -> tuple[torch.dtype, torch.dtype]:
        """Return the dtype that PyTorch would drop the branch in, and that of the sum."""
        dtype = dropped = branch.dtype
        for step in self.steps:
            dtype = torch.float32 if step == "scale" else dtype
            dropped = dtype if step == "drop" else dropped
        return dropped, dtype if self.add is operator.iadd else torch.promote_types(dtype, residual.dtype)


class ResidualLayer(nn.Module):
    """Returns the sum, and what its first reader needs: its LayerNorm, or with `casts` its half-precision copy."""

    def __init__(
        self, layer: nn.Module, addition: Addition, norm: LayerNormLayer | None, casts: bool, state: FusionState
    ) -> None:
        super().__init__()
        self.layer, self.addition, self.norm, self.casts, self.state = layer, addition, norm, casts, state

    def forward(self, branch: Tensor | Unbiased, scale: Any, residual: Tensor, *given: Any) -> tuple[Tensor, Tensor]:
        values, bias = branch if isinstance(branch, Unbiased) else (branch, None)
        rows = self.addition.as_rows(values, scale, residual) if self.state.kernels else None
        if rows is None:
            stream = self.addition.reference(
                branch.added() if isinstance(branch, Unbiased) else branch, scale, residual
            )
            return self._with_norm(stream, given)
        (values, scale, residual), (noise_dtype, dtype) = rows, self.addition.dtypes(values, residual)
        added = layer_norm.Branch(values, bias, scale, self._noise(values, noise_dtype), dtype)
        self.state.ran.add(self.layer)
        if self.norm is not None and self.norm.takes(values, NormArguments(*given)):
            self.state.ran.add(self.norm.layer)
            norm = layer_norm.Norm(*given[1:])
            stream, output = layer_norm.fused(residual, added, norm, self.norm.output_dtype(values, dtype))
            return self.state.watched(self.layer, self._as_given(stream)), self.state.watched(self.norm.layer, output)
        half = half_dtype(values) if self.casts and dtype == torch.float32 else None
        stream, copy = layer_norm.fused(residual, added, None, half)
        stream, output = self._with_norm(self._as_given(stream), given)
        return stream, output if half is None else self._as_given(copy)

    def _noise(self, like: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Return each sample's factor. The model's own module draws it, so the random numbers are PyTorch's."""
        if (drop := self.addition.drop) is None or not drop.training:
            return None
        return drop(like.new_ones((len(like),) + (1,) * (like.dim() - 1), dtype=dtype))

    def _as_given(self, rows: Tensor) -> Tensor:
        return rows.permute(TO_CHANNELS_FIRST) if self.addition.channels_first else rows

    def _with_norm(self, stream: Tensor, given: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
        if isinstance(stream, Tensor):
            self.state.watched(self.layer, stream)
        if self.norm is None:
            return stream, stream
        if self.addition.channels_first:
            return stream, self.norm(stream.permute(TO_CHANNELS_LAST), *given)[1]
        return stream, self.norm(stream, *given)[1]
