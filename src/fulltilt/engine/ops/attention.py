"""Scaled dot-product attention, in tiles."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt.engine import arithmetic, extension
from fulltilt.engine.fallback import TOO_SMALL, WRONG_SHAPES, require
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import Gradients, KernelFunction, Op, applier, needs_reference, reference_gradients
from fulltilt.engine.ops.layout import Shape
from fulltilt.engine.ops.methods import IN_INTEGERS, pays_to_round
from fulltilt.engine.ops.pointwise import broadcast_shape
from fulltilt.engine.ops.program import broadcast_strides
from fulltilt.engine.sharding import shard

FEWEST_SCORES = 16_384
FEWEST_QUERIES = 4  # fewer do not pay for packing the keys

_HEADS_INSIDE = (0, 2, 1, 3)  # the order in which a model then joins the heads


@dataclass(frozen=True)
class Attention(Op):
    """Called with the query, key and value, a bias and a mask of the scores, and the dropout's seed; None if absent.

    Each of the first three is (batch, heads, length, depth), or has no heads.
    """

    scale: float
    dropout: float = 0.0
    causal: bool = False
    mask_hides: bool = False  # otherwise the mask marks the scores that stay
    fill: float = -math.inf
    empty_rows_are_zero: bool = True  # a plain softmax gives NaN for a query that sees no key
    key_is_transposed: bool = False

    def __call__(self, query: Tensor, /, *others: Any) -> Tensor:
        *tensors, seed = self._with_heads(query, *others)
        scores = (*tensors[0].shape[:3], tensors[1].shape[2])
        tensors[:3] = map(_with_dense_rows, tensors[:3])
        for at in (3, 4):
            if tensors[at] is not None and tensors[at].shape[3] < scores[3]:
                tensors[at] = tensors[at].expand(*tensors[at].shape[:3], scores[3])
            if tensors[at] is not None and tensors[at].stride(3) != 1:
                tensors[at] = tensors[at].contiguous()
        output: Tensor = _attend(*tensors, self, seed or 0)
        return output if query.dim() == 4 else output.squeeze(1)

    def _with_heads(self, query: Tensor, key: Tensor, value: Tensor, bias: Any, mask: Any, seed: Any) -> list[Any]:
        rank, key = query.dim(), key.transpose(-1, -2) if self.key_is_transposed else key

        def widened(tensor: Tensor | None) -> Tensor | None:
            if tensor is None or tensor.dim() == 4:
                return tensor
            tensor = tensor[(None,) * (rank - tensor.dim())]
            return tensor if rank == 4 else tensor.unsqueeze(1)

        return [*map(widened, (query, key, value, bias, mask)), seed]

    def reference(self, query: Tensor, /, *others: Any) -> Tensor:
        *tensors, seed = self._with_heads(query, *others)
        output = _in_pytorch(self, _describe(self, tensors[0], tensors[2], seed or 0), *tensors)
        return output if query.dim() == 4 else output.squeeze(1)

    def output_shape(self, query: Tensor, /, *others: Any) -> Shape:
        shapes = (None if each is None else each.shape for each in (query, *others[:4]))
        return self.planned(_output_shape, *shapes)

    def pays(self, query: Tensor, /, *others: Any, beside_kernels: bool) -> bool:
        """With dropout it goes by the whole batch, so that every shard draws its mask in the same way."""
        queries, keys = query.shape[-2], others[1].shape[-2]
        samples = _first_sample_and_count(len(query))[1] if self.dropout else query.shape[0]
        return queries >= FEWEST_QUERIES and samples * math.prod(query.shape[1:-1]) * keys >= FEWEST_SCORES

    def describe(self, x: Tensor, /, *others: Any) -> str:
        return "attention in tiles" + f", partly{IN_INTEGERS}" * _is_in_integers(x, others[1])


def _output_shape(op: Attention, query: Shape, key: Shape, value: Shape, *of_scores: Shape | None) -> Shape:
    require(len(query) == len(key) == len(value) in (3, 4), "no kernel for this many dimensions")
    require(0 not in (*query, *key, *value), TOO_SMALL)
    keys, depth = key[-2:][:: -1 if op.key_is_transposed else 1]
    require(key[:-2] == value[:-2] and (keys, depth) == (value[-2], query[-1]), WRONG_SHAPES)
    require(query[0] == key[0] and query[-3] % key[-3] == 0, "the keys are broadcast")
    scores = (*query[:-1], keys)
    require(all(each is None or broadcast_shape(scores, each) == scores for each in of_scores), WRONG_SHAPES)
    return (*query[:-1], value[-1])


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else layout.rearranged(tensor, layout.contiguous(4))


def _first_sample_and_count(batch: int) -> tuple[int, int]:
    """In the whole batch. A sample may have several entries, as it has when heads or windows are folded in."""
    if (rows := shard.current) is None or batch % rows.rows:
        return 0, batch
    return batch // rows.rows * rows.start, batch // rows.rows * rows.batch_size


def _is_in_integers(query: Tensor, value: Tensor) -> bool:
    return arithmetic.wants_integers() and pays_to_round(query.shape[-2], query.shape[-1], value.shape[-2])


def _describe(op: Attention, query: Tensor, value: Tensor, seed: int) -> list[Any]:
    """The fields of the kernel's `Attention`."""
    (batch, heads, queries, depth), (_, key_heads, keys, value_depth) = query.shape, value.shape
    flags = op.causal, op.mask_hides, op.empty_rows_are_zero
    first = _first_sample_and_count(batch)[0]
    return [
        batch,
        heads,
        key_heads,
        queries,
        keys,
        depth,
        value_depth,
        op.scale,
        op.fill,
        *flags,
        op.dropout,
        seed,
        first,
        _is_in_integers(query, value),
    ]


