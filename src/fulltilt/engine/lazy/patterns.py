"""Recognises whole computations that models spell out call by call."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fulltilt._native import ActivationKind
from fulltilt.engine.fallback import FallbackError
from fulltilt.engine.lazy.nodes import Fused, Node
from fulltilt.engine.lazy.readers.pools import ROW_MEAN
from fulltilt.engine.lazy.readers.products import BIASED_MATMUL, MATMUL, SOFTMAX
from fulltilt.engine.lazy.values import Value
from fulltilt.engine.lazy.views import View
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.activations import TANH, Activation
from fulltilt.engine.ops.attention import Attention
from fulltilt.engine.ops.copies import Concatenate
from fulltilt.engine.ops.epilogue import ADD, alone
from fulltilt.engine.ops.rotary import Rotate
from fulltilt.engine.ops.row_norm import RowNorm

# The node that makes an operand, if only one call reads it and the model has let go of it.
MakerOf = Callable[[Any], Node | None]

ENDS = {id(MATMUL), id(formulas.PRODUCT), id(ADD)}

_TANH_GELU = Activation(ActivationKind.gelu_tanh)


def match(last: Node, maker_of: MakerOf) -> Fused | None:
    """The pattern that ends with this node, which is one of `ENDS`."""
    if last.does is MATMUL:
        return _attention(last, maker_of)
    if last.does is ADD:
        return _rotary(last, maker_of)
    return _weighted_rms_norm(last, maker_of) or _rms_norm(last, maker_of) or _tanh_gelu(last, maker_of)


def _name(node: Node | None) -> str | None:
    return node.does.name if node is not None and isinstance(node.does, formulas.Formula) else None


def _attention(last: Node, maker_of: MakerOf) -> Fused | None:
    """dropout(softmax(mask(scale * query @ key + bias))) @ value."""
    op = Attention(1.0, empty_rows_are_zero=False, key_is_transposed=True)
    bias = mask = seed = None
    nodes, node = [last], maker_of(last.inputs[0])

    def step_back(to: Any) -> Any:
        nodes.append(node)  # type: ignore[arg-type]
        return maker_of(to)

    if node and _name(node) == "dropout":
        op, seed = replace(op, dropout=node.does.number), node.inputs[1]
        node = step_back(node.inputs[0])
    if node is None or node.does is not SOFTMAX:
        return None
    scores, node = node.output.shape, step_back(node.inputs[0])
    if node and _name(node) in ("filled", "kept"):
        op, mask = replace(op, fill=node.does.number, mask_hides=_name(node) == "filled"), node.inputs[1]
        node = step_back(node.inputs[0])
    if node and node.does in (ADD, formulas.SUM):
        leads_on = [
            (maker := maker_of(term)) is not None and (maker.does is MATMUL or _name(maker) == "times")
            for term in node.inputs
        ]
        term, bias = node.inputs[:: 1 if leads_on[0] else -1]
        node = step_back(term)
    while node and _name(node) == "times":
        op = replace(op, scale=op.scale * node.does.number)
        node = step_back(node.inputs[0])
    if node and node.does is BIASED_MATMUL and bias is None and op.scale == 1:
        bias = node.inputs[2]
    elif node is None or node.does is not MATMUL:
        return None
    if node.output.shape != scores:
        return None
    inputs: tuple[Any, ...] = (*node.inputs[:2], last.inputs[1], bias, mask, seed)
    try:
        op.output_shape(*inputs)
    except FallbackError:
        return None
    return Fused(op, inputs, [node, *reversed(nodes)], copied=(0, 1, 2, 3), keeps_output=True)


def _rotary(last: Node, maker_of: MakerOf) -> Fused | None:
    """x * cos + cat(-second half of x, first half of x) * sin."""
    straight, crossed = map(maker_of, last.inputs)
    if not (straight and crossed and straight.does is crossed.does is formulas.PRODUCT):
        return None
    (x, cos), (turned, sin) = straight.inputs, crossed.inputs
    nodes = _half_turn(x, maker_of(turned), maker_of)
    if not nodes or getattr(cos, "dtype", None) is torch.bool or getattr(sin, "dtype", None) is torch.bool:
        return None
    try:
        Rotate().output_shape(x, cos, sin)
    except FallbackError:
        return None
    return Fused(Rotate(), (x, cos, sin), [straight, *nodes, crossed, last])


def _half_turn(x: Any, cat: Node | None, maker_of: MakerOf) -> list[Node]:
    """The nodes that lead from `x` to this concatenation, if it is cat(-second half, first half)."""
    if type(x) is not Value or cat is None or type(cat.does) is not Concatenate or len(cat.inputs) != 2:
        return []
    negation = maker_of(cat.inputs[0])
    if negation is None or negation.does is not formulas.times(-1.0) or cat.output.shape != x.shape:
        return []
    width, halves = x.shape[-1] // 2, (cat.inputs[1], negation.inputs[0])
    views = []
    for index, half in enumerate(halves):
        view = maker_of(half)
        if view is None or type(view.does) is not View or view.inputs[0] is not x or not set(view.outputs) <= {*halves}:
            return []
        place = (*x.shape[:-1], width), x.strides, x.offset + index * width * x.strides[-1]
        if (half.shape, half.strides, half.offset) != place:
            return []
        views.append(view)
    return [*dict.fromkeys(views), negation, cat]


def _rms_norm(last: Node, maker_of: MakerOf) -> Fused | None:
    """x * rsqrt(mean(x ** 2) + epsilon)."""
    for x, factor in (last.inputs, last.inputs[::-1]):
        nodes = [last]
        for fits in (formulas.INVERSE_ROOT, "plus", ROW_MEAN, (formulas.SQUARE, formulas.PRODUCT)):
            node = maker_of(factor)
            if node is None or not (node.does in fits if type(fits) is tuple else fits in (node.does, _name(node))):
                break
            nodes.insert(0, node)
            factor = node.inputs[0]
        else:
            if all(_is_same(operand, x) for operand in nodes[0].inputs):
                return Fused(RowNorm(tuple(x.shape[-1:]), nodes[2].does.number, False), (x, None, None), nodes)
    return None


def _weighted_rms_norm(last: Node, maker_of: MakerOf) -> Fused | None:
    for normalised, weight in (last.inputs, last.inputs[::-1]):
        is_weight = isinstance(weight, Tensor) and weight.is_floating_point() and weight.is_contiguous()
        if is_weight and weight.shape == last.output.shape[-1:] and (node := maker_of(normalised)):
            fused = _rms_norm(node, maker_of) if node.does is formulas.PRODUCT else None
            if fused and node.output.shape == last.output.shape:
                return Fused(fused.op, (fused.inputs[0], weight, None), [*fused.nodes, last])
    return None


def _tanh_gelu(last: Node, maker_of: MakerOf) -> Fused | None:
    """0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))."""
    nodes = [last]

    def argument(result: Any, name: str, number: float = 0.0) -> Any:
        node = maker_of(result)
        if node is None or _name(node) != name or not math.isclose(node.does.number, number, rel_tol=1e-7):
            return None
        nodes.append(node)
        return node.inputs[0]

    x, tanh = argument(last.inputs[0], "times", 0.5), maker_of(argument(last.inputs[1], "plus", 1.0))
    if x is None or tanh is None or tanh.does is not TANH:
        return None
    total = maker_of(argument(tanh.inputs[0], "times", math.sqrt(2 / math.pi)))
    if total is None or total.does is not ADD:
        return None
    cubed = (argument(argument(term, "times", 0.044715), "cube") for term in total.inputs if not _is_same(term, x))
    if [each is not None and _is_same(each, x) for each in cubed] != [True]:
        return None
    last, halving, increment, scaling, weighing, cube = nodes
    return Fused(*alone(_TANH_GELU, (x,)), [halving, cube, weighing, total, scaling, tanh, increment, last])


def _is_same(a: Any, b: Any) -> bool:
    if a is b or Value in (type(a), type(b)):
        return a is b
    return not (a.requires_grad or b.requires_grad) and (a.data_ptr(), a.shape, a.stride()) == (
        b.data_ptr(),
        b.shape,
        b.stride(),
    )
