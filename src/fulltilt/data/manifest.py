"""The table in the middle: a row for each sample, with its input, its label, its split and its group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.endings import Content
from fulltilt.data.origin import Origin
from fulltilt.data.table import Column
from fulltilt.data.terms import SPLITS, Array, Split

_COLUMNS = ("rows", "labels", "splits", "groups", "blocks", "times", "series", "likely_groups")


@dataclass(frozen=True)
class Files:
    """Inputs that are still to be decoded."""

    folder: Path
    names: Sequence[str]  # from the folder, with "/"
    has_short_names: bool = False  # in results

    def __len__(self) -> int:
        return len(self.names)

    def content(self, row: int) -> Content:
        return self.folder / self.names[row]

    def address(self, row: int) -> str:
        return shown(self.folder / self.names[row])

    def name(self, row: int) -> str:
        return self.names[row] if self.has_short_names else self.address(row)


@dataclass(frozen=True)
class Values:
    """Inputs that are in memory: an array with one in each row, signals of many lengths, or the bytes of files."""

    source: str
    values: Array | Sequence[Any]
    places: Array | None = None  # among the source's samples, if some were left out
    addresses: Sequence[str] | None = None  # otherwise they are source[0], source[1] and so on
    ids: Column | None = None  # that name them in results
    lines: Array | None = None  # for messages
    cells: Sequence[Column] = ()  # of a table that is scored, to show its mistakes

    def __len__(self) -> int:
        return len(self.values)

    def content(self, row: int) -> Content:
        content: bytes = self.values[row]
        return content

    def address(self, row: int) -> str:
        if self.addresses is not None:
            return self.addresses[row]
        return f"{self.source}[{row if self.places is None else self.places[row]}]"

    def name(self, row: int) -> str:
        name = self.ids.values[self.ids.codes[row]] if self.ids else ""
        return name if self.ids and not self.ids.is_gap(name) else self.address(row)


Inputs = Files | Values


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Each array has a value for each sample. One that is None does not apply."""

    origin: Origin
    inputs: tuple[Inputs, ...]
    rows: Array  # among the inputs, laid end to end
    labels: Array  # a class, a float, a row of floats or joined tags. Zeros where the inputs are only to be predicted
    splits: Array  # places in SPLITS
    groups: Array | None = None  # the speaker, patient or device. A group is held out whole
    blocks: Array | None = None  # windows that may overlap share a block
    times: Array | None = None  # the higher, the later
    series: Array | None = None  # the recording within which a time counts
    likely_groups: Array | None = None  # what looks like groups, where none were named
    likely_group_flag: str = ""  # the value of --group that would name those

    @classmethod
    def of(cls, origin: Origin, inputs: Inputs, **columns: Any) -> Self:
        count = len(inputs)
        usual: dict[str, Any] = {
            "rows": np.arange(count),
            "labels": np.zeros(count),
            "splits": np.zeros(count, np.int8),
        }
        return cls(origin=origin, inputs=(inputs,), **usual | columns)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def source(self) -> str:
        """Names the samples in messages."""
        inputs = self.locate(0)[0] if len(self) else self.inputs[0]
        return shown(inputs.folder) if isinstance(inputs, Files) else inputs.source

    @property
    def main_labels(self) -> Array:
        """Of several numbers, the first."""
        return self.labels[:, 0] if self.labels.ndim > 1 else self.labels

    @property
    def numbered_groups(self) -> Array | None:
        """From 0, without gaps. A sample with an empty group has one to itself."""
        if self.groups is None:
            return None
        numbers = np.unique(self.groups, return_inverse=True)[1]
        return np.unique(np.where(self.groups == "", ~np.arange(len(self)), numbers), return_inverse=True)[1]

    def select(self, which: Array) -> Self:
        if which.dtype == bool and which.all():
            return self
        columns = {name: getattr(self, name) for name in _COLUMNS}
        return replace(self, **{name: column[which] for name, column in columns.items() if column is not None})

    def of_split(self, split: Split) -> Self:
        return self.select(self.splits == SPLITS.index(split))

    def as_split(self, split: Split) -> Self:
        return replace(self, splits=np.full(len(self), SPLITS.index(split), np.int8))

    def followed_by(self, other: Self) -> Self:
        """With this one's origin and columns. Where the other lacks a column, it gets zeros or empty text."""
        other, columns = replace(other, rows=other.rows + self._starts[-1]), dict[str, Any]()
        for name in _COLUMNS:
            if (own := getattr(self, name)) is not None:
                more = getattr(other, name)
                columns[name] = np.concatenate([own, np.zeros(len(other), own.dtype) if more is None else more])
        return replace(self, inputs=self.inputs + other.inputs, **columns)

    def parts(self) -> Iterator[tuple[Inputs, Array]]:
        """The inputs that have samples here, each with its own rows. Rows are in the order of their inputs."""
        for inputs, start in zip(self.inputs, self._starts, strict=False):
            if len(rows := self.rows[(start <= self.rows) & (self.rows < start + len(inputs))]):
                yield inputs, rows - start

    def name_of(self, index: int) -> str:
        inputs, row = self.locate(index)
        return inputs.name(row)

    def address_of(self, index: int) -> str:
        inputs, row = self.locate(index)
        return inputs.address(row)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *np.cumsum([len(inputs) for inputs in self.inputs]).tolist()]

    def locate(self, index: int) -> tuple[Inputs, int]:
        row = int(self.rows[index])
        part = sum(start <= row for start in self._starts[1:])
        return self.inputs[part], row - self._starts[part]