def _rows(*tensors: Tensor | None) -> list[int]:
    fields: list[int] = []
    for tensor in tensors:
        if tensor is None:
            fields += 0, 0, 0, 0
        else:
            fields += tensor.data_ptr(), *broadcast_strides((2, 2, 2), *_clamped(tensor))
    return fields


def _clamped(tensor: Tensor) -> tuple[Shape, Shape]:
    return tuple(min(size, 2) for size in tensor.shape[:3]), tensor.stride()[:3]


def _run_forward(fields: list[Any], *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, heads, _, queries, _, _, value_depth = fields[:7]
    output = layout.empty_in((batch, heads, queries, value_depth), _HEADS_INSIDE)
    statistics = layout.empty_in((batch * heads * queries, 2))
    extension.kernels.attention_forward(_native.Attention(*fields), [*_rows(*tensors, output), statistics.data_ptr()])
    return output, statistics


class _Attend(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Any, mask: Any, op: Attention, seed: int
    ) -> Tensor:
        ctx.op, ctx.fields = op, _describe(op, query, value, seed)
        output, statistics = _run_forward(ctx.fields, query, key, value, bias, mask)
        ctx.save_for_backward(query, key, value, bias, mask, output, statistics)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        *inputs, output, statistics = ctx.saved_tensors
        needed = ctx.needs_input_grad[:5]
        if needs_reference(upstream):
            found = reference_gradients(
                lambda *given: _in_pytorch(ctx.op, ctx.fields, *given), inputs, needed, upstream
            )
            return *found, None, None
        # Hooks on saved tensors may hand them back in another layout.
        tensors = [
            each if each is None or each.stride(3) == 1 else each.contiguous() for each in (*inputs, output, upstream)
        ]
        gradients: list[Any] = [layout.empty_in(each.shape, _order_like(each)) for each in tensors[:3]]
        scores = (*inputs[0].shape[:3], inputs[1].shape[2])
        of_bias = layout.empty_in(scores) if needed[3] else None
        if of_bias is not None and ctx.op.causal:
            of_bias.zero_()
        extension.kernels.attention_backward(
            _native.Attention(*ctx.fields),
            [*_rows(*tensors[:6]), statistics.data_ptr()],
            _rows(tensors[6], *gradients, of_bias),
        )
        return *gradients, None if of_bias is None else of_bias.sum_to_size(inputs[3].shape), None, None, None


_attend = applier(_Attend)


def _order_like(tensor: Tensor) -> layout.Order:
    return (*layout.order_of(tensor.shape[:3], tensor.stride()[:3]), 3)


def _in_pytorch(
    op: Attention, fields: list[Any], query: Tensor, key: Tensor, value: Tensor, bias: Any, mask: Any
) -> Tensor:
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query @ key.transpose(2, 3) * op.scale
    scores = scores if bias is None else scores + bias
    scores = scores if mask is None else scores.masked_fill(mask if op.mask_hides else ~mask, op.fill)
    if op.causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf)
    is_empty = (scores == -math.inf).all(3, keepdim=True) & op.empty_rows_are_zero
    weights = scores.masked_fill(is_empty, 0).softmax(3).masked_fill(is_empty, 0)
    return (weights * _dropout_factors(fields) if op.dropout else weights) @ value


def _dropout_factors(fields: list[Any]) -> Tensor:
    """Even attention to the rows of an identity matrix shows the kernel's mask."""
    batch, heads, _, queries, keys = fields[:5]
    even = [batch, heads, 1, queries, keys, 1, keys, 0.0, 0.0, False, False, False, *fields[-4:-1], False]
    query, key = (torch.zeros(1, 1, length, 1, dtype=torch.float32) for length in (queries, keys))
    shown, _ = _run_forward(even, query, key, torch.eye(keys, dtype=torch.float32)[None, None], None, None)
    return (shown > 0).float() / (1 - float(fields[-4]))
