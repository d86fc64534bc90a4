"""Works out what a loss function would give for a whole batch, from what it gives for the parts.

A loss that is summed, weighted or masked is made of *terms*. Each is a total over the samples, times a slope that is
either fixed or one over some count. The totals and the counts of the parts add up to the whole batch's. To tell such
a term from any other sum that the function takes, it is also given the part with each sample twice.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Evaluate = Callable[[], Tensor]  # calls the loss function


class Term(NamedTuple):
    """Numbers, or lists of them where the function keeps several totals apart, as for each column."""

    place: int  # among the function's reductions
    total: Any
    slope: Any  # infinite for a count of 0
    is_fixed: Any


class Part(NamedTuple):
    """It can be sent as JSON."""

    size: int
    loss: float
    terms: list[Term]


class _Reduction(NamedTuple):
    name: str
    result: Tensor
    divisor: Tensor | float
    length: int  # of what it adds up


class _Reductions(TorchFunctionMode):
    """Notes the sums and the means that a gradient will pass through, and scales those that have a factor."""

    def __init__(self, factors: dict[int, Any]) -> None:
        super().__init__()
        self.found, self._factors = list[_Reduction](), factors

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not (isinstance(result, Tensor) and result.requires_grad and args):
            return result
        if (count := _count_in(func, args, kwargs, result)) is None:
            return result
        self.found.append(_Reduction(func.__name__, result, count, args[0].numel()))
        if (factor := self._factors.get(len(self.found) - 1)) is None:
            return result.clone()  # which the function may change in place
        factor = result.new_tensor(factor)
        return torch.where(factor == 0, 0, result) * factor  # a part with nothing to count may have NaN


@torch.no_grad()
def _count_in(func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Any:
    name, reduction, weight = getattr(func, "__name__", ""), kwargs.get("reduction"), kwargs.get("weight")
    if name in ("sum", "nansum", "dot") or reduction == "sum":
        return 1.0
    if name in ("mean", "nanmean"):
        return args[0].isnan().logical_not().sum() if name == "nanmean" else args[0].numel() / max(1, result.numel())
    if reduction != "mean":
        return len(args[0]) if reduction == "batchmean" else None
    if func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
        return label_weights(args[1], kwargs["ignore_index"], weight).sum()
    if func in (F.mse_loss, F.l1_loss) and weight is not None:
        return weight.sum()
    return func(*args, **kwargs | {"reduction": "none"}).numel()


def label_weights(labels: Tensor, ignored: int, class_weights: Tensor | None) -> Tensor:
    """What each label adds to cross-entropy's denominator."""
    counted = labels != ignored
    return counted if class_weights is None else class_weights[labels * counted] * counted


class Measured:
    """One call of the function, with the total and the slope of each of its reductions."""

    def __init__(self, evaluate: Evaluate) -> None:
        with torch.enable_grad(), _Reductions({}) as watched:
            loss = evaluate()
        found = watched.found if loss.requires_grad else []
        self.loss, self.names = float(loss.detach()), tuple(each.name for each in found)
        self.results, self.lengths = [each.result for each in found], [each.length for each in found]
        self.gradients: Any = found and torch.autograd.grad(loss, self.results, create_graph=True, allow_unused=True)
        counts = [_array(each.divisor) for each in found]
        with np.errstate(all="ignore"):
            self.totals = [np.where(n, _array(each) * n, 0) for each, n in zip(self.results, counts, strict=True)]
            self.slopes = [_array(each) / n for each, n in zip(self.gradients, counts, strict=True)]


