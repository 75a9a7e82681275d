"""LayerNorm, and in its graph each residual addition, with the layer scale and stochastic depth before it.

An addition also writes what its first reader needs: the LayerNorm of the sum, or a convolution's half-precision input.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from windtunnel.speedups.fused_kernels.editor import Editor, only_consumer
from windtunnel.speedups.fused_kernels.nodes import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    first_reader,
    is_call,
    is_changed_in_place,
    layer_norms,
    permutes,
    reads_shape,
)
from windtunnel.speedups.fused_kernels.patterns.attention import SelfAttention
from windtunnel.speedups.fused_kernels.patterns.linear import LinearLayer, SplitLinear
from windtunnel.speedups.fused_kernels.patterns.mlp import MlpLayer
from windtunnel.speedups.fused_kernels.patterns.packed_attention import PackedAttention
from windtunnel.speedups.fused_kernels.patterns.residual_layers import (
    Addition,
    LayerNormLayer,
    NormArguments,
    ResidualLayer,
    Step,
)
from windtunnel.speedups.fused_kernels.patterns.stochastic_depth import drop_of
from windtunnel.speedups.fused_kernels.patterns.transformer import FROM_PARAMETER

LAYERS = (nn.LayerNorm,)
_PROJECTIONS = LinearLayer, MlpLayer, SelfAttention
_CASTING = *_PROJECTIONS, SplitLinear, PackedAttention, nn.Linear, nn.Conv2d
# What only moves values, so that it makes no difference whether they are cast before or after.
_MOVES = (
    *("permute", "transpose", "reshape", "view", "flatten", "contiguous"),
    *(torch.permute, torch.flatten, torch.roll, functional.pad, operator.getitem),
)


class _Branch(NamedTuple):
    """The nodes that lead from `source` to an operand of an addition."""

    source: fx.Node
    run: list[fx.Node]
    steps: tuple[Step, ...] = ()
    scale: fx.Node | None = None
    drop: nn.Module | None = None


def rewrite(editor: Editor) -> None:
    if not layer_norms(editor.graph):
        return
    for node in list(editor.graph.nodes):
        if is_call(node, operator.add, operator.iadd, torch.add) and _has_two_operands(node):
            _fuse_addition(editor, node)
    for node in layer_norms(editor.graph):
        _fuse_norm(editor, node)


def _has_two_operands(node: fx.Node) -> bool:
    return len(node.args) == 2 and list(node.args) == node.all_input_nodes and not node.kwargs


def _fuse_addition(editor: Editor, adding: Any) -> None:
    branch_first = adding.args[0] is adding.prev or adding.target is operator.iadd
    operand, residual = adding.args if branch_first else reversed(adding.args)
    branch, norming = _branch(operand, residual, adding), _norm_after(adding)
    alone = branch.source is not residual and set(branch.source.users) <= {*branch.run, adding}
    projection = editor.layer(branch.source, *_PROJECTIONS) if alone else None
    if not (projection or branch.scale or branch.drop or norming):
        return
    if adding.target is operator.iadd and not (projection or branch.scale):  # it would change a tensor of the caller's
        return
    if "permute" in branch.steps and len(norming) == 1:  # that LayerNorm is not one of channels
        norming = []
    reader = first_reader(adding)
    casts = editor.layer(reader, nn.Conv2d) is not None
    channels_first = "permute" in branch.steps or len(norming) == 2 or casts
    addition = Addition(adding.target, branch_first, branch.steps, branch.drop, channels_first)
    norm, given = _norm_layer(editor, norming[-1]) if norming else (None, ())
    if projection is not None:
        # A bias belongs to the last dimension, which is the kernel's channels unless the images are permuted for it.
        projection.leaves_bias = "permute" in branch.steps or not channels_first
    fused = ResidualLayer(adding.meta["owner"], addition, norm, casts, editor.state)
    call = editor.replace([*branch.run, adding], fused, (branch.source, branch.scale, residual, *given))
    stream, second = _unpack(call)
    if norming:
        norming[-1].replace_all_uses_with(second)
        for node in reversed(norming):
            editor.graph.erase_node(node)
    elif casts and reader is not None:
        reader.replace_input_with(stream, second)


def _fuse_norm(editor: Editor, node: Any) -> None:
    source = node.args[0]
    if is_changed_in_place(source):  # autocast's float32 copy allows that, but the kernel keeps the input itself
        return
    norm, given = _norm_layer(editor, node)
    call = editor.replace([node], norm, (source, *given))
    output, alias = _unpack(call, (1, 0))
    for user in list(source.users):
        if user > output and user > alias and editor.layer(user, ResidualLayer) and user.args[2] is source:
            user.update_arg(2, alias)


def _unpack(call: fx.Node, order: tuple[int, int] = (0, 1)) -> tuple[fx.Node, fx.Node]:
    """Return the two results of a call in this order. Its readers so far get the first of them."""
    readers = list(call.users)
    with call.graph.inserting_before(call.next):
        first, second = (call.graph.call_function(operator.getitem, (call, place)) for place in order)
    for reader in readers:
        reader.replace_input_with(call, first)
    return first, second


def _branch(operand: fx.Node, residual: fx.Node, adding: fx.Node) -> _Branch:
    """Walk back from the addition over what directly precedes it, and is read by nothing else."""
    branch = _Branch(operand, [])
    while True:
        node: Any = branch.source
        after = [*branch.run, adding]
        if node is residual or node.next is not after[0] or not set(node.users) <= set(after):
            return branch
        run, step = [node], None
        if (drop := drop_of(node)) is not None:
            while run[0].prev is not node.args[0] and drop_of(run[0].prev) is drop:
                run.insert(0, run[0].prev)
            step, longer = "drop", branch._replace(source=node.args[0], drop=drop)
        elif permutes(node, TO_CHANNELS_FIRST):
            step, longer = "permute", branch._replace(source=node.args[0])
        elif is_call(node, operator.mul, torch.mul, "mul") and _has_two_operands(node):
            source, scale = sorted(node.args, key=lambda given: bool(given.meta.get(FROM_PARAMETER)))
            if scale.meta.get(FROM_PARAMETER):
                step, longer = "scale", branch._replace(source=source, scale=scale)
        if step is None or step in branch.steps:
            return branch
        branch = longer._replace(run=[*run, *branch.run], steps=(step, *branch.steps))  # type: ignore[arg-type]


def _norm_after(adding: fx.Node) -> list[fx.Node]:
    """Return the LayerNorm that is the first to read the sum, after the permutation between the two if there is one."""
    run: list[Any] = [first_reader(adding)]
    if permutes(run[0], TO_CHANNELS_LAST):
        run.append(only_consumer(run[0]))
    if not is_call(run[-1], functional.layer_norm) or run[-1].args[0] is not (adding, *run)[-2]:
        return []
    others = (given for given in run[-1].all_input_nodes if given is not run[-1].args[0])
    movable = all(given.meta.get(FROM_PARAMETER) for given in others)
    return run if movable and not is_changed_in_place(adding) else []


def _norm_layer(editor: Editor, node: fx.Node) -> tuple[LayerNormLayer, NormArguments]:
    layer = LayerNormLayer(node.meta["owner"], _is_only_cast(editor, node), editor.state)
    return layer, NormArguments(*node.args[1:], **node.kwargs)


def _is_only_cast(editor: Editor, node: fx.Node) -> bool:
    """Return whether autocast would cast these values to half precision before any arithmetic."""

    def casts(user: fx.Node) -> bool:
        if reads_shape(user) or editor.layer(user, *_CASTING) is not None:
            return True
        moves = is_call(user, *_MOVES) or editor.layer(user, nn.Flatten) is not None
        return moves and user.args[0] is node and _is_only_cast(editor, user)

    return all(map(casts, node.users))
