"""Reads the arguments of a pooling layer or function as a `Window`, for the patterns that pool."""

from typing import Any

from torch import fx, nn
from torch.nn import functional

from windtunnel.speedups.fused_kernels.editor import Editor, follower
from windtunnel.speedups.kernels import pool
from windtunnel.speedups.kernels.pool import Window

_MAX = {"kernel_size": 0, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
_AVERAGE = {"kernel_size": 0, "stride": None, "padding": 0, "ceil_mode": False, "count_include_pad": True}
_DEFAULTS: dict[Any, dict[str, Any]] = {  # in the order of the functions' arguments
    **dict.fromkeys((nn.MaxPool2d, functional.max_pool2d), _MAX),
    **dict.fromkeys((nn.AvgPool2d, functional.avg_pool2d), _AVERAGE | {"divisor_override": None}),
}


def window_of(editor: Editor, node: Any) -> Window | None:
    """Return the window, if the node pools in a way that the kernels cover."""
    if (layer := editor.layer(node, nn.MaxPool2d, nn.AvgPool2d)) is not None:
        given = {name: getattr(layer, name) for name in _DEFAULTS[type(layer)]}
    elif isinstance(node, fx.Node) and node.op == "call_function" and node.target in _DEFAULTS and node.args:
        defaults = _DEFAULTS[node.target]
        given = defaults | dict(zip(defaults, node.args[1:], strict=False)) | node.kwargs
    else:
        return None
    size, stride, padding = map(pair, (given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"]))
    unusual = pair(given.get("dilation", 1)) != (1, 1) or given.get("return_indices")
    if not (size and stride and padding) or unusual or given.get("divisor_override") is not None:
        return None
    ceil_mode, counts_padding = given["ceil_mode"], given.get("count_include_pad", True)
    window = Window(size, stride, padding, ceil_mode, "count_include_pad" in given, counts_padding)
    return window if type(ceil_mode) is type(counts_padding) is bool and pool.suits(window) else None


def take_max_pool(editor: Editor, run: list[fx.Node]) -> Window | None:
    """Add the max-pool that directly follows the run to it, and return its window."""
    window = window_of(editor, follower(run[-1]))
    if window is None or window.averages:
        return None
    run.append(run[-1].next)
    return window


def pair(value: Any) -> tuple[int, int] | None:
    sides = tuple(value) if isinstance(value, tuple | list) else (value, value)
    return (sides[0], sides[1]) if len(sides) == 2 and all(type(side) is int for side in sides) else None
