"""The patterns of transformers and ConvNeXt, in the libraries' blocks and in hand-written ones."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torchvision.models import convnext, vision_transformer

from windtunnel.speedups.comparison import relative_error
from windtunnel.speedups.errors import CannotUse
from windtunnel.speedups.fused_kernels.checks import FusionCheck
from windtunnel.speedups.fused_kernels.patterns import rewrite
from windtunnel.speedups.fused_kernels.state import FusionState
from windtunnel.speedups.fused_kernels.switch import Fusion
from windtunnel.speedups.fused_kernels.tracing import traced
from windtunnel.speedups.kernels import layer_norm, linear, mlp
from windtunnel.speedups.model_state.state import ModelState
from windtunnel.workloads.classifier.training.evaluation import evaluating

IMAGES, TOKENS = (4, 3, 16, 16), (4, 5, 16)
# For what does not depend on the device. A GPU would compile kernels for each case.
interpreted = pytest.mark.parametrize("device", ["interpreter"], indirect=True)


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return functional.layer_norm(x, self.weight.shape, self.weight, None, 1e-5)


class Block(nn.Module):
    """Its pass is the function given."""

    def __init__(self, function):
        super().__init__()
        self.function, self.norm, self.own_norm = function, nn.LayerNorm(16), OwnNorm()
        self.qkv, self.linear = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 32, bias=False), nn.GELU("tanh"), nn.Linear(32, 16), nn.Dropout(0.0))
        self.attention, self.scale = nn.MultiheadAttention(16, 2), nn.Parameter(torch.ones(16))
        self.per_token = nn.Parameter(torch.ones(5, 1))

    def forward(self, x):
        return self.function(self, x)


def language_model_block(net, x):
    normalised = net.own_norm(x)
    batch, tokens, width = normalised.size()
    pieces = net.qkv(normalised).split(16, dim=2)
    query, key, value = (pieces[n].view(batch, tokens, 2, width // 2).transpose(1, 2) for n in range(3))
    mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    x = x + net.linear(mixed.transpose(1, 2).contiguous().view(batch, tokens, width))
    return x + net.mlp(net.norm(x))


def torchvision_vit():
    return vision_transformer.VisionTransformer(16, 8, 2, 1, 32, 32, num_classes=5)


def torchvision_convnext():
    stages = [convnext.CNBlockConfig(8, 16, 2), convnext.CNBlockConfig(16, None, 1)]
    return convnext.ConvNeXt(stages, stochastic_depth_prob=0.5, num_classes=5)


def from_timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=5, drop_path_rate=0.5, **options)


SMALL = {"img_size": 16, "embed_dim": 32}
timm_vit = partial(from_timm, "vit_tiny_patch16_224", **SMALL, patch_size=8, depth=2, num_heads=1, init_values=0.1)
timm_convnext = partial(from_timm, "convnext_tiny", depths=(2, 1, 0, 0), dims=(8, 16, 16, 16), output_stride=8)
timm_swin = partial(from_timm, "swin_tiny_patch4_window7_224", **SMALL, depths=(2,), num_heads=(2,), window_size=2)


def prepared(model, shape, device):
    """Give the weights sizes at which every branch matters, which layer scale and a head of zeros would not."""
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.7 if weight.squeeze().dim() == 1 else weight[0].numel() ** -0.5)
    inputs = torch.randn(shape, device=device)
    return model.to(device, memory_format=torch.channels_last), inputs


def forward(fusion, inputs):
    with torch.autocast(inputs.device.type, torch.float16), fusion.applied():
        outputs = fusion.model(inputs)
    return outputs, outputs.float().sin().mean()


def assert_same_pass(model, inputs):
    """Return the layers that a kernel ran for. Without the kernels, the rewritten model must be the plain one."""
    fusion, results = Fusion(model, None), {}
    for mode in ("plain", "references", "kernels"):
        model.zero_grad()
        torch.manual_seed(1)
        with fusion.running(mode):
            outputs, loss = forward(fusion, inputs)
            (64 * loss).backward()
        results[mode] = {"outputs": outputs} | {n: x.grad for n, x in model.named_parameters() if x.grad is not None}
    assert torch.equal(results["references"]["outputs"], results["plain"]["outputs"])
    assert results["kernels"].keys() == results["plain"].keys()
    for name, expected in results["plain"].items():
        actual = results["kernels"][name]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert expected.isfinite().all()
        assert relative_error(actual, expected) < 0.02, name
    return fusion.state.ran


def calls(model):
    """Count the fused layers of the model's graph, with a mark for each part that they have taken in."""
    rewrite(graph := traced(model), FusionState(None))
    found = Counter()
    for layer in (graph.get_submodule(node.target) for node in graph.graph.nodes if node.op == "call_module"):
        marks = [name for name in ("leaves_bias", "casts", "norm") if getattr(layer, name, None)]
        steps = layer.addition.steps if hasattr(layer, "addition") else ()
        found[" ".join([type(layer).__name__, *steps, *marks])] += 1
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "shape", "expected"),
    [
        (torchvision_vit, IMAGES, {"SelfAttention leaves_bias": 2, "ResidualLayer norm": 5, "PatchEmbedding": 1}),
        (torchvision_convnext, IMAGES, {"ResidualLayer permute scale drop casts": 1, "LayerNormLayer casts": 4}),
        (timm_vit, IMAGES, {"PackedAttention": 2, "ResidualLayer scale drop norm": 2, "MlpLayer leaves_bias": 2}),
        (timm_convnext, IMAGES, {"ResidualLayer permute scale drop norm": 2, "MlpLayer leaves_bias": 3}),
        (timm_swin, IMAGES, {"SplitLinear": 2, "LayerNormLayer casts": 4, "ResidualLayer drop": 2}),
        (partial(Block, language_model_block), TOKENS, {"SplitLinear": 1, "LinearLayer leaves_bias": 1}),
        (partial(nn.TransformerEncoderLayer, 16, 2, 32, 0.0), TOKENS, {"SelfAttention leaves_bias": 1}),
    ],
    ids=["vit", "convnext", "timm-vit", "timm-convnext", "timm-swin", "hand-written", "encoder-layer"],
)
@interpreted
def test_a_transformer_trains_as_it_does_plainly(device, build, shape, expected):
    model, inputs = prepared(build(), shape, device)
    found, ran = calls(model), assert_same_pass(model, inputs)
    assert {name: found[name] for name in expected} == expected, found
    used = (x for x in model.modules() if isinstance(x, nn.Linear | nn.LayerNorm) and x.weight.grad is not None)
    assert set(used) <= ran


