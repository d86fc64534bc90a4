"""One step of a recurrent layer, as `nn.RNNCell`, `nn.GRUCell` and `nn.LSTMCell` take it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fulltilt._native import ActivationKind
from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.terms import Term, activate, sigmoid, tanh
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.readers.arguments import Spellings, require_floats
from fulltilt.engine.lazy.readers.matrices import linear
from fulltilt.engine.ops.formulas import each
from fulltilt.engine.ops.views import Slice


def _gates(count: int, x: Value, hidden: Value, w_ih: Value, w_hh: Value, b_ih: Any = None, b_hh: Any = None) -> Any:
    """For each gate, its part from the input and its part from the hidden state."""
    products = linear(x, w_ih, b_ih), linear(hidden, w_hh, b_hh)
    batch, size = hidden.shape
    require(products[0].shape == products[1].shape == (batch, count * size), WRONG_SHAPES)
    return [[Slice(1, gate * size, size)(product) for product in products] for gate in range(count)]


def _plain_cell(activation: Callable[[Term], Term], x: Value, hidden: Value, *weights: Any) -> Value:
    (gate,) = _gates(1, x, hidden, *weights)
    return each(lambda a, b: activation(a + b), *gate)


def _gru_cell(x: Value, hidden: Value, *weights: Any) -> Value:
    *gates, parts = _gates(3, x, hidden, *weights)
    reset, update = (each(lambda a, b: sigmoid(a + b), *gate) for gate in gates)
    new = each(lambda a, b, reset: tanh(a + b * reset), *parts, reset)
    result = each(lambda new, update, old: (old - new) * update + new, new, update, hidden)
    result.strides = strides.of_elementwise(result.shape, hidden, new)
    return result


def _lstm_cell(x: Value, states: Any, *weights: Any) -> tuple[Value, Value]:
    hidden, memory = states
    require_floats(memory)
    require(memory.shape == hidden.shape, WRONG_SHAPES)
    gates = zip((sigmoid, sigmoid, tanh, sigmoid), _gates(4, x, hidden, *weights), strict=True)
    enter, forget, new, leave = (each(lambda a, b, f=function: f(a + b), *gate) for function, gate in gates)
    memory = each(lambda forget, old, enter, new: forget * old + enter * new, forget, memory, enter, new)
    return each(lambda leave, memory: leave * tanh(memory), leave, memory), memory


SPELLINGS: Spellings = [
    (partial(_plain_cell, tanh), [torch.rnn_tanh_cell]),
    (partial(_plain_cell, partial(activate, kind=ActivationKind.clamp, first=0.0)), [torch.rnn_relu_cell]),
    (_gru_cell, [torch.gru_cell]),
    (_lstm_cell, [torch.lstm_cell]),
]
