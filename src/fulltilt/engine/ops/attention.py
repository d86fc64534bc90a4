"""Scaled dot-product attention, in tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fulltilt._native import Kernel
from fulltilt.engine.fallback import WRONG_SHAPES, require
from fulltilt.engine.graph.shapes import Shape, broadcast_shape, order_of, replaced
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.graph.values import Node
from fulltilt.engine.ops.base import Context, Layer, kept_by_pytorch
from fulltilt.engine.ops.choosing import choose_multiplier
from fulltilt.engine.ops.methods import Method
from fulltilt.engine.plans import steps
from fulltilt.engine.plans.arrays import Array, empty
from fulltilt.engine.plans.single import run_now
from fulltilt.engine.plans.steps import Changed, Written
from fulltilt.engine.sharding.shard import Shard

_QUERIES_IN_A_TILE = 48
_HEADS_INSIDE = (0, 2, 1, 3)  # the order in which a model then joins the heads


@dataclass(frozen=True, eq=False)
class Attention(Layer):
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
    rows: Shard | None = None  # as for `Dropout`

    def output_shape(self, *inputs: Any) -> Shape:
        query, key, value, *of_scores = (each and each.shape for each in inputs[:5])
        require(len(query) == len(key) == len(value) in (3, 4), "no kernel for this many dimensions")
        keys, depth = key[-2:][:: -1 if self.key_is_transposed else 1]
        require(key[:-2] == value[:-2] and (keys, depth) == (value[-2], query[-1]), WRONG_SHAPES)
        require(query[0] == key[0] and query[-3] % key[-3] == 0, "the keys are broadcast")
        scores = (*query[:-1], keys)
        require(all(each is None or broadcast_shape(scores, each) == scores for each in of_scores), WRONG_SHAPES)
        return (*query[:-1], value[-1])

    def forward(self, ctx: Context, *inputs: Any) -> Any:
        query, key, value, bias, mask, seed = inputs
        rank, key = query.dim(), key.transpose(-1, -2) if self.key_is_transposed else key
        if self.empty_rows_are_zero and rank == 4 and not (self.dropout or bias) and query.shape[3] == value.shape[3]:
            kept_by_pytorch(*(each for each in (query, key, value) if each.strides[3] == 1))  # by its tiled kernel
        operands = [_with_dense_rows(_with_heads(each, rank)) for each in (query, key, value)]
        (batch, heads, queries, depth), (_, key_heads, keys, value_depth) = operands[0].shape, operands[2].shape
        scores = batch, heads, queries, keys
        operands += [each and _over_scores(_with_heads(each, rank), scores) for each in (bias, mask)]
        fields = (
            (batch, heads, key_heads, queries, keys, depth, value_depth),
            (self.scale, self.fill, self.causal, self.mask_hides, self.empty_rows_are_zero),
            (self.dropout, seed, self._first_sample(batch), _method(query, value).multiplier),
        )
        output, statistics = empty((*scores[:3], value_depth), _HEADS_INSIDE), empty((*scores[:3], 2))
        results = Written(output), output.strides[:3], Written(statistics)
        steps.call(Kernel.attention_forward, fields, list(map(_rows, operands)), results)
        ctx.saved = fields, operands, output, statistics, bias
        return steps.reshaped(output, (*query.shape[:-1], value_depth))

    def backward(self, ctx: Context, *upstream: Any) -> Sequence[Array | None]:
        (fields, operands, output, statistics, bias), rank = ctx.saved, upstream[0].dim()
        gradients = [empty(each.shape, (*order_of(each.shape[:3], each.strides[:3]), 3)) for each in operands[:3]]
        results: list[Any] = [(Written(each), each.strides[:3]) for each in gradients]
        of_bias = of_scores = empty(operands[3].shape) if ctx.needs_input_grad[3] else None
        if of_scores is not None:
            marked = Changed(steps.store(0.0, of_scores)) if self.causal else Written(of_scores)
            results.append((marked, of_scores.strides[:3]))
        tensors = [*map(_rows, (*operands, output)), statistics]
        of_output = _rows(_with_dense_rows(_with_heads(upstream[0], rank)))
        steps.call(Kernel.attention_backward, fields, tensors, of_output, [*results, _rows(None)][:4])
        if of_scores is not None:
            repeated = [dim for dim, size in enumerate(_with_heads(bias, rank).shape) if size != of_scores.shape[dim]]
            of_bias = steps.reshaped(steps.total(of_scores, repeated) if repeated else of_scores, bias.shape)
        of_query, of_key, of_value = (
            each if rank == 4 else steps.reshaped(each, replaced(each.shape, 1)) for each in gradients
        )
        return of_query, of_key.transpose(-1, -2) if self.key_is_transposed else of_key, of_value, of_bias, None, None

    def reference(self, *inputs: Any) -> Any:
        query, key, value, bias, mask, seed = inputs
        if query.dim() == 4:
            key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        scores = query @ (key if self.key_is_transposed else key.mT) * fixed(self.scale)
        scores = scores if bias is None else scores + bias
        scores = scores if mask is None else scores.masked_fill(mask if self.mask_hides else ~mask, fixed(self.fill))
        if self.causal:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").triu(1)
            scores = scores.masked_fill(later, -math.inf)
        is_empty = (scores == -math.inf).all(-1, keepdim=True) & self.empty_rows_are_zero
        weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
        return (weights if seed is None else weights * self._dropout_factors(scores.shape, seed)) @ value

    def describe(self, *inputs: Any) -> str:
        arithmetic = _method(inputs[0], inputs[2]).arithmetic()
        return "attention in tiles" + (arithmetic and f", partly{arithmetic}")

    def cost(self, node: Node) -> int:
        query, _, value = (each.shape for each in node.inputs[:3])
        per_query: int = value[-2] * (query[-1] + value[-1] + 16)
        return math.prod(query[:-1], start=per_query)

    def _first_sample(self, batch: int) -> int:
        """In the whole batch. A sample may have several entries, as it has when heads or windows are folded in."""
        return 0 if self.rows is None or batch % self.rows.rows else batch // self.rows.rows * self.rows.start

    def _dropout_factors(self, scores: Shape, seed: Tensor) -> Tensor:
        """Even attention to the rows of an identity matrix shows the kernel's mask."""
        (*outer, queries, keys), probability = scores, fixed(self.dropout)
        identity = torch.eye(keys, dtype=torch.float32, device="cpu")
        query, key = (identity.new_zeros(*outer, length, 1) for length in (queries, keys))
        even = Attention(0.0, probability, rows=self.rows)
        shown: Tensor = run_now(even, query, key, identity.expand(*outer, keys, keys), None, None, seed)
        return (shown > 0).float() / (1 - float(probability))


def _method(query: Any, value: Any) -> Method:
    *heads, queries, depth = query.shape
    return choose_multiplier(math.prod(heads), queries, depth, value.shape[-2], _QUERIES_IN_A_TILE)


def _with_heads(x: Array, rank: int) -> Array:
    """With four dimensions. `rank` is the query's."""
    shape = (1,) * (rank - x.dim()) + x.shape
    return x if x.dim() == 4 else steps.reshaped(x, shape if rank == 4 else (shape[0], 1, *shape[1:]))


def _with_dense_rows(x: Array) -> Array:
    return x if x.strides[3] == 1 else steps.arranged(x)


def _over_scores(x: Array, scores: Shape) -> Array:
    """The kernels repeat only whole rows."""
    return _with_dense_rows(x.expand((*x.shape[:3], scores[3]))).expand(scores)


def _rows(x: Array | None) -> tuple[Array | None, Shape]:
    """The `Rows` of csrc/api.h."""
    return x, (0, 0, 0) if x is None else x.strides[:3]
