"""Lets tensors stay channels-last between our ops, and restores PyTorch's strides wherever they could be noticed."""

from torch.fx import Graph, Node

from fulltilt.engine.graph.calls import is_layout_blind, is_view, readers, returns_its_input
from fulltilt.engine.graph.examples import eager_order, objection
from fulltilt.engine.ops.base import Op
from fulltilt.engine.ops.layout import Restore


def restore_layouts(graph: Graph) -> None:
    loose: set[Node] = set()  # tensors whose layout may differ from PyTorch's
    for node in list(graph.nodes):
        if not isinstance(node.target, Op) and loose.isdisjoint(node.all_input_nodes):
            continue
        if not _may_be_loose(node):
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


def _may_be_loose(node: Node) -> bool:
    return objection(node) is None and (isinstance(node.target, Op) or is_layout_blind(node) or is_view(node))


def _accepts_any_layout(reader: Node, tensor: Node) -> bool:
    if not _may_be_loose(reader):
        return False
    if isinstance(reader.target, Op) or not (is_view(reader) or returns_its_input(reader)):
        return True
    # The result shares memory with the reader's first argument. Restoring it later makes a copy, which must not cut
    # anyone off from changes to that memory.
    return reader.args[0] is not tensor or len(readers(tensor)) == 1
