"""Lets tensors stay channels-last between our ops, and restores PyTorch's strides wherever they could be noticed."""

from torch.fx import Graph, Node

from fulltilt.engine.graph.calls import has_sole_reader, is_layout_blind, is_view, readers, returns_its_input
from fulltilt.engine.graph.examples import eager_order, objection
from fulltilt.engine.ops.base import Op
from fulltilt.engine.ops.layout import Restore


def restore_layouts(graph: Graph) -> None:
    loose: set[Node] = set()  # tensors whose layout may differ from PyTorch's
    for node in list(graph.nodes):
        if not _inherits_layout(node, loose):
            continue
        if all(_accepts_any_layout(reader, node) for reader in readers(node)):
            loose.add(node)
            continue
        # One copy for all readers, so that they still see each other's changes in place.
        users = list(node.users)
        with graph.inserting_after(node):
            restored = graph.call_function(Restore(eager_order(node)), (node,))
        restored.meta = dict(node.meta)
        for user in users:
            user.replace_input_with(node, restored)


def _inherits_layout(node: Node, loose: set[Node]) -> bool:
    if isinstance(node.target, Op):
        return True
    sources = node.all_input_nodes[:1] if _shares_memory(node) else node.all_input_nodes
    return not loose.isdisjoint(sources)


def _accepts_any_layout(reader: Node, tensor: Node) -> bool:
    if isinstance(reader.target, Op):
        return True
    if objection(reader) or not (is_layout_blind(reader) or is_view(reader)):
        return False
    # Restoring the reader's result makes a copy, which must not cut anyone off from changes to the tensor.
    return not _shares_memory(reader) or reader.all_input_nodes[0] is not tensor or has_sole_reader(tensor)


def _shares_memory(node: Node) -> bool:
    """Whether the result lies in the memory of the first argument."""
    return is_view(node) or returns_its_input(node)
