"""One layer of an RNN, a GRU or an LSTM, in one direction or both."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from fulltilt._native import Cell, Kernel
from fulltilt.engine.graph.shapes import Shape
from fulltilt.engine.graph.terms import Term
from fulltilt.engine.graph.values import Node
from fulltilt.engine.ops.base import Context, Layer, kept_by_pytorch
from fulltilt.engine.ops.choosing import choose_method, choose_multiplier
from fulltilt.engine.ops.methods import Goal, Method, plain_problem
from fulltilt.engine.ops.multiplying import multiply
from fulltilt.engine.ops.product import sum_rows
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty
from fulltilt.engine.plans.steps import Changed, Written

GATES = {Cell.tanh: 1, Cell.relu: 1, Cell.gru: 3, Cell.lstm: 4}

_NO_TENSORS, _NO_GRADIENTS = [None] * 7, [None] * 4  # of a direction that is not there


class _Direction(NamedTuple):
    input_weight: Array
    hidden_weight: Array
    gates: Array
    kept: Array
    previous: Any


@dataclass(frozen=True, eq=False)
class RecurrentLayer(Layer):
    """Called with the rows and batch sizes of a packed sequence, the first hidden state and memory, and the weights.

    Those are four a direction, in PyTorch's order. Memory and biases may be None, and so may the batch sizes if every
    step has the whole batch. It gives the rows, and each of the final states.
    """

    cell: Cell

    def outputs(self, *inputs: Any) -> list[tuple[Shape, torch.dtype]]:
        return super().outputs(*inputs) + [(state.shape, torch.float32) for state in inputs[2:4] if state is not None]

    def output_shape(self, *inputs: Any) -> Shape:
        directions, _, size = inputs[2].shape
        return inputs[0].shape[0], directions * size

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        rows, batch_sizes, *weights = (each and steps.arranged(each) for each in (*inputs[:2], *inputs[4:]))
        kept_by_pytorch(*inputs[4:])
        states, method = [each and _own_copy(each) for each in inputs[2:4]], self._method(*inputs)
        (_, batch, size), count = inputs[2].shape, rows.shape[0]
        directions, tensors = list[_Direction](), list[Any]()
        for first in range(0, len(weights), 4):
            input_weight, hidden_weight, input_bias, hidden_bias = weights[first : first + 4]
            gates, kept = _product(Goal.targets, rows, input_weight, input_bias), empty((count, size))
            previous = empty((count, size)) if any(ctx.needs_input_grad) else None
            own_states = _parts(states, len(directions))
            tensors.append((Changed(gates), Written(kept), Written(previous), own_states, hidden_weight, hidden_bias))
            directions.append(_Direction(input_weight, hidden_weight, gates, kept, previous))
        length = batch_sizes.shape[0] if batch_sizes else count // batch
        sequences = (
            self.cell,
            size,
            len(directions),
            length,
            batch,
            batch_sizes,
            method.multiplier,
            method.cached_floats,
        )
        output = empty(self.output_shape(*inputs))
        steps.call(Kernel.recurrence_forward, sequences, [*tensors, _NO_TENSORS][:2], Written(output))
        results = output, *(state for state in states if state)
        ctx.saved = sequences, rows, directions, [each.shape for each in results]
        return results

    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        (sequences, rows, directions, shapes), needed = ctx.saved, ctx.needs_input_grad
        of_output = steps.arranged(upstream[0]) if upstream[0] else _zeros(shapes[0])
        of_states = [*(_own_copy(each) if each else _zeros(shapes[1]) for each in upstream[1:]), None][:2]
        of_gates = [empty(each.gates.shape) for each in directions]
        of_recurrent = [empty(each.shape) if self.cell == Cell.gru else each for each in of_gates]
        tensors = [(each.gates, each.kept, each.previous, None, None, each.hidden_weight, None) for each in directions]
        gradients = [
            (Written(of_gates[d]), Written(of_recurrent[d]), _parts(of_states, d)) for d in range(len(directions))
        ]
        both = [*tensors, _NO_TENSORS][:2], [*gradients, _NO_GRADIENTS][:2]
        step = steps.call(Kernel.recurrence_backward, sequences, both, of_output)
        for direction, gradient in zip(directions, of_gates, strict=True):
            steps.may_overwrite(step, direction.gates, gradient)
        shares, of_weights = [], []
        for d, direction in enumerate(directions):
            wanted = needed[4 + 4 * d : 8 + 4 * d]
            shares += [_product(Goal.sources, of_gates[d], direction.input_weight)] if needed[0] else []
            of_bias = sum_rows(of_gates[d], *of_gates[d].shape)
            of_weights += [
                _product(Goal.weights, of_gates[d], rows) if wanted[0] else None,
                _product(Goal.weights, of_recurrent[d], direction.previous) if wanted[1] else None,
                of_bias if wanted[2] else None,
                (sum_rows(of_recurrent[d], *of_gates[d].shape) if self.cell == Cell.gru else of_bias)
                if wanted[3]
                else None,
            ]
        return reduce(partial(steps.compute, Term.__add__), shares) if shares else None, None, *of_states, *of_weights

    def reference(self, *inputs: Any) -> Any:
        rows, batch_sizes, hidden, memory, *weights = inputs
        if batch_sizes is None:
            batch_sizes = torch.full((len(rows) // hidden.shape[1],), hidden.shape[1], device="cpu")
        run: Any = {Cell.tanh: torch.rnn_tanh, Cell.relu: torch.rnn_relu, Cell.gru: torch.gru, Cell.lstm: torch.lstm}
        given, states = [each for each in weights if each is not None], hidden if memory is None else (hidden, memory)
        settings = weights[2] is not None, 1, 0.0, False, len(hidden) == 2
        return run[self.cell](rows, batch_sizes, states, given, *settings)

    def describe(self, *inputs: Any) -> str:
        return "recurrence" + self._method(*inputs).arithmetic()

    def cost(self, node: Node) -> int:
        rows: int = node.inputs[0].shape[0]
        return rows * sum(weight.numel() for weight in node.inputs[4:] if weight is not None)

    def _method(self, *inputs: Any) -> Method:
        """For the products with the hidden state."""
        count, (_, batch, size) = inputs[0].shape[0], inputs[2].shape
        return choose_multiplier(1, count, size, GATES[self.cell] * size, batch)


def _product(goal: Goal, left: Array, right: Array, bias: Array | None = None) -> Array:
    """With the rows of all steps at once."""
    targets, sources = (left.shape[1], right.shape[1]) if goal is Goal.weights else right.shape
    problem = plain_problem(rows := left.shape[0], sources, targets)
    result = empty({Goal.targets: (rows, targets), Goal.sources: (rows, sources)}.get(goal, (targets, sources)))
    multiply(problem, goal, choose_method(problem, goal), (left, right), result, bias)
    return result


def _own_copy(state: Array) -> Array:
    return steps.copy(state, empty(state.shape))


def _zeros(shape: Shape) -> Array:
    return steps.store(0.0, empty(shape))


def _parts(states: Sequence[Array | None], direction: int) -> list[Changed]:
    return [Changed(state and state.narrow(0, direction, 1)) for state in states]
