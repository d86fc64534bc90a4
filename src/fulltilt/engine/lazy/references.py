"""Runs nodes in plain PyTorch: for a double backward that no plan can take, and after a fault of the engine's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fulltilt.engine.extension import HALVES
from fulltilt.engine.graph.symbols import Scope, fixed
from fulltilt.engine.graph.values import Node, Value, inputs_of


def run_references(nodes: Sequence[Node], inputs: Sequence[Tensor], is_repeat: bool) -> dict[Value, Tensor]:
    """The tensor of each value, with 16-bit floats widened. A repeat leaves running statistics alone."""
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Through aliases, so that an input computed from another one gets only its own share of a gradient.
        # Not view_as: it changes the stride of a batch of one, and PyTorch's batch norm then misreads the layout.
        tensors: dict[Any, Any] = dict(zip(inputs_of(nodes), map(torch.ops.aten.alias, inputs), strict=True))
        narrow = {value: tensor for value, tensor in tensors.items() if tensor.dtype in HALVES}
        tensors |= {value: tensor.float() for value, tensor in narrow.items()}
        for node in nodes:
            given = node.op.without_changes(node.inputs) if is_repeat else node.inputs
            with torch.set_grad_enabled(node.is_differentiable()):
                results = node.op.reference(*map(tensors.get, given))
            tensors.update(zip(node.outputs, results if type(results) is tuple else [results], strict=False))
            for value in narrow.keys() & {given[place] for place in node.op.changes}:
                narrow[value].copy_(tensors[value])
    return tensors


class InPytorch:
    """Takes the place of a piece."""

    size, plan = 1, None

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
        self._nodes, self.inputs, self.outputs = nodes, inputs_of(nodes), outputs

    def finish(self, run: Any, tensors: Sequence[Tensor], made: list[Tensor]) -> None:
        with Scope(run.variables).active():
            found = run_references(self._nodes, tensors, is_repeat=False)
            layouts = [fixed((each.shape, each.strides)) for each in self.outputs]
        made += [
            _with_layout(found[value], value, *layout) for value, layout in zip(self.outputs, layouts, strict=True)
        ]


def _with_layout(tensor: Tensor, value: Value, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    if value.base is not None and 0 in strides:
        return tensor.to(value.stored)
    return tensor.new_empty_strided(shape, strides, dtype=value.stored).copy_(
        tensor if value.requires_grad else tensor.detach()
    )
