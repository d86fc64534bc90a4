"""Lets an op take over the one that feeds it: a norm, a residual sum, a padding, an upsampling or a product."""

import math
from dataclasses import replace

from fulltilt._native import Pool
from fulltilt.engine.graph.symbols import fixed
from fulltilt.engine.graph.values import Node
from fulltilt.engine.lazy.wiring import Fused, Wiring, activation_of, has_floats, if_possible, is_plain_sum
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.activated import Activated
from fulltilt.engine.ops.convolution import Convolve
from fulltilt.engine.ops.copies import Concatenate, Pad
from fulltilt.engine.ops.dropout import Dropout
from fulltilt.engine.ops.epilogue import ABSENT, MOST_PIXELS, Epilogue
from fulltilt.engine.ops.pools import AdaptivePool, Pooling
from fulltilt.engine.ops.product import Product
from fulltilt.engine.ops.reductions import Sum
from fulltilt.engine.ops.row_norm import ResidualNorm, RowNorm
from fulltilt.engine.ops.upsampling import Upsample, WithUpsampling


def extend_epilogue(node: Node, wiring: Wiring) -> Fused | None:
    """Adds a sum, an activation or a pool to the epilogue before it. A pool also takes an activation before it."""
    if is_plain_sum(node):
        for own, residual in (node.inputs, node.inputs[::-1]):
            maker = wiring.maker_of(own)
            if maker and type(maker.op) is Epilogue and (longer := maker.op.with_residual()):
                return Fused(longer, (*maker.inputs[:-1], residual), [maker])
        return None
    activation, pool = activation_of(node), _pool_of(node)
    if not (activation or pool) or (maker := wiring.maker_of(node.inputs[0])) is None:
        return None
    if type(maker.op) is Epilogue:
        longer = maker.op.with_pool(pool) if pool else maker.op.with_activation(activation)
        return Fused(longer, maker.inputs, [maker]) if longer else None
    # A mean along the last of three dimensions is as likely a sequence's, which must not become channels-last.
    if pool and (before := activation_of(maker)) and (type(node.op) is Epilogue or node.output.dim() > 3):
        return Fused(Epilogue(activation=before, pool=pool), (*maker.inputs, *ABSENT), [maker])
    return None


def _pool_of(node: Node) -> Pooling | None:
    """A mean over all pixels is one."""
    if type(node.op) is Sum and node.op.is_mean and node.op.dims == tuple(range(2, node.output.dim())):
        fits = node.op.dims and math.prod(node.inputs[0].shape[2:]) < MOST_PIXELS
        return AdaptivePool(Pool.average, (1,) * len(node.op.dims)) if fits else None
    return node.op.pool if type(node.op) is Epilogue else None


def take_over(node: Node, wiring: Wiring) -> Fused | None:
    if type(node.op) is RowNorm:
        return _residual_norm(node, wiring)
    if type(node.op) is Convolve:
        return _padded_convolution(node, wiring)
    if activation_of(node):
        return _activated(node, wiring)
    if type(node.op) is Concatenate:
        return _with_upsampling(node, wiring) if node.op.dim < 2 and len(node.inputs) > 1 else None
    if node.op in (formulas.SUM, formulas.DIFFERENCE) and has_floats(node):
        return _with_upsampling(node, wiring) if node.inputs[0].shape == node.inputs[1].shape else None
    return None


def _residual_norm(norm: Node, wiring: Wiring) -> Fused | None:
    total, *parameters = norm.inputs
    addition = wiring.maker_of_shared(total, norm.output)
    if addition is None or not is_plain_sum(addition) or total in parameters:
        return None
    for x, branch in (addition.inputs, addition.inputs[::-1]):
        dropout = wiring.maker_of(branch)
        if dropout and type(dropout.op) is Dropout:
            op, (kept, seed) = ResidualNorm(norm.op, dropout.op), dropout.inputs
            if fused := if_possible(Fused(op, (x, kept, *parameters, seed), [dropout, addition], (total,))):
                return fused
    return Fused(ResidualNorm(norm.op), (*addition.inputs, *parameters, None), [addition], (total,))


def _padded_convolution(convolution: Node, wiring: Wiring) -> Fused | None:
    op, padding = convolution.op, wiring.maker_of(convolution.inputs[0])
    if padding is None or type(padding.op) is not Pad or op.output_padding is not None:
        return None
    if (unpadded := len(op.stride) - len(padding.op.margins)) < 0:
        return None
    op = replace(op, margins=((0, 0),) * unpadded + fixed(padding.op.margins))
    return Fused(op, (*padding.inputs, *convolution.inputs[1:]), [padding])


def _activated(node: Node, wiring: Wiring) -> Fused | None:
    product = wiring.maker_of(node.inputs[0])
    if product and isinstance(product.op, Product) and product.op.is_plain_matrix_product(product.inputs[1].shape):
        return Fused(Activated(product.op, node.op.activation), product.inputs, [product])
    return None


def _with_upsampling(node: Node, wiring: Wiring) -> Fused | None:
    for place, operand in enumerate(node.inputs):
        if (maker := wiring.maker_of(operand)) and type(maker.op) is Upsample:
            inputs = (*node.inputs[:place], *maker.inputs, *node.inputs[place + 1 :])
            return Fused(WithUpsampling(node.op, maker.op, place), inputs, [maker])
    return None