class Terms:
    """Remembers which of a function's reductions are terms."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, ...], dict[int, Any]] = {}

    def measure(self, size: int, evaluate: Evaluate, with_samples_twice: Callable[[], Measured | None]) -> Part:
        once = Measured(evaluate)
        # A total or a count of 0 says nothing of other parts, and the function may have replaced that count.
        is_usual = all(np.all(np.isfinite(each) & (each != 0)) for each in (*once.totals, *once.slopes))
        if not is_usual or (found := self._known.get(once.names)) is None:
            twice = with_samples_twice()
            found = _find_terms(once, twice) if twice and twice.names == once.names else {}
        if is_usual:
            self._known[once.names] = found
        terms = [Term(at, once.totals[at].tolist(), once.slopes[at].tolist(), fixed) for at, fixed in found.items()]
        return Part(size, once.loss, terms)


def _find_terms(once: Measured, twice: Measured) -> dict[int, Any]:
    """For each term's place, whether its slope is fixed."""
    found: dict[int, Any] = {}
    for place, (total, slope) in enumerate(zip(once.totals, once.slopes, strict=True)):
        if not slope.any() or total.shape != twice.totals[place].shape:
            continue
        is_fixed, is_halved = (_are_close(by * twice.slopes[place], slope) for by in (1, 2))
        adds_up = np.all(_are_close(twice.totals[place], 2 * total) & (is_fixed | is_halved))
        # A total of 0 doubles even if it is over no samples, but over weights that start at 0.
        adds_up &= total.any() or twice.lengths[place] == 2 * once.lengths[place]
        is_linear = adds_up and not _follows(once.gradients[place], once.results)
        if is_linear and not _follows(once.results[place], [once.results[each] for each in found]):
            found[place] = is_fixed.tolist()
    return found


def _are_close(first: Any, second: Any) -> Any:
    return np.isclose(first, second, rtol=0.02, atol=0)  # half precision rounds that roughly


def _follows(tensor: Tensor, others: list[Tensor]) -> bool:
    if not (others and tensor.requires_grad):
        return False
    found = torch.autograd.grad(tensor, others, torch.ones_like(tensor), retain_graph=True, allow_unused=True)
    return any(each is not None for each in found)


def _array(value: Tensor | float | None) -> Any:
    return value.detach().cpu().double().numpy() if isinstance(value, Tensor) else np.float64(value or 0)


@np.errstate(all="ignore")
def with_slopes(evaluate: Evaluate, part: Part, slopes: Sequence[Any]) -> Tensor:
    """The part's loss, with these slopes in place of its terms' own."""
    pairs = zip(part.terms, slopes if part.terms else (), strict=True)
    with _Reductions(
        {term.place: np.nan_to_num(slope / np.array(term.slope), nan=0, posinf=0) for term, slope in pairs}
    ):
        return evaluate()


def _columns(parts: Sequence[Part]) -> list[list[Any]]:
    """For each term, its fields as arrays with a row for each part. ValueError if the parts have different terms."""
    columns = zip(*(terms for _, _, terms in parts if terms), strict=True)
    return [[np.array(field) for field in zip(*column, strict=True)] for column in columns]


@np.errstate(all="ignore")
def whole_slopes(parts: Sequence[Part]) -> list[Any]:
    """Each term's slope in the loss of all the parts together."""
    found = []
    for _, _, slopes, is_fixed in _columns(parts):
        fixed = np.where(np.isfinite(slopes[0]), slopes[0], np.nan)
        found.append(np.where(is_fixed.all(0), fixed, 1 / np.where(is_fixed, 0, 1 / slopes).sum(0)))
    return found


@np.errstate(all="ignore")
def whole_loss(parts: Sequence[Part]) -> float:
    """Whatever is not in a term, such as a penalty on the weights, is averaged over the parts by their sizes."""
    try:
        pairs = zip(_columns(parts), whole_slopes(parts), strict=True)
        of_terms = sum(np.sum(totals.sum(0) * slope) for (_, totals, _, _), slope in pairs)
    except ValueError:
        parts, of_terms = [Part(size, loss, []) for size, loss, _ in parts], 0
    rests = [
        (size, loss - sum(np.sum(np.multiply(total, slope)) for _, total, slope, _ in terms))
        for size, loss, terms in parts
        if all(np.all(np.isfinite(slope)) for _, _, slope, _ in terms) or len(parts) == 1
    ]
    return float(of_terms + np.float64(sum(size * rest for size, rest in rests)) / sum(size for size, _ in rests))
