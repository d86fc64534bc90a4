"""A table's rows as vectors: numbers with NaN for a gap, one-hot categories, and indices for a network that embeds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.origin import Feature
from fulltilt.data.terms import Array
from fulltilt.kinds.encoding import TABLE_KEYS, Encoding, Size

NETWORK = "table-net"  # the one that embeds
MOST_ONE_HOT = 32  # categories of a column, for that network
_BAG_SIZE = 2048  # of a text, for any other

Sort = Literal["numbers", "one-hot", "index", "tokens", "bag"]


class Block(NamedTuple):
    """A stretch of the vector, and the slots of the stored row that it comes from."""

    feature: Feature
    sort: Sort
    slots: slice
    places: slice


@dataclass(frozen=True, kw_only=True)
class TableEncoding(Encoding):
    dimensions = 1
    origin_keys = TABLE_KEYS

    embeds: bool = False
    caps: bool = True  # whether a value far from the others is cut off, where otherwise it is only brought nearer

    def __post_init__(self) -> None:
        features = self.origin.features
        are_named = {feature.name for feature in features} <= set(self.origin.columns)
        if not features or not are_named or self.input_shape != (self.blocks[-1].places.stop,):
            raise ValueError("the features do not match the columns or the input shape")

    @classmethod
    def learn(cls, train: Manifest, size: Size, network: str | None = None) -> Self:
        *_, last = _blocks(train.origin.features, embeds := network in (None, NETWORK))
        return cls(input_shape=(last.places.stop,), origin=train.origin, embeds=embeds, caps=False)

    def for_more_data(self, train: Manifest) -> Self:
        *_, last = _blocks(train.origin.features, self.embeds)
        return replace(self, input_shape=(last.places.stop,), origin=train.origin)

    def describe(self) -> str:
        sorts = [
            "text" if each.tokens else "date" if each.parts else "numeric" if each.is_number else "categorical"
            for each in self.origin.features
        ]
        counts = {sort: sorts.count(sort) for sort in ("numeric", "categorical", "date", "text")}
        *others, last = (f"{count:,} {sort}" for sort, count in counts.items() if count)
        return f"rows of {', '.join(others)}{' and ' * bool(others)}{last} column{'s' * (len(sorts) > 1)}"

    def from_values(self, inputs: Values) -> Array:
        return np.asarray(inputs.values)

    def expand(self, rows: Array) -> Array:
        """A category is held as its place and a text as its tokens, and both are spread out only when asked for."""
        slots, places, spread_out = self._spreading
        if not spread_out:
            return rows
        vectors = np.zeros((len(rows), *self.input_shape), np.float32)
        vectors[:, places] = rows[:, slots]
        for block in spread_out:
            cells = rows[:, block.slots].astype(int)
            row, slot = np.nonzero(cells >= (block.sort == "bag"))
            vectors[:, block.places][row, cells[row, slot] % (block.places.stop - block.places.start)] = 1
        return vectors

    @cached_property
    def blocks(self) -> list[Block]:
        return list(_blocks(self.origin.features, self.embeds))

    def places_of(self, *sorts: str) -> Array:
        return _joined([block.places for block in self.blocks if block.sort in sorts])

    @cached_property
    def _spreading(self) -> tuple[Array, Array, list[Block]]:
        """The slots that are copied, their places, and the other blocks."""
        copied = "numbers", "index", "tokens"
        slots = _joined([block.slots for block in self.blocks if block.sort in copied])
        return slots, self.places_of(*copied), [block for block in self.blocks if block.sort not in copied]


def _blocks(features: tuple[Feature, ...], embeds: bool) -> Iterator[Block]:
    slot = place = 0
    for feature in features:
        numbers, categories = feature.is_number + len(feature.parts), len(feature.categories or ())
        is_indexed = embeds and (categories > MOST_ONE_HOT or feature.is_number)
        sizes: list[tuple[Sort, int, int]] = [
            ("numbers", numbers, numbers),
            ("index", 1, 1) if is_indexed and categories else ("one-hot", feature.categories is not None, categories),
            ("tokens", feature.tokens, feature.tokens) if embeds else ("bag", feature.tokens, _BAG_SIZE),
        ]
        for sort, slots, places in sizes:
            if slots:
                yield Block(feature, sort, slice(slot, slot := slot + slots), slice(place, place := place + places))


def _joined(stretches: list[slice]) -> Array:
    return np.array([index for each in stretches for index in range(each.start, each.stop)], int)


ENCODING = TableEncoding
