"""Calls that the kernels run at once, on real tensors: they have several results, or errors that depend on values.

Each reader has the signature of PyTorch's function. It returns the kernel's name and the work, or raises FallbackError.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt._native import Cell
from fulltilt.engine import arithmetic
from fulltilt.engine.fallback import NO_KERNEL, TOO_SMALL, WRONG_SHAPES, FallbackError, require
from fulltilt.engine.ops import layout, vocabulary
from fulltilt.engine.ops.base import is_float_array, why_unreadable
from fulltilt.engine.ops.methods import IN_INTEGERS, pays_to_round
from fulltilt.engine.ops.pointwise import draw_seed, dropping, pays_to_drop
from fulltilt.engine.ops.recurrent import GATES, RecurrentLayer, drop_packed

Work = tuple[str, Callable[[], Any]]

SMALLEST_TABLE = 65_536
FEWEST_CLASSES, FEWEST_SCORES = 64, 65_536
FEWEST_STEPS = 4  # fewer do not pay for packing the weights
MOST_RECURRENT_WEIGHTS = 1_100_000  # each thread reads them all at every step

# The `sorted_indices` of the packed sequence that a recurrent module is running on, which it does not pass on.
packing_order: ContextVar[Tensor | None] = ContextVar("packing_order", default=None)


def _require_floats(*tensors: Any) -> None:
    for tensor in tensors:
        if not is_float_array(tensor):
            raise FallbackError(why_unreadable(tensor))


def _is_indices(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.dtype is torch.int64 and tensor.is_cpu and not tensor.is_nested


def _is_in_range(indices: Tensor, count: int) -> bool:
    least, most = indices.aminmax()
    return bool(least >= 0 and most < count)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Work:
    _require_floats(weight)
    require(weight.requires_grad and torch.is_grad_enabled(), "only its gradient would gain")
    require(max_norm is None and not (scale_grad_by_freq or sparse) and _is_indices(input), NO_KERNEL)
    require(weight.numel() >= SMALLEST_TABLE and input.numel(), TOO_SMALL)
    rows = weight.shape[0]
    require(weight.dim() == 2 and -rows <= (padding_idx or 0) < rows and _is_in_range(input, rows), WRONG_SHAPES)
    return "embedding", lambda: vocabulary.embed(input.reshape(-1), weight, padding_idx).view(*input.shape, -1)


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Work:
    require(input.dim() == 2 and input.shape[1] >= FEWEST_CLASSES and input.numel() >= FEWEST_SCORES, TOO_SMALL)
    _require_floats(input)
    is_usual = weight is None and size_average is reduce is None and reduction in ("none", "sum", "mean")
    require(is_usual and _is_indices(target) and 0 <= label_smoothing <= 1, "no kernel for these arguments")
    counted = target != ignore_index
    require(target.shape == input.shape[:1] and _is_in_range(target * counted, input.shape[1]), WRONG_SHAPES)

    def work() -> Tensor:
        losses = vocabulary.cross_entropy(input, target, ignore_index, label_smoothing)
        return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / counted.sum()

    return "cross-entropy", work


def _dropout_in_place(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Work:
    """On a tensor that is real on this shard, but may be a placeholder on a larger one. The masks must agree."""
    require(inplace and training and 0 < p < 1 and pays_to_drop(input.shape), TOO_SMALL)
    _require_floats(input)
    require(0 not in input.stride() and not (input.is_leaf and input.requires_grad), "it cannot be changed")
    return "dropout", lambda: input.copy_(_drop(input, p))


def _recurrent(cell: Cell, input: Tensor, *arguments: Any) -> Work:
    is_packed = not isinstance(arguments[2], bool)
    if is_packed:
        sizes, states, weights, biased, layers, dropout, training, both_ways = arguments
        batch_sizes, batch_first = sizes.tolist(), False
        require(input.dim() == 2 and batch_sizes == sorted(batch_sizes, reverse=True), WRONG_SHAPES)
        require(batch_sizes and batch_sizes[-1] > 0 and sum(batch_sizes) == input.shape[0], WRONG_SHAPES)
    else:
        states, weights, biased, layers, dropout, training, both_ways, batch_first = arguments
        require(input.dim() == 3, WRONG_SHAPES)
        batch_sizes = [input.shape[not batch_first]] * input.shape[batch_first]
    states = list(states) if cell == Cell.lstm else [states]
    _require_floats(input, *states, *weights)
    drops = training and dropout and layers > 1  # if so, a shard of short sequences must draw as the others do
    require((drops or len(batch_sizes) >= FEWEST_STEPS) and input.numel(), TOO_SMALL)
    require(0 <= dropout < 1, "it drops everything")
    directions, size = 1 + both_ways, states[0].shape[-1]
    width, per_direction = GATES[cell] * size, 4 if biased else 2
    require(len(weights) == layers * directions * per_direction, "it has projections")
    require(0 < width * size <= MOST_RECURRENT_WEIGHTS, "its weights do not fit the cache")
    require(all(state.shape == (layers * directions, batch_sizes[0], size) for state in states), WRONG_SHAPES)
    by_layer = []
    for layer in range(layers):
        own = weights[layer * directions * per_direction :][: directions * per_direction]
        shapes = [(width, directions * size if layer else input.shape[-1]), (width, size), (width,), (width,)]
        require([each.shape for each in own] == shapes[:per_direction] * directions, WRONG_SHAPES)
        own = [each.contiguous() for each in own]
        by_layer.append(own if biased else [*own[:2], None, None, *own[2:], None, None][: 4 * directions])
    in_integers = arithmetic.wants_integers() and pays_to_round(sum(batch_sizes), size, width)

    def work() -> tuple[Tensor, ...]:
        op, finals = RecurrentLayer(cell, batch_sizes, in_integers), []
        by_step = input.transpose(0, 1) if batch_first else input
        rows = layout.rearranged(by_step, layout.contiguous(input.dim())).flatten(0, -2)
        for layer, own in enumerate(by_layer):
            if layer and drops and is_packed:
                rows = drop_packed(rows, batch_sizes, packing_order.get(), dropout, draw_seed())
            elif layer and drops:
                # With the samples first, so that a shard of the batch cannot mistake the steps for them.
                by_sample = rows.view(len(batch_sizes), batch_sizes[0], -1).transpose(0, 1)
                rows = _drop(by_sample, dropout).transpose(0, 1).flatten(0, 1)
            initial: list[Any] = [state[layer * directions : (layer + 1) * directions] for state in states]
            rows, *last = op(rows, *[*initial, None][:2], *own)  # type: ignore[arg-type]
            finals.append(last[: len(states)])
        output = rows if is_packed else rows.view(len(batch_sizes), batch_sizes[0], -1)
        return output.transpose(0, 1) if batch_first else output, *map(torch.cat, zip(*finals, strict=True))

    return "recurrence" + IN_INTEGERS * in_integers, work


def _drop(x: Tensor, probability: float) -> Tensor:
    return dropping(probability)(x, draw_seed())


READERS: dict[Any, Callable[..., Work]] = {
    F.dropout: _dropout_in_place,
    F.embedding: _embedding,
    F.cross_entropy: _cross_entropy,
    torch.lstm: partial(_recurrent, Cell.lstm),
    torch.gru: partial(_recurrent, Cell.gru),
    torch.rnn_tanh: partial(_recurrent, Cell.tanh),
    torch.rnn_relu: partial(_recurrent, Cell.relu),
}
