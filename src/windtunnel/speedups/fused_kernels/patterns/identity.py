"""Drops nn.Identity, which would separate the layers of a run."""

from torch import fx, nn

from windtunnel.speedups.fused_kernels.editor import Editor

LAYERS = ()


def rewrite(editor: Editor) -> None:
    for node in editor.calls(nn.Identity):
        if isinstance(given := node.args[0], fx.Node):
            node.replace_all_uses_with(given)
            editor.graph.erase_node(node)
