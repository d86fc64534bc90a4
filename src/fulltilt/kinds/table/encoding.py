"""A table's rows as vectors: numbers as they are, with NaN for a gap, and categories one-hot."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.terms import Array
from fulltilt.kinds.encoding import TABLE_KEYS, Encoding, Size


@dataclass(frozen=True, kw_only=True)
class TableEncoding(Encoding):
    dimensions = 1
    origin_keys = TABLE_KEYS

    def __post_init__(self) -> None:
        features = self.origin.features
        are_named = {feature.name for feature in features} <= set(self.origin.columns)
        if not features or not are_named or self.input_shape != (sum(feature.width for feature in features),):
            raise ValueError("the features do not match the columns or the input shape")

    @classmethod
    def learn(cls, train: Manifest, size: Size) -> Self:
        return cls(input_shape=(sum(feature.width for feature in train.origin.features),), origin=train.origin)

    def describe(self) -> str:
        is_category = self._layout[0]
        counts = {"numeric": np.sum(~is_category), "categorical": np.sum(is_category)}
        parts = " and ".join(f"{count:,} {sort}" for sort, count in counts.items() if count)
        return f"rows of {parts} column{'s' * (len(is_category) > 1)}"

    def from_values(self, inputs: Values) -> Array:
        return np.asarray(inputs.values)

    def expand(self, rows: Array) -> Array:
        """A category is held as its place, and spread out only in the rows that are asked for."""
        is_category, starts = self._layout
        if not is_category.any():
            return rows
        spread = np.zeros((len(rows), *self.input_shape), np.float32)
        spread[:, starts[~is_category]] = rows[:, ~is_category]
        row, feature = np.nonzero(is_category & (rows >= 0))
        spread[row, starts[feature] + rows[row, feature].astype(int)] = 1
        return spread

    @cached_property
    def _layout(self) -> tuple[Array, Array]:
        """Whether each feature is a category, and where it starts in the vector."""
        widths = np.array([feature.width for feature in self.origin.features])
        is_category = np.array([feature.categories is not None for feature in self.origin.features])
        return is_category, np.cumsum(widths) - widths


ENCODING = TableEncoding
