"""Whole RNNs, GRUs and LSTMs, on padded or packed sequences."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fulltilt._native import Cell
from fulltilt.engine.fallback import HAS_A_UNIT, TOO_SMALL, WRONG_SHAPES, require
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy.readers.arguments import (
    Spellings,
    check_each_time,
    made_each_time,
    new_seed,
    number,
    plain_sizes,
    require_floats,
)
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.choosing import is_far_quicker_in
from fulltilt.engine.ops.copies import Concatenate
from fulltilt.engine.ops.dropout import Dropout
from fulltilt.engine.ops.indexing import Gather
from fulltilt.engine.ops.recurrent import GATES, RecurrentLayer
from fulltilt.engine.ops.views import Slice, reshape, transpose
from fulltilt.engine.sharding import shard

FEWEST_STEPS, MANY_WEIGHTS = 4, 65_536  # fewer steps do not pay for packing so many
FEWEST_ROWS, HUGE_WEIGHTS = 64, 1_100_000  # nor do fewer rows, of all steps together, for so many

# The `sorted_indices` of the packed sequence that a recurrent module is running on, which it does not pass on.
packing_order: ContextVar[Tensor | None] = ContextVar("packing_order", default=None)


def _recurrent(cell: Cell, input: Value, *arguments: Any) -> tuple[Value, ...]:
    if isinstance(arguments[2], bool):
        states, weights, biased, layers, dropout, training, both_ways, batch_first = arguments
        require(input.dim() == 3, WRONG_SHAPES)
        batch_sizes, length = None, input.shape[batch_first]
    else:
        batch_sizes, states, weights, biased, layers, dropout, training, both_ways = arguments
        require(input.dim() == 2 and batch_sizes.dim() == 1 and batch_sizes.dtype is torch.int64, WRONG_SHAPES)
        batch_first, length = False, batch_sizes.shape[0]
    states, (layers,), directions = (
        list(states) if cell == Cell.lstm else [states],
        plain_sizes(layers, 1),
        1 + both_ways,
    )
    for each in (input, *states, *weights):
        require_floats(each)
    require(len(states) == 1 + (cell == Cell.lstm) and states[0].dim() == 3, WRONG_SHAPES)
    (_, batch, size), width = states[0].shape, GATES[cell] * states[0].shape[2]
    require(0 <= number(dropout) < 1, "it drops everything")
    drops = training and dropout > 0 and layers > 1  # if so, a shard of short sequences must draw as the others do
    require(drops or length >= FEWEST_STEPS or width * size < MANY_WEIGHTS, TOO_SMALL)
    require(len(weights) == layers * directions * (4 if biased else 2), "it has projections")
    require(drops or length * batch >= FEWEST_ROWS or width * size < HUGE_WEIGHTS, TOO_SMALL)
    require(drops or not is_far_quicker_in(input.stored), HAS_A_UNIT)
    require(all(state.shape == (layers * directions, batch, size) for state in states), WRONG_SHAPES)
    by_layer = _by_layer(weights, biased, directions, (width, input.shape[-1], size))
    if batch_sizes is None:
        require(input.shape[not batch_first] == batch, WRONG_SHAPES)
        rows = reshape(transpose(input, 0, 1) if batch_first else input, (length * batch, input.shape[2]))
    else:
        check_each_time(_is_packing, [batch_sizes], input.shape[0], batch)
        rows = input
    finals = []
    for layer, own in enumerate(by_layer):
        if layer and drops:
            rows = _drop(rows, batch_sizes, length, batch, dropout)
        initial = [Slice(0, layer * directions, directions)(state) if layers > 1 else state for state in states]
        rows, *last = RecurrentLayer(cell)(rows, batch_sizes, *[*initial, None][:2], *own)
        finals.append(last)
    output = rows if batch_sizes else reshape(rows, (length, batch, directions * size))
    last = finals[0] if layers == 1 else [Concatenate(0)(*each) for each in zip(*finals, strict=True)]
    return transpose(output, 0, 1) if batch_first else output, *last


def _by_layer(weights: Sequence[Value], biased: bool, directions: int, sizes: tuple[int, int, int]) -> list[list[Any]]:
    """Four for each direction, with None for a missing bias."""
    (width, inputs, size), each, layers = sizes, 4 if biased else 2, list[list[Any]]()
    for first in range(0, len(weights), directions * each):
        own = list(weights[first : first + directions * each])
        shapes = [(width, directions * size if layers else inputs), (width, size), (width,), (width,)]
        require([weight.shape for weight in own] == shapes[:each] * directions, WRONG_SHAPES)
        layers.append(own if biased else [*own[:2], None, None, *own[2:], None, None][: 4 * directions])
    return layers


def _is_packing(batch_sizes: Tensor, rows: float, batch: float) -> bool:
    sizes = batch_sizes.tolist()
    return sizes == sorted(sizes, reverse=True) and sizes[-1] > 0 and (sum(sizes), sizes[0]) == (rows, batch)


class _StepsFirst(shard.Shard):
    """Its tensors have the samples second, however many steps there are."""

    def axis_in(self, shape: Sequence[int]) -> int:
        return 1


def _drop(rows: Value, batch_sizes: Value | None, length: int, batch: int, probability: float) -> Value:
    """Its mask follows each sequence's place in the whole batch."""
    own, shape = shard.current_rows(), (length, batch, rows.shape[1])
    if batch_sizes is None:
        # With the samples first, so that a shard of the batch cannot mistake the steps for them.
        dropped = Dropout(probability, own)(transpose(reshape(rows, shape), 0, 1), new_seed())
        return reshape(transpose(dropped, 0, 1), rows.shape)
    part = _StepsFirst(own.start, own.rows, own.batch_size) if own and own.rows == batch else None
    factors = Dropout(probability, part)(formulas.Fill(shape, 1.0)(), new_seed())
    places = made_each_time(_unpacked_places, Value((rows.shape[0], 1), torch.int64, False), [batch_sizes])
    result: Value = formulas.PRODUCT(rows, Gather(0)(reshape(factors, (length * batch, shape[2])), places))
    return result


def _unpacked_places(batch_sizes: Tensor) -> Tensor:
    """Where each row would lie if all sequences were of one length, and in the order that they had before packing."""
    batch, order = int(batch_sizes[0]), packing_order.get()
    steps, samples = (torch.arange(batch, device="cpu") < batch_sizes[:, None]).nonzero().unbind(1)
    return (steps * batch + (samples if order is None else order[samples])).unsqueeze(1)


SPELLINGS: Spellings = [
    (partial(_recurrent, Cell.lstm), [torch.lstm]),
    (partial(_recurrent, Cell.gru), [torch.gru]),
    (partial(_recurrent, Cell.tanh), [torch.rnn_tanh]),
    (partial(_recurrent, Cell.relu), [torch.rnn_relu]),
]