def adds_in_place(net, x):
    x = net.linear(x)
    x += net.mlp(net.norm(x.clone()))
    return x


def changes_the_sum_before_its_norm(net, x):
    x = x + net.linear(x)
    x.view(-1).mul_(2).add_(torch.ones_like(x).cumsum(2).view(-1))
    return net.norm(x)


def adds_to_an_alias(net, x):
    kept = x = net.linear(x)
    x += net.scale * net.mlp(net.norm(x.clone()))
    return kept


def reads_the_branch_again(net, x):
    branch = net.linear(x)
    return net.norm(x + branch) * branch


def reads_the_attention_weights(net, x):
    mixed, weights = net.attention(x, x, x)
    return net.norm(mixed) * weights[0, 0, 0]


def attends_without_naming_the_weights(net, x):
    mixed, _ = net.attention(x, x, value=x)
    return net.norm(x + mixed)


@pytest.mark.parametrize(
    "function",
    [
        adds_in_place,
        changes_the_sum_before_its_norm,
        adds_to_an_alias,
        reads_the_branch_again,
        reads_the_attention_weights,
        attends_without_naming_the_weights,
        lambda net, x: net.norm(net.attention(x, x.flip(0), x)[0]),
        lambda net, x: net.norm(net.attention(x, x, x, attn_mask=x[:4, 0, :4])[0]),
        lambda net, x: net.norm(x + net.per_token * net.linear(x)),
        lambda net, x: net.norm((y := net.linear(x)) + net.scale * y),
        lambda net, x: net.norm((y := net.linear(x) * net.scale) + y * net.per_token),
        lambda net, x: net.norm(x[:1] + net.linear(x)),
        lambda net, x: net.norm(torch.add(x, net.linear(x), alpha=3)),
        lambda net, x: net.norm(x.shape[0] + net.linear(x)),
        lambda net, x: net.linear(y := net.norm(x)) + y,
        lambda net, x: net.linear(functional.layer_norm(x, (5, 16))),
        lambda net, x: net.qkv(net.norm(x[None])).chunk(3, dim=2)[1],
        lambda net, x: net.linear(net.norm(x.transpose(0, 1))).relu_(),
    ],
)
@interpreted
def test_what_only_resembles_a_pattern_keeps_its_meaning(device, function):
    assert_same_pass(*prepared(Block(function), TOKENS, device))


def picks_a_backend(net, x):
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(net.norm(x), x, x)


@pytest.mark.parametrize("function", [picks_a_backend, lambda net, x: checkpoint(net.mlp, x, use_reentrant=False)])
def test_a_context_that_a_graph_would_lose_is_not_traced(function):
    assert traced(Block(function)) is None


def warm_up(model, inputs):
    fusion = Fusion(model, None)
    check = FusionCheck(fusion, partial(evaluating, model), ModelState(model, copy_tensors=True))
    check.check_tracing(run := partial(forward, fusion, inputs))
    check.check_kernels(run)
    check.check_kernels(run, training=False)
    return fusion.state.ran


@pytest.mark.gpu
@pytest.mark.parametrize("build", [torchvision_convnext, timm_vit], ids=["convnext", "timm-vit"])
def test_a_transformer_trains_on_a_gpu_as_it_does_plainly(build):
    torch.manual_seed(0)
    assert assert_same_pass(*prepared(build(), IMAGES, "cuda"))


@pytest.mark.slow
def test_the_warm_up_passes_a_transformer_with_dropout(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3, batch_first=True, norm_first=True)
    assert layer.self_attn.out_proj in warm_up(*prepared(layer, TOKENS, device))


def scaled(result):
    """Spoil a tensor, or the last of several."""
    if isinstance(result, list | tuple):
        return [*result[:-1], scaled(result[-1])]
    return None if result is None else 1.5 * result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name", "why"),
    [
        (layer_norm, "fused", "the output of model"),
        (linear, "in_pieces", "the output of model"),
        (mlp, "fused", "the output of model"),
        (linear, "weight_gradient", "the gradient of model"),
    ],
)
@interpreted
def test_the_warm_up_refuses_a_wrong_kernel(device, monkeypatch, module, name, why):
    real = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: scaled(real(*given)))
    with pytest.raises(CannotUse, match=why):
        warm_up(*prepared(Block(language_model_block), TOKENS, device))
