"""What every reader returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from fulltilt.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

    from fulltilt.data.labels.formats import LabelFormat
    from fulltilt.data.tabular.table import Table

Array = NDArray[Any]
TaskName = Literal["classification", "regression", "multi-label"]
Kind = Literal["image", "audio", "signal", "table"]

MAX_CLASSES = 10_000
BY_FOLDER = "folder"  # what --label takes to say that the folders are the classes

_MOST_JOINED, _MOST_ENLARGEMENT = 256, 4


@dataclass(frozen=True)
class Samples:
    """Encoded inputs with the user's own labels.

    `inputs` may be a mapped file, or make its rows on demand, so `take` a batch at a time.
    """

    inputs: Array
    labels: Array  # one for each sample: a class, a float or joined tags. Empty for inputs to predict
    source: str  # names the samples in messages
    rows: Array | None = None  # the rows of `inputs` that belong here, if not all do
    names: list[str] | None = None  # of each sample. Otherwise they are source[0], source[1] and so on
    groups: Array | None = None  # one for each sample. Those of a group are held out together, or not at all

    def __len__(self) -> int:
        return len(self.inputs if self.rows is None else self.rows)

    def name_of(self, index: int) -> str:
        return self.names[index] if self.names else f"{self.source}[{index}]"

    def take(self, which: Array | slice) -> Array:
        return np.array(self.inputs[which if self.rows is None else self.rows[which]])

    def select(self, mask: NDArray[np.bool_]) -> Self:
        rows = np.flatnonzero(mask) if self.rows is None else self.rows[mask]
        names, groups = (
            self.names and list(compress(self.names, mask)),
            None if self.groups is None else self.groups[mask],
        )
        return replace(self, rows=rows, labels=self.labels[mask], names=names, groups=groups)


class Encoding(ABC):
    """How one kind of data becomes arrays of one shape. It is chosen from the training data and stored with the run.

    An image is (channels, height, width), a clip (1, mel bands, frames), a signal (channels, length), and a table's
    row (features,), with NaN for a gap. Values are not yet standardised.
    """

    kind: ClassVar[Kind]
    shape: tuple[int, ...]

    @property
    @abstractmethod
    def label_format(self) -> "LabelFormat": ...

    @abstractmethod
    def describe(self) -> str:
        """A phrase such as "3x32x32 images"."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Has "input_shape", and all else that it takes to encode an input again."""

    @classmethod
    @abstractmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Ignores unknown keys. Raises ValueError, TypeError or LookupError on what to_json cannot have given."""

    @abstractmethod
    def read_labelled(self, path: Path) -> Samples:
        """The samples to score a model on: of a data set with splits, the test split."""

    @abstractmethod
    def read_inputs(self, path: Path) -> Samples:
        """The inputs to predict, in their order. Needs no labels."""

    @abstractmethod
    def from_array(self, values: Array, source: str) -> Samples:
        """One input to predict, or several along the first axis."""

    def from_table(self, table: "Table") -> Samples:
        raise InputError(f"{table.path} is a data frame, but the model takes {self.describe()}. Give those.")

    def from_picture(self, picture: "Image", source: str) -> Samples:
        raise InputError(f"{source} is a picture, but the model takes {self.describe()}. Give those.")


@dataclass(frozen=True)
class Splits:
    """A data set, divided as its author divided it."""

    encoding: Encoding
    train: Samples
    val: Samples | None = None
    test: Samples | None = None
    text_encoding: str | None = None  # of the file that gave the labels


@dataclass(frozen=True)
class Squares:
    """The colour squares that a pretrained backbone takes."""

    smallest: int
    largest: int
    crop: bool = True
    for_few: tuple[int, int] = (0, 0)  # with fewer pictures than the first, the second is the largest side

    def shape_for(self, sides: tuple[int, ...], pictures: int) -> tuple[int, ...]:
        """Tiny pictures score worse when they are enlarged all the way. Most networks shrink one 32 times."""
        largest = self.for_few[1] if pictures < self.for_few[0] else self.largest
        side = min(largest, max(self.smallest, 32 * math.ceil(_MOST_ENLARGEMENT * min(sides) / 32)))
        return 3, side, side


@dataclass(frozen=True)
class Hints:
    """What the user said about the training data, each with a flag of the same name. None: work it out."""

    kind: Kind | None = None
    label: str | None = None  # a column's name or number, or an array's name
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str | None = None  # of text
    sheet: str | None = None
    use: tuple[str, ...] = ()  # columns to keep although they look like ids
    ignore: tuple[str, ...] = ()  # columns to leave out
    size: int | None = None  # of a picture's longer side
    group: str | None = None  # a column, or a regular expression for the files' names
    window: int | None = None  # in rows of a recording
    task: TaskName | None = None
    # No flags:
    squares: Squares | None = None
    like: Encoding | None = None  # of a model that is to be trained further


def sample_axis_in(stored: dict[str, Any]) -> int | None:
    """The axis along which the training arrays held their samples, from a stored encoding."""
    axis = stored.get("sample_axis")
    if axis not in (None, 0, -1):
        raise ValueError(f"the sample axis is {axis!r}")
    return None if axis is None else int(axis)


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def in_batches(inputs: Iterable[Samples]) -> Iterator[Samples]:
    """Lone samples are joined, since a batch takes little longer than one of them."""
    for (is_lone, _), run in groupby(
        enumerate(inputs), lambda each: (len(each[1]) == 1 and each[1].inputs.shape[1:], each[0] // _MOST_JOINED)
    ):
        parts = [samples for _, samples in run]
        if is_lone:
            joined = np.concatenate([samples.take(slice(None)) for samples in parts])
            parts = [Samples(joined, np.empty(0), parts[0].source, names=[samples.name_of(0) for samples in parts])]
        yield from parts
