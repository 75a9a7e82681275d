"""Lets a fused norm's backward kernel add the two gradients of an output that two layers read."""

from typing import Any

from torch import nn

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.patterns.batch_norm import ALIAS, NormLayer
from windtunnel.speedups.fused_kernels.patterns.bottleneck import BottleneckLayer
from windtunnel.speedups.fused_kernels.patterns.cancelled_bias import UnbiasedConvolution
from windtunnel.speedups.fused_kernels.patterns.conv_bias import BiasLayer
from windtunnel.speedups.fused_kernels.patterns.convolution import Convolution

LAYERS = ()
_READERS = NormLayer, BottleneckLayer, BiasLayer, Convolution, UnbiasedConvolution, nn.Conv2d


def for_second_consumer(value: Any) -> Any:
    """Return the alias that `norm.fused` gave with this tensor, unless the tensor has been changed in place since.

    The gradients of the two consumers then reach the kernel separately, and it adds them in float32. A hook on the
    tensor would see only one of them.
    """
    alias, version = getattr(value, ALIAS, (None, None))
    if alias is None or value._version != version or value._backward_hooks or value.retains_grad:
        return value
    return alias


def rewrite(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        consumers = [user for user in node.users if editor.layer(user, *_READERS) is not None]
        if len(node.users) > 1 and consumers:
            last = max(consumers)
            with editor.graph.inserting_before(last):
                last.replace_input_with(node, editor.graph.call_function(for_second_consumer, (node,)))
