"""`torch.autograd.grad`, as physics-informed networks and gradient penalties call it in the middle of a step."""

from typing import Any

import torch
from torch import Tensor

from fulltilt.engine import internals
from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.graph.values import Graph, Value, current_graph, inputs_of, leading_to
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.readers.arguments import (
    Spellings,
    check_each_time,
    current_reading,
    is_deferred,
    require_floats,
)
from fulltilt.engine.ops.differentiating import differentiate
from fulltilt.engine.ops.formulas import Fill
from fulltilt.engine.ops.views import Reshape, detach


def _grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: Any = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Value, ...]:
    require(only_inputs and not is_grads_batched and len(set(outputs)) == len(outputs), NO_KERNEL)
    require(all(each.requires_grad for each in (*outputs, *inputs)) and all(map(is_deferred, outputs)), NO_KERNEL)
    given = [None] * len(outputs) if grad_outputs is None else grad_outputs
    given = [given] if type(given) is Value else given
    nodes = leading_to(current_reading().nodes, outputs)
    sources = [each for each in inputs_of(nodes) if each.requires_grad]
    check_each_time(_has_no_path_outside, [*sources, *(each for each in inputs if not is_deferred(each))], len(sources))

    outer = current_graph()
    with Graph(bool(create_graph), outer.labels).active() as graph:
        upstream = {output: _seed(output, each) for output, each in zip(outputs, given, strict=True)}
        found = differentiate(nodes, upstream, dict.fromkeys(inputs), in_primitives=True)
        require(len(found) == len(set(inputs)), "an input is not used")
        results = tuple(Reshape(each.shape)(found[each]) if create_graph else detach(found[each]) for each in inputs)
    outer.nodes += graph.nodes
    for result, each in zip(results, inputs, strict=True):
        result.strides = strides.like_input(each.shape, each)
    return results


def _seed(output: Value, given: Value | None) -> Value:
    if given is None:
        require(output.numel() == 1, WRONG_SHAPES)
        return Fill(output.shape, 1.0)()
    require_floats(given)
    require(given.shape == output.shape, WRONG_SHAPES)
    return given


def _has_no_path_outside(*arguments: Any) -> bool:
    """Whether nothing beyond the deferred calls adds to the gradients, or wants to see them."""
    *tensors, count = arguments
    sources: list[Tensor] = tensors[: int(count)]
    wanted: list[Tensor] = tensors[int(count) :]
    if any(internals.tensor_hooks(each)[0] or each.retains_grad for each in wanted):
        return False
    return all(each.is_leaf or (len(wanted) == 1 and each is wanted[0]) for each in sources) or not wanted


SPELLINGS: Spellings = [(_grad, [torch.autograd.grad])]
