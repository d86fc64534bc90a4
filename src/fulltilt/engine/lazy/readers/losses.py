"""The usual losses."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from fulltilt.engine.fallback import NO_KERNEL, WRONG_SHAPES, require
from fulltilt.engine.graph import terms
from fulltilt.engine.graph.shapes import broadcast_shape, replaced, strides_in
from fulltilt.engine.graph.symbols import is_integer
from fulltilt.engine.graph.terms import Term, select
from fulltilt.engine.graph.values import Value
from fulltilt.engine.lazy import strides
from fulltilt.engine.lazy.readers.arguments import Spellings, number, require_floats
from fulltilt.engine.lazy.readers.indexing import checked_indices
from fulltilt.engine.lazy.readers.pointwise import add, apply, clamp, extreme_of_two, multiply, subtract, xlogy
from fulltilt.engine.lazy.readers.reductions import pairwise_distance, softmax, total
from fulltilt.engine.ops import formulas
from fulltilt.engine.ops.formulas import Formula, each
from fulltilt.engine.ops.indexing import Gather
from fulltilt.engine.ops.reductions import LOG_SOFTMAX
from fulltilt.engine.ops.views import detach, reshape
from fulltilt.engine.ops.vocabulary import CrossEntropy

FEWEST_CLASSES, FEWEST_SCORES = 64, 65_536  # for the kernel that stores no probabilities


def _reduced(losses: Value, reduction: Any = "mean", size_average: Any = None, reduce: Any = None) -> Value:
    require(size_average is None and reduce is None and reduction in ("none", "sum", "mean"), NO_KERNEL)
    return losses if reduction == "none" else total(losses, is_mean=reduction == "mean")


def _pointwise(formula: Callable[..., Value], input: Value, target: Value, weight: Any = None, **options: Any) -> Value:
    require_floats(input, target, weight)
    require(input.shape == target.shape, "PyTorch warns of these shapes")
    losses = formula(input, target)
    if weight is not None:
        require(broadcast_shape(input.shape, weight.shape) == input.shape and not weight.requires_grad, NO_KERNEL)
        losses = formulas.PRODUCT(losses, weight)
    losses.strides = strides.of_elementwise(input.shape, input, target)
    return _reduced(losses, **options)


def _of_error(write: Callable[[Term], Term], input: Value, target: Value, weight: Any = None, **options: Any) -> Value:
    require(weight is None, NO_KERNEL)
    return _pointwise(Formula(lambda x, y: write(x - y)), input, target, **options)


def _huber(
    input: Value, target: Value, delta: Any = 1.0, weight: Any = None, slope: Any = None, **options: Any
) -> Value:
    """A parabola within `delta`, and straight lines beyond it."""
    require(number(delta) > 0 and weight is None, NO_KERNEL)
    slope = delta if slope is None else slope

    def write(x: Term, y: Term) -> Term:
        error = abs(x - y)
        return select(error < delta, error * error * (0.5 * slope / delta), (error - 0.5 * delta) * slope)

    def slopes(g: Term, _: Term, x: Term, y: Term) -> list[Term]:
        error = x - y
        part = g * select(error <= -delta, -slope, select(error >= delta, slope, error * (slope / delta)))
        return [part, -part]

    return _pointwise(Formula(write, slopes=slopes), input, target, **options)


def _smooth_l1(input: Value, target: Value, beta: Any = 1.0, **options: Any) -> Value:
    return _huber(input, target, beta, slope=1.0, **options)


_WITH_LOGITS = Formula(
    lambda x, y: (1 - y) * x + terms.softplus(-x), slopes=lambda g, _, x, y: [(terms.sigmoid(x) - y) * g, -x * g]
)
_WEIGHTED_WITH_LOGITS = Formula(lambda x, y, w: (1 - y) * x + ((w - 1) * y + 1) * terms.softplus(-x))


def _with_logits(input: Value, target: Value, pos_weight: Any = None, **options: Any) -> Value:
    require_floats(input, pos_weight)
    if pos_weight is None:
        losses = _pointwise(_WITH_LOGITS, input, target, **options)
    else:
        require(broadcast_shape(input.shape, pos_weight.shape) == input.shape, WRONG_SHAPES)
        require(not pos_weight.requires_grad, NO_KERNEL)
        losses = _pointwise(lambda x, y: _WEIGHTED_WITH_LOGITS(x, y, pos_weight), input, target, **options)
    if losses.dim():  # PyTorch works in `1 - target`
        losses.strides = strides.of_elementwise(losses.shape, 1, target)
    return losses


def checked_binary_cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Any:
    """Binary cross-entropy on values that are known to be probabilities."""
    if has_torch_function((input, target)):
        return handle_torch_function(checked_binary_cross_entropy, (input, target), input, target, **options)
    return F.binary_cross_entropy(input, target, **options)


def _binary_cross_entropy(input: Value, target: Value, **options: Any) -> Value:
    require(not target.requires_grad, NO_KERNEL)
    formula = Formula(
        lambda x, y: (y - 1) * terms.maximum(terms.log1p(-x), -100) - y * terms.maximum(terms.log(x), -100),
        slopes=lambda g, _, x, y: [g * (x - y) / terms.maximum((1 - x) * x, 1e-12)] * 2,
    )
    return _pointwise(formula, input, target, **options)


def _kl_div(input: Value, target: Value, reduction: Any = "mean", log_target: Any = False, **options: Any) -> Value:
    require_floats(input, target)
    require(reduction != "mean" and input.dim(), NO_KERNEL)
    if log_target:
        losses = multiply(apply(terms.exp, target), subtract(target, input))
    else:
        losses = subtract(xlogy(target, target), multiply(target, input))
    if reduction == "batchmean":
        return formulas.over(input.shape[0])(_reduced(losses, "sum", **options))
    return _reduced(losses, reduction, **options)


def _soft_margin(input: Value, target: Value, **options: Any) -> Value:
    require(not target.requires_grad, NO_KERNEL)
    return _pointwise(Formula(lambda x, y: terms.softplus(-x * y)), input, target, **options)


def _poisson(input: Value, target: Value, log_input: bool, full: bool, eps: Any, **options: Any) -> Value:
    require(not full, NO_KERNEL)
    eps = number(eps)
    formula = Formula(lambda x, y: terms.exp(x) - y * x if log_input else x - y * terms.log(x + eps))
    return _pointwise(formula, input, target, **options)


def _margin_ranking(input1: Value, input2: Value, target: Value, margin: Any = 0, **options: Any) -> Value:
    require(input1.dim() == input2.dim() == target.dim() and target.dtype is not torch.bool, WRONG_SHAPES)
    shortfall = multiply(apply(Term.__neg__, target), subtract(input1, input2))
    return _reduced(clamp(add(shortfall, margin), 0), **options)


def _triplet(
    anchor: Value, positive: Value, negative: Value, margin: Any, p: Any, eps: Any, swap: bool, **options: Any
) -> Value:
    require(anchor.dim() == positive.dim() == negative.dim() and number(margin) > 0, WRONG_SHAPES)
    near, far = (pairwise_distance(anchor, each, p, eps) for each in (positive, negative))
    if swap:
        far = extreme_of_two(False, far, pairwise_distance(positive, negative, p, eps))
    return _reduced(clamp(subtract(add(near, margin), far), 0), **options)


def _hinge_embedding(input: Value, target: Value, margin: Any = 1.0, **options: Any) -> Value:
    require_floats(input)
    losses = each(
        lambda x, short, y: select(terms.equal(y, 1), 0, short) + select(terms.equal(y, -1), 0, x),
        *(input, clamp(subtract(margin, input), 0), detach(target)),
    )
    losses.strides = strides.of_elementwise(losses.shape, target, input)
    return _reduced(losses, **options)


def _cosine_embedding(input1: Value, input2: Value, target: Value, margin: Any = 0, **options: Any) -> Value:
    require_floats(input1, input2)
    require(input1.shape == input2.shape and input1.dim() == 2 and target.shape == input1.shape[:1], NO_KERNEL)
    pairs = (input1, input2), (input1, input1), (input2, input2)
    sums = [reshape(total(formulas.PRODUCT(*pair), (1,)), target.shape) for pair in pairs]
    cosine = each(lambda both, first, second: both / terms.sqrt((first + 1e-12) * (second + 1e-12)), *sums)
    losses = each(
        lambda cosine, excess, y: select(terms.equal(y, 1), 1 - cosine, 0) + select(terms.equal(y, -1), excess, 0),
        *(cosine, clamp(subtract(cosine, margin), 0), detach(target)),
    )
    return _reduced(losses, **options)


def _class_dim(input: Value, weight: Any) -> int:
    require_floats(input, weight)
    require(input.dim(), WRONG_SHAPES)
    dim = min(1, input.dim() - 1)
    require(weight is None or (weight.shape == (input.shape[dim],) and not weight.requires_grad), WRONG_SHAPES)
    return dim


def _by_class(weight: Value, x: Value, dim: int) -> Value:
    return reshape(weight, replaced((1,) * x.dim(), dim, *weight.shape))


def _checked_targets(input: Value, target: Value, dim: int, ignored: Any) -> Value:
    require(is_integer(ignored) and abs(ignored) < 2**24 and target.shape == replaced(input.shape, dim), WRONG_SHAPES)
    return checked_indices(target, input.shape[dim], 0, ignored)


def _averaged(losses: Value, weights: Value, reduction: Any = "mean", **options: Any) -> Value:
    """The mean is over the targets that count."""
    summed = _reduced(losses, "sum" if reduction == "mean" else reduction, **options)
    return formulas.QUOTIENT(summed, total(weights)) if reduction == "mean" else summed


def _counted(targets: Value, ignored: int) -> Value:
    return each(lambda target: 1 - terms.equal(target, ignored), targets)


def _nll_loss(
    input: Value, target: Value, weight: Any = None, ignore_index: Any = -100, smoothing: Any = 0.0, **options: Any
) -> Value:
    dim = _class_dim(input, weight)
    places = reshape(_checked_targets(input, target, dim, ignore_index), replaced(input.shape, dim, 1))
    pick, weights = Gather(dim, ignore_index), _counted(places, ignore_index)
    counted = weights
    if weight is not None:
        weights = reshape(Gather(0, ignore_index)(weight, reshape(places, (places.numel(),))), places.shape)
    losses = each(lambda picked, weight: 0 - picked * weight, pick(input, places), weights)
    if smoothing:
        sums = total(input if weight is None else formulas.PRODUCT(input, _by_class(weight, input, dim)), (dim,))
        share = smoothing / input.shape[dim]
        losses = each(lambda own, sums, n: own * (1 - smoothing) - select(n, sums, 0) * share, losses, sums, counted)
    losses = reshape(losses, target.shape)
    losses.strides = strides_in(losses.shape)
    return _averaged(losses, weights, **options)


def _cross_entropy(
    input: Value,
    target: Value,
    weight: Any = None,
    ignore_index: Any = -100,
    label_smoothing: Any = 0.0,
    **options: Any,
) -> Value:
    dim = _class_dim(input, weight)
    require(0 <= number(label_smoothing) <= 1, NO_KERNEL)
    classes = input.shape[dim]
    if input.shape == target.shape:  # probabilities
        require_floats(target)
        require(ignore_index < 0, NO_KERNEL)
        logs = softmax(LOG_SOFTMAX, input, dim)
        logs = logs if weight is None else formulas.PRODUCT(logs, _by_class(weight, input, dim))
        parts = each(
            lambda log, share: -log * (share * (1 - label_smoothing) + label_smoothing / classes), logs, target
        )
        return _reduced(reshape(total(parts, (dim,)), replaced(input.shape, dim)), **options)
    if input.dim() == 2 and weight is None and classes >= FEWEST_CLASSES and math.prod(input.shape) >= FEWEST_SCORES:
        losses = CrossEntropy(ignore_index, label_smoothing)(input, _checked_targets(input, target, dim, ignore_index))
        return _averaged(losses, _counted(target, ignore_index), **options)
    return _nll_loss(softmax(LOG_SOFTMAX, input, dim), target, weight, ignore_index, label_smoothing, **options)


SPELLINGS: Spellings = [
    (lambda input, target, **options: _of_error(lambda error: error * error, input, target, **options), [F.mse_loss]),
    (lambda input, target, **options: _of_error(abs, input, target, **options), [F.l1_loss]),
    (_smooth_l1, [F.smooth_l1_loss]),
    (_huber, [F.huber_loss]),
    (_with_logits, [F.binary_cross_entropy_with_logits]),
    (_binary_cross_entropy, [checked_binary_cross_entropy]),
    (_kl_div, [F.kl_div]),
    (_soft_margin, [F.soft_margin_loss]),
    (_poisson, [F.poisson_nll_loss]),
    (_margin_ranking, [F.margin_ranking_loss]),
    (_triplet, [F.triplet_margin_loss]),
    (_hinge_embedding, [F.hinge_embedding_loss]),
    (_cosine_embedding, [F.cosine_embedding_loss]),
    (_nll_loss, [F.nll_loss]),
    (_cross_entropy, [F.cross_entropy]),
]
