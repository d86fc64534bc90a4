"""`einsum` of two tensors, as a matrix product."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from fulltilt.engine import internals
from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, FallbackError, require
from fulltilt.engine.graph.shapes import Order, Shape, order_of, strides_in
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy.readers.arguments import Spellings, require_floats
from fulltilt.engine.lazy.readers.matrices import matmul
from fulltilt.engine.lazy.readers.pointwise import multiply
from fulltilt.engine.lazy.readers.reductions import total
from fulltilt.engine.ops.views import Permute, reshape

Labels = Sequence[str]


def _einsum(equation: str, *operands: Any) -> Value:
    a, b = operands[0] if len(operands) == 1 else operands
    require_floats(a, b)
    order = _order_in_pytorch(equation, *(tuple(1 if size == 1 else 2 for size in x.shape) for x in (a, b)))
    left, right, out = _labels(equation, a.dim(), b.dim())
    sizes = dict(zip(left, a.shape, strict=True))
    require(len(sizes) == len(left) and len(set(right)) == len(right), "it takes a diagonal")
    for label, size in zip(right, b.shape, strict=True):
        require(sizes.setdefault(label, size) == size, "it broadcasts")
    batch, rows, columns = (
        [label for label in out if (label in left, label in right) == sides]
        for sides in ((True, True), (True, False), (False, True))
    )
    inner = [label for label in left if label in right and label not in out]

    def grouped(x: Value, own: Labels, *groups: Labels) -> Value:
        """With a dimension for each group, and summed along the labels that are in none."""
        kept = [own.index(label) for group in groups for label in group]
        summed = tuple(dim for dim in range(x.dim()) if dim not in kept)
        x = Permute((*kept, *summed))(total(x, summed) if summed else x)
        return reshape(x, [math.prod(sizes[label] for label in group) for group in groups])

    if not inner:
        return multiply(*(grouped(x, own, *([at] * (at in own) for at in out)) for x, own in ((a, left), (b, right))))
    require(any(sizes[label] != 1 for label in inner), "it sums single values")  # which PyTorch lays out otherwise
    outer = [batch] if batch else []
    product = matmul(grouped(a, left, *outer, rows, inner), grouped(b, right, *outer, inner, columns))
    found = [*batch, *rows, *columns]
    result = Permute(tuple(map(found.index, out)))(reshape(product, [sizes[label] for label in found]))
    result.strides = strides_in(result.shape, order)
    return result


def _labels(equation: str, *ranks: int) -> list[Labels]:
    """Those of each operand, then of the result. The dimensions under an ellipsis are numbered from the right."""
    given, arrow, wanted = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = given.split(",")
    hidden = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    require(max(hidden) < 10, NO_KERNEL)
    if not arrow:
        wanted = "." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    counted = zip((*terms, wanted), (*hidden, max(hidden)), strict=True)
    return [term.replace(".", "0123456789"[:count][::-1]) for term, count in counted]


@lru_cache(256)
def _order_in_pytorch(equation: str, *shapes: Shape) -> Order:
    """That of a product's result in memory, in which releases differ. Asking also checks the equation."""
    with internals.without_function_modes(), internals.without_dispatch_modes():
        try:
            result = torch.einsum(equation, *(torch.zeros(shape, device="cpu") for shape in shapes))
        except RuntimeError:
            raise FallbackError(WRONG_SHAPES) from None
        return order_of(result.shape, result.stride())


SPELLINGS: Spellings = [(_einsum, [torch.einsum])]
