"""Simplifies a graph that has a LayerNorm, so that the transformer patterns find their layers side by side."""

from torch import fx, nn
from torch.nn import functional

from windtunnel.speedups.fused_kernels.editor import Editor
from windtunnel.speedups.fused_kernels.nodes import is_call, layer_norms, reads_shape

LAYERS = (nn.LayerNorm,)
FROM_PARAMETER = "from_parameter"  # in the `meta` of a node that is a parameter, or a view or the shape of one


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.LayerNorm):
        _as_function(editor, node)
    if layer_norms(editor.graph):
        _drop_idle_dropout(editor)
        _read_parameters_first(editor)


def _as_function(editor: Editor, node: fx.Node) -> None:
    """Give nn.LayerNorm the form that tracing gives its subclasses."""
    layer, graph = editor.layer(node, nn.LayerNorm), editor.graph
    with graph.inserting_before(node):
        present = (name for name in ("weight", "bias") if getattr(layer, name) is not None)
        vectors = {name: graph.get_attr(f"{node.target}.{name}") for name in present}
        call = graph.call_function(
            functional.layer_norm, (node.args[0], layer.normalized_shape), {**vectors, "eps": layer.eps}
        )
    call.meta["owner"] = layer
    node.replace_all_uses_with(call)
    graph.erase_node(node)


def _drop_idle_dropout(editor: Editor) -> None:
    for node in editor.calls(nn.Dropout):
        layer = editor.layer(node, nn.Dropout)
        if (layer.p == 0 or not layer.training) and isinstance(given := node.args[0], fx.Node):
            node.replace_all_uses_with(given)
            editor.graph.erase_node(node)


def _read_parameters_first(editor: Editor) -> None:
    start = next(node for node in editor.graph.nodes if node.op != "placeholder")
    for node in list(editor.graph.nodes):
        if node.op == "get_attr":
            path, _, name = str(node.target).rpartition(".")
            found = isinstance(getattr(editor.module.get_submodule(path), name), nn.Parameter)
        else:
            views = is_call(node, "view", "reshape", "unsqueeze") or reads_shape(node)
            found = views and all(given.meta.get(FROM_PARAMETER) for given in node.all_input_nodes)
        node.meta[FROM_PARAMETER] = found
        if found and node is start:
            start = node.next
        elif found:
            start.prepend(node)
