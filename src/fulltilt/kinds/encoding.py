"""How one kind of data becomes arrays of one shape. It is chosen from the training data and stored with the run."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import msgspec

from fulltilt.data.formats.endings import Content, Kind
from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.origin import Origin, Shape
from fulltilt.data.terms import Array

TABLE_KEYS = ("features", "dialect", "columns", "label_column", "label_spellings", "id_column", "sample_axis")
_IMPLIED_KEYS = ("kind", "shape", "takes_any_size")
_NESTS = {"image": "pixel_table", "signal": "channels"}  # where other kinds store the keys of a table
_MOST_ENLARGEMENT = 4


@dataclass(frozen=True)
class Squares:
    """The colour squares that a pretrained backbone takes."""

    smallest: int
    largest: int
    for_few: tuple[int, int] = (0, 0)  # with fewer pictures than the first, the second is the largest side

    def shape_for(self, sides: tuple[int, ...], pictures: int) -> tuple[int, ...]:
        """Tiny pictures score worse when they are enlarged all the way. Most networks shrink one 32 times."""
        largest = self.for_few[1] if pictures < self.for_few[0] else self.largest
        side = min(largest, max(self.smallest, 32 * math.ceil(_MOST_ENLARGEMENT * min(sides) / 32)))
        return 3, side, side


Size = int | Squares | None  # the longer side that the user asked for, or what a backbone needs


@dataclass(frozen=True, kw_only=True)
class Encoding(ABC):
    """Values are not yet standardised. A kind implements `from_values`, `from_file` or both."""

    dimensions: ClassVar[int]
    input_shape: Shape
    origin: Origin

    def __post_init__(self) -> None:
        if len(self.input_shape) != self.dimensions:
            raise ValueError(f"the input shape is {self.input_shape}")

    @classmethod
    def learn(cls, train: Manifest, size: Size, network: str | None = None) -> Self:
        """`network` is the one that the user asked for."""
        return cls(input_shape=train.origin.shape, origin=train.origin)

    def for_more_data(self, train: Manifest) -> Self:
        """For a model that is trained further."""
        return replace(self, origin=train.origin)

    @property
    def kind(self) -> Kind:
        return self.origin.kind

    @property
    def known(self) -> Origin:
        """What discovery needs to read later data."""
        return replace(self.origin, shape=self.input_shape)

    @property
    @abstractmethod
    def origin_keys(self) -> tuple[str, ...]:
        """Those that are stored even with their usual values."""

    @abstractmethod
    def describe(self) -> str:
        """A phrase such as "3x32x32 images"."""

    @abstractmethod
    def from_values(self, inputs: Values) -> Array:
        """A row for each of them."""

    def from_file(self, content: Content, *, is_to_predict: bool = False) -> Array:
        """Raises UnreadableError. For training and scoring, it may take a quicker way that rounds differently."""
        raise NotImplementedError

    def expand(self, rows: Array) -> Array:
        """From what `from_values` gave to `input_shape`, if that is more compact."""
        return rows

    def columns(self) -> dict[str, slice]:
        """Where each named column or channel lies, along the first axis of what `from_values` gives."""
        ends = list(accumulate((each.slots for each in self.origin.features if self.kind != "image"), initial=0))
        return {each.name: slice(*pair) for each, pair in zip(self.origin.features, pairwise(ends), strict=False)}

    def stored(self) -> dict[str, Any]:
        own, usual = msgspec.to_builtins(self), msgspec.to_builtins(Origin(kind=self.kind))
        origin = {key: value for key, value in own.pop("origin").items() if key not in _IMPLIED_KEYS}
        stored: dict[str, Any] = own | {
            key: value for key, value in origin.items() if key in self.origin_keys or value != usual[key]
        }
        if self.origin.features and self.kind in _NESTS:
            table = {"input_shape": [len(self.origin.features)]} | {key: origin[key] for key in TABLE_KEYS}
            stored = {key: stored[key] for key in stored if key in self.origin_keys or key not in TABLE_KEYS} | {
                _NESTS[self.kind]: table
            }
        return stored


def encoding_class(kind: Kind) -> type[Encoding]:
    found: type[Encoding] = import_module(f"fulltilt.kinds.{kind}.encoding").ENCODING
    return found


def stored_encoding(kind: Kind, stored: dict[str, Any]) -> Encoding:
    """Ignores unknown keys. Raises ValueError or TypeError on what `stored` cannot have given."""
    origin = msgspec.convert(stored | (stored.get(_NESTS.get(kind, "")) or {}) | {"kind": kind}, Origin)
    return msgspec.convert(stored | {"origin": origin}, encoding_class(kind))
