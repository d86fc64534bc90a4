"""How the training data was read. A run stores it, so that later files are read the same way."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fulltilt.data.dates import Part
from fulltilt.data.formats.endings import Kind
from fulltilt.data.hints import TaskName
from fulltilt.data.table import Dialect

Shape = tuple[Annotated[int, Meta(gt=0)], ...]


class Feature(Struct, frozen=True, omit_defaults=True):
    """A column that the model reads: numbers, categories, both of those, dates or text."""

    name: str
    unit: str | None = None  # that may be written beside a number
    categories: tuple[str, ...] | None = None
    offset: float = 0  # is subtracted from a number, or from a date's days, before that becomes float32
    parts: tuple[Part, ...] = ()  # of a date
    month_first: bool = False
    tokens: Annotated[int, Meta(ge=0)] = 0  # the most that a text gives
    buckets: Annotated[int, Meta(ge=0, le=1 << 24)] = 0  # that they are hashed into

    @property
    def is_number(self) -> bool:
        return self.unit is not None or (self.categories is None and not self.parts and not self.tokens)

    @property
    def slots(self) -> int:
        """How many values a cell is read as: its numbers, and then a category's place or a text's tokens."""
        return self.is_number + len(self.parts) + (self.categories is not None) + self.tokens


@dataclass(frozen=True)
class LabelFormat:
    task: TaskName = "classification"
    unit: str = ""  # that may be written beside a number
    decimal: Literal[".", ","] = "."
    separator: Annotated[str, Meta(min_length=1, max_length=1)] = "|"  # between tags
    flags: tuple[str, ...] = ()  # the columns of 0 and 1, if each tag or class has one
    numbers: tuple[tuple[str, str], ...] = ()  # the name and the unit of each column, if several are predicted


@dataclass(frozen=True, kw_only=True)
class Origin:
    """docs/runs.md describes the stored keys."""

    kind: Kind
    shape: Shape = ()  # of a sample that is given as an array
    takes_any_size: bool = False  # as a model does that was trained on picture files

    label_format: LabelFormat = field(default_factory=LabelFormat)
    label_spellings: tuple[str, ...] = ()
    label_column: str | None = None
    label_array: str | None = None
    label_from: str | None = None
    sample_axis: Literal[0, -1] | None = None  # along which arrays held their samples

    dialect: Dialect = field(default_factory=Dialect)
    columns: tuple[str, ...] = ()  # all of a table's, in order
    id_column: str | None = None
    features: tuple[Feature, ...] = ()  # a table's inputs, a recording's channels, or the pixels

    skipped_columns: tuple[str, ...] = ()  # of signals in rows: those that are neither the label nor a step
    equal_length: bool = False  # whether all training signals had one length

    windowed: bool = False  # whether recordings are cut into windows
    by_folder: bool = False  # whether each recording has one label, from outside its file
    subject_columns: tuple[str, ...] = ()  # that tell the recordings in one file apart
    sensors: tuple[str, ...] = ()  # the files that make up one recording, if several do

    @property
    def label_columns(self) -> tuple[str, ...]:
        several = self.label_format.flags or tuple(name for name, _ in self.label_format.numbers)
        return several or ((self.label_column,) if self.label_column else ())

    @property
    def is_recording(self) -> bool:
        return self.kind == "signal" and bool(self.features)

    @property
    def input_columns(self) -> list[str]:
        others = {*self.label_columns, *self.skipped_columns}
        return [feature.name for feature in self.features] or [name for name in self.columns if name not in others]
