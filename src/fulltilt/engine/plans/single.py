"""Runs one op by itself, for an op's PyTorch definition that needs the kernels' own random mask."""

from typing import Any

from torch import Tensor

from fulltilt.engine import internals
from fulltilt.engine.graph.symbols import Scope, current_variables
from fulltilt.engine.graph.values import Graph, Value, cost_of
from fulltilt.engine.plans.assembly import assemble
from fulltilt.engine.plans.lowering import Lowering, with_widening
from fulltilt.engine.plans.scheduling import joined


def run_now(op: Any, *tensors: Tensor | None) -> Any:
    """Its results, which have no gradient."""
    with internals.without_function_modes(), Scope(current_variables()).active() as scope:
        values = [None if each is None else Value(each.shape, each.dtype, False, each.stride()) for each in tensors]
        with Graph(False).active() as graph:
            results = op(*values)
        lowering = Lowering()
        inputs = [lowering.add_input(value) for value in values if value is not None]
        made = lowering.lower(graph.nodes)
        outputs = [lowering.deliver(each, None, made) for each in (results if type(results) is tuple else [results])]
        plan = assemble(
            joined(with_widening(made), {each.buffer for each in outputs}), inputs, outputs, cost_of(graph.nodes)
        )
        numbers = scope.calculation().evaluate(scope.variables)
        assert numbers is not None
        found = plan.run(numbers, [each for each in tensors if each is not None], None, None)
    return tuple(found) if type(results) is tuple else found[0]
