"""The kernels of transformers against PyTorch in float64, on the same rounded inputs."""

import pytest
import torch
from harness import assert_near
from torch import nn
from torch.nn import functional

from windtunnel.speedups.kernels import attention, layer_norm, linear, mlp
from windtunnel.speedups.kernels.activation import REFERENCES


@pytest.fixture
def half(device):
    """One dtype on each machine, as a GPU compiles the kernels for each. The interpreter has no bfloat16."""
    return torch.bfloat16 if device.type == "cuda" else torch.float16


def compare(ours, exact, inputs, dtype, roundings=1):
    """Both functions take the inputs, and give a list of outputs."""
    results, arriving = [], None
    for function, widened in ((ours, False), (exact, True)):
        own = {name: (x.double() if widened else x.clone()).requires_grad_() for name, x in inputs.items()}
        outputs = function(**own)
        arriving = arriving or [torch.randn_like(output) for output in outputs]
        torch.autograd.backward(outputs, [given.to(x.dtype) for given, x in zip(arriving, outputs, strict=True)])
        results.append([*outputs, *(x.grad for x in own.values())])
    for actual, expected in zip(*results, strict=True):
        assert_near(expected + (actual - expected) / roundings, expected, dtype)


def compare_residual(device, half, shape, parts):
    vectors = [name for name in ("added", "scale", "weight", "bias") if name in parts]
    inputs = {name: torch.randn(shape[-1], device=device) for name in vectors}
    stream_dtype, dtype = (half if "half_stream" in parts else torch.float32), (None if "bare" in parts else half)
    inputs["residual"] = (2 * torch.randn(shape, device=device) + 3).to(stream_dtype)
    if "branch" in parts:
        inputs["branch"] = torch.randn(shape, device=device).to(half)
    noise = torch.arange(shape[0], device=device).view(-1, 1, 1) % 3 * 0.75 if "noise" in parts else None

    def ours(residual, branch=None, added=None, scale=None, weight=None, bias=None):
        assert layer_norm.takes(residual, added, scale, weight, bias)
        branch = None if branch is None else layer_norm.Branch(branch, added, scale, noise, stream_dtype)
        norm = layer_norm.Norm(weight, bias, 0.1) if "norm" in parts else None
        return layer_norm.fused(residual, branch, norm, dtype)[: 1 if dtype is None else 2]

    def exact(residual, branch=0, added=0, scale=1, weight=None, bias=None):
        stream = residual + (branch + added) * scale * (1 if noise is None else noise)
        output = functional.layer_norm(stream, shape[-1:], weight, bias, 0.1) if "norm" in parts else stream.clone()
        return [stream, output][: 1 if dtype is None else 2]

    compare(ours, exact, inputs, half)


PARTS = [
    "norm weight bias half_stream",
    "norm",
    "branch added norm weight",
    "branch added scale noise",
    "branch noise bare half_stream",
    "branch added scale noise norm weight bias",
]


@pytest.mark.slow
@pytest.mark.parametrize("parts", PARTS)
def test_each_part_of_a_residual_has_pytorchs_values_and_gradients(device, half, parts):
    # Several tiles for each program and a last one that is not full; then a width that no vector load divides.
    for shape in [(3, 15, 136), (2, 3, 7)][: 2 if parts == PARTS[-1] else 1]:
        compare_residual(device, half, shape, parts.split())


def test_a_large_mean_does_not_spoil_the_variance(device):
    features = 1000 + torch.randn(4, 96, device=device)
    _, output = layer_norm.fused(features, None, layer_norm.Norm(None, None, 1e-6), torch.float32)
    assert_near(output, functional.layer_norm(features.double(), (96,), eps=1e-6), torch.float16)


def random_layers(device, half, *widths):
    """Return weights and biases that `half` holds exactly."""
    layers = {}
    for number, (inputs, outputs) in enumerate(zip(widths, widths[1:], strict=False)):  # noqa: RUF007
        layers[f"weight{number}"] = torch.randn(outputs, inputs, device=device) / inputs**0.5
        layers[f"bias{number}"] = torch.randn(outputs, device=device)
    return {name: values.to(half).float() for name, values in layers.items()}


def compare_linear(device, half, shape, width, pieces):
    inputs = random_layers(device, half, shape[-1], width) | {"x": torch.randn(shape, device=device).to(half)}
    compare(
        lambda x, weight0, bias0: linear.in_pieces(x, weight0, bias0, half, pieces),
        lambda x, weight0, bias0: functional.linear(x, weight0, bias0).chunk(pieces, -1),
        inputs,
        half,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "width", "pieces"), [(5, 7, 1), (1030, 8, 1), (70, 216, 3), (9, 10, 2)])
def test_a_linear_has_pytorchs_values_and_gradients(device, half, rows, width, pieces):
    compare_linear(device, half, (2, rows, 24), width, pieces)


def compare_mlp(device, half, shape, hidden, activation):
    def ours(x, weight0, bias0, weight1, bias1):
        first = nn.Module()
        first.weight, first.bias = weight0, bias0
        return [mlp.fused(x, first, activation, weight1, bias1, half)]

    def exact(x, weight0, bias0, weight1, bias1):
        return [functional.linear(REFERENCES[activation](functional.linear(x, weight0, bias0)), weight1, bias1)]

    inputs = random_layers(device, half, shape[-1], hidden, shape[-1])
    compare(ours, exact, inputs | {"x": torch.randn(shape, device=device).to(half)}, half, roundings=2)


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "hidden", "activation"), [(72, 136, "gelu"), (12, 70, "gelu_tanh")])
def test_an_mlp_has_pytorchs_values_and_gradients(device, half, inputs, hidden, activation):
    compare_mlp(device, half, (3, 47, inputs), hidden, activation)


def compare_attention(device, half, shape, heads, depth, shift=0):
    def ours(x, weight0, bias0):
        assert attention.takes(x, weight0, bias0, heads)
        return [attention.fused(x, weight0, bias0, heads, half)]

    def exact(x, weight0, bias0):
        packed = functional.linear(x, weight0, bias0)
        packed = packed + (packed.to(half) - packed).detach()  # softmax would magnify that rounding
        pieces = packed.unflatten(2, (3, heads, depth)).permute(2, 0, 3, 1, 4)
        return [functional.scaled_dot_product_attention(*pieces).transpose(1, 2).flatten(2)]

    inputs = random_layers(device, half, shape[-1], 3 * heads * depth)
    for piece, offset in zip(inputs["bias0"].chunk(3), (shift, -shift, 0), strict=True):
        piece.copy_((piece + offset).to(half))
    compare(ours, exact, inputs | {"x": torch.randn(shape, device=device).to(half)}, half, roundings=3 + 2 * shift)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "depth", "shift"), [(85, 64, 0), (64, 32, 0), (3, 32, 3)])
def test_attention_has_pytorchs_values_and_gradients(device, half, tokens, depth, shift):
    """With a `shift` all logits are far below those of the padding."""
    compare_attention(device, half, (2, tokens, 16), 2, depth, shift)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "parts"), [((70, 197, 768), PARTS[2] + " bias"), ((16, 3136, 96), PARTS[3])])
def test_the_kernels_are_right_at_the_sizes_of_real_models(shape, parts):
    compare_residual("cuda", torch.bfloat16, shape, parts.split())
    compare_linear("cuda", torch.bfloat16, shape, 3 * shape[-1], 3)
    compare_mlp("cuda", torch.bfloat16, shape, 4 * shape[-1], "gelu")
    compare_attention("cuda", torch.bfloat16, (70, 197, shape[-1]), 12, 64)
