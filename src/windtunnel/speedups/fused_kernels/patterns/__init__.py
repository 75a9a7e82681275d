"""The runs of layers that a kernel can replace, one in each file.

A file has `LAYERS`, the classes that make a module worth tracing, and `rewrite(editor)`, which replaces its runs with a
module of its own. That module falls back to PyTorch for inputs that its kernel does not take, and when `state.kernels`
is false. It gives its output to `state.watched` either way, and adds the model's layer to `state.ran` if a kernel ran.
"""

from torch import fx, nn

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.nodes import keep_operands
from windtunnel.speedups.fused_kernels.patterns import (
    attention,
    batch_norm,
    bottleneck,
    cancelled_bias,
    concatenation,
    conv_bias,
    conv_pool,
    convolution,
    depthwise,
    identity,
    linear,
    mlp,
    norm_subclass,
    packed_attention,
    patch_embedding,
    pooling,
    residual,
    rgb_conv,
    second_consumer,
    squeeze_excitation,
    stochastic_depth,
    transformer,
)
from windtunnel.speedups.fused_kernels.state import FusionState

# In the order in which they are applied: each sees the modules that those before it have put in the graph.
PATTERNS = (
    identity,
    transformer,
    attention,
    mlp,
    linear,
    packed_attention,
    residual,
    patch_embedding,
    norm_subclass,
    concatenation,
    squeeze_excitation,
    stochastic_depth,
    depthwise,
    batch_norm,
    rgb_conv,
    conv_pool,
    bottleneck,
    cancelled_bias,
    conv_bias,
    convolution,
    pooling,
    second_consumer,
)
LAYERS: tuple[type[nn.Module], ...] = tuple(kind for pattern in PATTERNS for kind in pattern.LAYERS)


def rewrite(module: fx.GraphModule, state: FusionState) -> bool:
    """Replace the layers in place, and return whether there were any."""
    editor = Editor(module, state)
    for pattern in PATTERNS:
        pattern.rewrite(editor)
    keep_operands(module.graph)
    module.recompile()
    return editor.replaced > 0
