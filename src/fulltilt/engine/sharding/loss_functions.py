"""A loss function that we know nothing of, on the parts of a batch."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.engine.memory import is_out_of_memory
from fulltilt.engine.nested import cloned, map_leaves
from fulltilt.engine.saved_tensors import preserving_buffers
from fulltilt.engine.sharding.shard import Shard
from fulltilt.engine.sharding.terms import Measured, Part, Terms, whole_loss, whole_slopes, with_slopes
from fulltilt.errors import InputError


class Scored(NamedTuple):
    """What the function takes, for `size` samples."""

    output: Any
    targets: Any
    size: int
    has_own_rows: bool = False  # as a batch of graphs has, with a target for each node

    @property
    def rows(self) -> int:
        is_counted = self.has_own_rows and isinstance(self.targets, Tensor) and self.targets.dim()
        return len(self.targets) if is_counted else self.size

    def standing_in_for(self, other: "Scored") -> "Scored":
        return other._replace(output=_resized(self.output, self.rows, other.rows))


class LossFunction:
    def __init__(self, loss: Callable[[Any, Any], Tensor], modules: nn.Module) -> None:
        """`modules` are the loss's own."""
        self.loss, self._modules, self._terms = loss, modules, Terms()

    def measure(self, scored: Scored) -> Part | None:
        """It leaves no trace in the model, the loss or the batch. None if the function fails on such copies.

        A gradient penalty does, since it needs the graph between the outputs.
        """

        def evaluate(times: int) -> Tensor:
            own = map_leaves(_cut_off, scored.output), scored.targets
            return self.loss(*_resized(own, scored.rows, times * scored.rows))

        twice = partial(_unless_it_fails, Measured, partial(evaluate, 2))
        with preserving_buffers(self._modules):
            found: Part | None = _unless_it_fails(self._terms.measure, scored.size, partial(evaluate, 1), twice)
        return found

    def part_of(self, scored: Scored) -> Part:
        """For validation, which calls the function for real. It has no terms if the copies gave another loss."""
        part, loss = self.measure(scored), float(torch.as_tensor(self.loss(scored.output, scored.targets)).detach())
        is_alike = part is not None and np.isclose(part.loss, loss, rtol=1e-2, equal_nan=True)
        return part if part and is_alike else Part(scored.size, loss, [])


class WholeLoss:
    """Gives each micro-batch of one step its share of the whole batch's loss.

    The counts that the loss divides by are needed before the first backward pass. They nearly always follow from the
    targets, so they are foreseen with the first micro-batch's output in place of the others'. `confirmed` checks it.
    """

    def __init__(self, function: LossFunction, first: Scored, others: Iterable[Scored], rounding: float) -> None:
        self._function, self._parts, self._tolerance = function, list[Part](), max(1e-3, 4 * rounding)
        foreseen = [function.measure(first) or Part(first.size, 0, [])]
        for other in others:
            foreseen.append(function.measure(other) or foreseen[0]._replace(size=other.size))
        self._size, self._slopes = sum(part.size for part in foreseen), _slopes_of(foreseen)

    def of_next(self, scored: Scored) -> Tensor:
        """As a mean, so that it counts by the batch's size."""
        if (part := self._function.measure(scored)) is None:
            loss = torch.as_tensor(self._function.loss(scored.output, scored.targets))
            self._parts.append(Part(scored.size, float(loss.detach()), []))
            return loss
        self._parts.append(part)
        if len(part.terms) not in (0, len(self._slopes)):
            raise _indivisible()
        slopes = [slope * self._size / scored.size for slope in self._slopes]
        return with_slopes(partial(self._function.loss, scored.output, scored.targets), part, slopes)

    def confirmed(self) -> float:
        """The whole batch's loss."""
        for found, used in zip(_slopes_of(self._parts), self._slopes, strict=False):
            if np.isfinite(found).all() and not np.allclose(found, used, rtol=self._tolerance, atol=0):
                raise _indivisible()
        return whole_loss(self._parts)


def _unless_it_fails(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a call on made-up outputs, which may not fit the targets."""
    try:
        return function(*arguments)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None


def _slopes_of(parts: list[Part]) -> list[Any]:
    try:
        return whole_slopes(parts)
    except ValueError:
        raise _indivisible() from None


def _indivisible() -> InputError:
    return InputError(
        "Micro-batches cannot give this loss's update, since its terms, or the counts that it divides by, depend on "
        "more than each sample's targets. Leave micro_batch_size out and use a smaller batch, or divide by a count of "
        "the targets, with no branch."
    )


def _resized(values: Any, rows: int, wanted: int) -> Any:
    """A copy in which the samples are cut off or repeated, as far as sizes tell where those are."""

    def resize(leaf: Any) -> Any:
        if rows == wanted or not isinstance(leaf, Tensor) or (axis := Shard(0, rows, rows).axis_in(leaf.shape)) is None:
            return cloned(leaf)
        length = leaf.shape[axis]
        return leaf.index_select(axis, torch.arange(length // rows * wanted, device=leaf.device) % length)

    return map_leaves(resize, values)


def _cut_off(leaf: Any) -> Any:
    return leaf.detach().requires_grad_(leaf.is_floating_point()) if isinstance(leaf, Tensor) else leaf
