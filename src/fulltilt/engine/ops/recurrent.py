"""One layer of an RNN, a GRU or an LSTM, in one direction or both."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt._native import Cell, Opcode
from fulltilt.engine import extension
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import Gradients, KernelFunction, address, applier, needs_reference
from fulltilt.engine.ops.geometry import Axis
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.ops.methods import DIRECT, pays_to_round
from fulltilt.engine.ops.program import Instruction, fitted
from fulltilt.engine.sharding import shard

GATES = {Cell.tanh: 1, Cell.relu: 1, Cell.gru: 3, Cell.lstm: 4}

_IN_FLOATS, _IN_INTEGERS, _PIXEL = DIRECT.native(), DIRECT.native(in_integers=True), Axis().native()


@dataclass(frozen=True)
class RecurrentLayer:
    """Called with the rows of a packed sequence, the initial hidden state and memory, and four weights a direction.

    The weights are in PyTorch's order. Memory and biases may be None. It returns the rows and the two final states.
    """

    cell: Cell
    batch_sizes: list[int]
    in_integers: bool = False  # where a product is large enough

    def __call__(self, rows: Tensor, hidden: Tensor, memory: Tensor | None, *weights: Any) -> tuple[Any, ...]:
        rows = layout.rearranged(rows, (0, 1))
        results: tuple[Any, ...] = _recur(self, torch.is_grad_enabled(), rows, hidden, memory, *weights)
        return results

    def reference(self, rows: Tensor, hidden: Tensor, memory: Tensor | None, *weights: Any) -> tuple[Any, ...]:
        run: Any = {Cell.tanh: torch.rnn_tanh, Cell.relu: torch.rnn_relu, Cell.gru: torch.gru, Cell.lstm: torch.lstm}
        given, states = [each for each in weights if each is not None], hidden if memory is None else (hidden, memory)
        settings = weights[2] is not None, 1, 0.0, False, len(hidden) == 2
        return (*run[self.cell](rows, torch.tensor(self.batch_sizes), states, given, *settings), None)[:3]


def drop_packed(rows: Tensor, batch_sizes: list[int], samples: Tensor | None, probability: float, seed: int) -> Tensor:
    """Dropout whose mask follows each sequence's place in the whole batch. `samples` is the packing's order, if any."""
    shape = _, batch, width = len(batch_sizes), batch_sizes[0], rows.shape[1]
    own = shard.current if shard.current and shard.current.rows == batch else shard.Shard(0, batch, batch)
    factors, places = layout.empty_in(shape), (own.batch_size * width, width, 1)
    draw = [Instruction(Opcode.dropout, first=probability), Instruction(Opcode.store, operand=1)]
    program = fitted(draw, shape, (0, 1, 2), [places, factors.stride()], [own.start * width, 0])
    extension.kernels.pointwise(program, [seed, factors.data_ptr()])
    is_running = torch.arange(batch, device="cpu") < torch.tensor(batch_sizes, device="cpu")[:, None]
    return rows * (factors if samples is None else factors[:, samples])[is_running]


def _as_convolution(rows: int, weight_shape: Shape) -> _native.Convolution:
    outputs, inputs = weight_shape
    return _native.Convolution(rows, inputs, outputs, 1, _PIXEL, _PIXEL, False)


def _method(op: RecurrentLayer, rows: int, depth: int, columns: int) -> _native.Method:
    return _IN_INTEGERS if op.in_integers and pays_to_round(rows, depth, columns) else _IN_FLOATS


def _product(op: RecurrentLayer, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result, shape = layout.empty_in((len(rows), len(weight))), _as_convolution(len(rows), weight.shape)
    extension.kernels.convolve(
        shape, _method(op, len(rows), rows.shape[1], len(weight)), *map(address, (rows, weight, bias, result))
    )
    return result


def _input_gradient(op: RecurrentLayer, upstream: Tensor, weight: Tensor) -> Tensor:
    result, shape = layout.empty_in((len(upstream), weight.shape[1])), _as_convolution(len(upstream), weight.shape)
    method = _method(op, len(upstream), len(weight), weight.shape[1])
    extension.kernels.input_gradient(shape, method, *map(address, (upstream, weight, None, result)))
    return result


def _weight_gradient(op: RecurrentLayer, upstream: Tensor, rows: Tensor) -> Tensor:
    result = layout.empty_in((upstream.shape[1], rows.shape[1]))
    shape = _as_convolution(len(rows), result.shape)
    method = _method(op, len(result), len(rows), rows.shape[1])
    extension.kernels.weight_gradient(shape, method, *map(address, (upstream, rows, result)))
    return result


def _sum_rows(matrix: Tensor) -> Tensor:
    sums = layout.empty_in(matrix.shape[1:])
    extension.kernels.sum_rows(*matrix.shape, matrix.data_ptr(), sums.data_ptr())  # type: ignore[call-arg]
    return sums


def _own_copy(state: Tensor | None) -> Any:
    return None if state is None else state.clone(memory_format=torch.contiguous_format)


def _part(state: Tensor | None, direction: int) -> int:
    return 0 if state is None else state[direction].data_ptr()


class _Recur(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any,
        op: RecurrentLayer,
        recording: bool,
        rows: Tensor,
        hidden: Tensor,
        memory: Tensor | None,
        *weights: Any,
    ) -> tuple[Any, ...]:
        directions, _, size = hidden.shape
        last_hidden, last_memory = _own_copy(hidden), _own_copy(memory)
        output, saved, tensors = layout.empty_in((len(rows), directions * size)), list[Any](), []
        for direction in range(directions):
            of_input, of_hidden, input_bias, hidden_bias = weights[4 * direction : 4 * direction + 4]
            gates, kept = _product(op, rows, of_input, input_bias), layout.empty_in((len(rows), size))
            previous = layout.empty_in((len(rows), size)) if recording and any(ctx.needs_input_grad) else None
            saved += gates, kept, previous
            states = _part(last_hidden, direction), _part(last_memory, direction)
            tensors.append([*map(address, saved[-3:]), *states, address(of_hidden), address(hidden_bias)])
        extension.kernels.recurrence_forward(op.cell, size, op.batch_sizes, op.in_integers, tensors, output.data_ptr())
        ctx.op = op
        ctx.save_for_backward(rows, hidden, memory, *weights, *saved)
        return output, last_hidden, last_memory

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Gradients:
        op: RecurrentLayer = ctx.op
        rows, hidden, memory, *rest = ctx.saved_tensors
        directions, _, size = hidden.shape
        weights, saved = rest[: 4 * directions], rest[4 * directions :]
        needed = ctx.needs_input_grad[2:]
        if any(needs_reference(each) for each in upstream if each is not None):
            return None, None, *_reference_backward(op, [rows, hidden, memory, *weights], needed, upstream)
        weights = [each if each is None else each.contiguous() for each in weights]
        of_output, of_hidden, of_memory = layout.arranged(upstream[0], (0, 1)), *map(_own_copy, upstream[1:])
        of_gates = [layout.empty_like(gates) for gates in saved[::3]]
        of_recurrent = [layout.empty_like(each) if op.cell == Cell.gru else each for each in of_gates]
        tensors = [
            [*map(address, saved[3 * d : 3 * d + 3]), 0, 0, address(weights[4 * d + 1]), 0] for d in range(directions)
        ]
        gradients = [
            [address(of_gates[d]), address(of_recurrent[d]), _part(of_hidden, d), _part(of_memory, d)]
            for d in range(directions)
        ]
        extension.kernels.recurrence_backward(
            op.cell, size, op.batch_sizes, op.in_integers, tensors, gradients, of_output.data_ptr()
        )
        rows, of_rows, of_weights = layout.arranged(rows, (0, 1)), None, []
        for d in range(directions):
            wanted = needed[3 + 4 * d : 7 + 4 * d]
            if needed[0]:
                share = _input_gradient(op, of_gates[d], weights[4 * d])
                of_rows = share if of_rows is None else of_rows.add_(share)
            of_weights += [
                _weight_gradient(op, of_gates[d], rows) if wanted[0] else None,
                _weight_gradient(op, of_recurrent[d], saved[3 * d + 2]) if wanted[1] else None,
                _sum_rows(of_gates[d]) if wanted[2] else None,
                _sum_rows(of_recurrent[d]) if wanted[3] else None,
            ]
        return None, None, of_rows, of_hidden, of_memory, *of_weights


_recur = applier(_Recur)


def _reference_backward(op: RecurrentLayer, inputs: list[Any], needed: tuple[bool, ...], upstream: Any) -> Gradients:
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        aliases: list[Any] = [None if each is None else torch.ops.aten.alias(each) for each in inputs]
        outputs = [each for each in op.reference(*aliases) if each is not None]
    wanted = [alias for alias, need in zip(aliases, needed, strict=True) if need]
    found = iter(torch.autograd.grad(outputs, wanted, upstream[: len(outputs)], create_graph=torch.is_grad_enabled()))
    return tuple(next(found) if need else None for need in needed)
