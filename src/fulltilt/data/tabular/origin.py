"""What a run remembers of its training file, so that later files are read the same way."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from fulltilt.data.cells import is_gap, listed, value_key
from fulltilt.data.labels.columns import NoLabelsError
from fulltilt.data.labels.formats import LabelFormat
from fulltilt.data.samples import Array, sample_axis_in
from fulltilt.data.tabular.grid import Dialect
from fulltilt.data.tabular.layout import Known
from fulltilt.data.tabular.numeric import is_mostly_numbers
from fulltilt.data.tabular.table import Column, Table, read_grid, table_in
from fulltilt.errors import InputError


@dataclass(frozen=True)
class Origin:
    dialect: Dialect
    columns: tuple[str, ...]  # all of them, in order, the label's too
    label: str
    labels: tuple[str, ...]  # as the user spells them
    id_column: str | None = None
    sample_axis: int | None = None  # 0 or -1, if the file held arrays
    label_format: LabelFormat = field(default_factory=LabelFormat)

    @property
    def label_columns(self) -> tuple[str, ...]:
        return self.label_format.flags or (self.label,)

    def to_json(self) -> dict[str, Any]:
        return {
            "dialect": asdict(self.dialect),
            "columns": list(self.columns),
            "label_column": self.label,
            "label_spellings": list(self.labels),
            "id_column": self.id_column,
            "sample_axis": self.sample_axis,
            **self.label_format.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        choices = {each.name: stored["dialect"][each.name] for each in fields(Dialect)}
        for name, choice in choices.items():
            if not isinstance(choice, (bool if name == "header" else str) | None):
                raise TypeError(f"the {name} is {choice!r}")
        dialect = Dialect(**choices)
        if dialect.decimal not in (None, ".", ",") or len(dialect.separator or ",") != 1:
            raise ValueError(f"the dialect is {choices}")
        columns, label, id_column = texts(stored["columns"]), stored["label_column"], stored["id_column"]
        if label not in columns or id_column not in (None, *columns):
            raise ValueError("the label or the id is not among the columns")
        return cls(
            dialect,
            columns,
            label,
            texts(stored["label_spellings"]),
            id_column,
            sample_axis_in(stored),
            LabelFormat.from_json(stored),
        )

    def read(self, path: Path, needed: Collection[str], numeric: Collection[str], *, labelled: bool) -> Table:
        """`needed` are the columns that the model reads, and `numeric` those of them that hold numbers."""
        labels = (
            frozenset(map(value_key, self.labels)) if labelled and self.label_format.task == "classification" else None
        )
        numeric = [*numeric, self.label] if labelled and self.label_format.task == "regression" else numeric
        known = Known(self.columns, bool(self.dialect.header), self.label, tuple(needed), frozenset(numeric), labels)
        # It may be written differently, and how the training file was settles doubts.
        return table_in(read_grid(path, Dialect(), self.dialect), None, known)

    def by_name(self, table: Table, needed: Collection[str]) -> dict[str, Column]:
        """The training columns that a table with a header has."""
        found = {name: column for name in self.columns if (column := table.find(name))}
        if missing := [repr(name) for name in needed if name not in found]:
            raise InputError(
                f"{table.path} lacks columns that the model was trained on: {listed(missing)}. Add them, even if "
                f"empty. It has: {listed(column.name for column in table.columns)}."
            )
        return found

    def holds_labels(self, column: Column, share: float = 0.5) -> bool:
        """Whether at least a share of the column's cells are labels of the training data, or left blank."""
        if self.label_format.task != "classification":
            return is_mostly_numbers(column) == (self.label_format.task == "regression")
        keys = {value_key(label) for label in self.labels}
        others = sum(number for value, number in column.as_text().counts.items() if value_key(value) not in keys)
        return others <= (1 - share) * len(column.codes)

    def label_in(self, table: Table, found: dict[str, Column]) -> Column:
        if (column := self.label_format.column_among(found, self.label)) is None:
            lacking = listed(repr(name) for name in self.label_columns if name not in found)
            raise NoLabelsError(f"{table.path} has no labels: it lacks the column {lacking}. Add it.")
        return column

    def read_labels(self, labels: Column | Array, source: str) -> Array:
        column = labels if isinstance(labels, Column) else Column.of(self.label, labels.astype(str).tolist())
        return self.label_format.read(column, source, self.labels)

    def names_in(self, table: Table, found: dict[str, Column], *, is_whole: bool = True) -> list[str] | None:
        """Where rows were left out, the places of the others would mislead."""
        if self.id_column not in found:
            return None if is_whole else [f"{table.path}:{line}" for line in table.body.lines.tolist()]
        cells = found[self.id_column].cells()
        return [f"{table.path}[{row}]" if is_gap(cell) else cell for row, cell in enumerate(cells)]


def texts(stored: object) -> tuple[str, ...]:
    if not isinstance(stored, list | tuple) or not all(isinstance(text, str) for text in stored):
        raise TypeError(f"expected a list of texts, not {stored!r}")
    return tuple(stored)
