"""A large Linear layer on a batch of vectors, as in the classifiers of VGG and AlexNet.

Such a layer's time goes into moving its weights. Autocast writes their gradient in half precision and then casts it.
Here cuBLAS writes it in float32 at once.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.state import FusionState, half_dtype

LAYERS = (nn.Linear,)
_LEAST_WEIGHTS = 4_000_000


class LargeLinear(nn.Module):
    def __init__(self, layer: nn.Linear, state: FusionState) -> None:
        super().__init__()
        self.layer, self.state = layer, state

    def forward(self, features: Tensor) -> Tensor:
        dtype, weight, bias = half_dtype(features), self.layer.weight, self.layer.bias
        usual = features.is_cuda and features.dim() == 2 and weight.dtype == torch.float32
        if dtype is None or not (self.state.kernels and usual and torch.is_grad_enabled()):
            return self.layer(features)
        return _Linear.apply(features.to(dtype), weight, None if bias is None else bias.to(dtype))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(features, half := weight.to(features.dtype))
        return functional.linear(features, half, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (features, half), wanted = context.saved_tensors, context.needs_input_grad
        with torch.autocast("cuda", enabled=False):
            return (
                grad_output @ half if wanted[0] else None,
                torch.mm(grad_output.T, features, out_dtype=torch.float32) if wanted[1] else None,
                grad_output.sum(0) if wanted[2] else None,
            )


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.Linear):
        layer = editor.layer(node, nn.Linear)
        if layer.in_features * layer.out_features >= _LEAST_WEIGHTS:
            editor.replace([node], LargeLinear(layer, editor.state), node.args)
