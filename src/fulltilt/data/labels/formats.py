"""Whether labels are classes, numbers or tags, and how they are written. A run reads later labels alike."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self, get_args

import numpy as np

from fulltilt.data.cells import is_gap_among_numbers, listed
from fulltilt.data.labels import tags
from fulltilt.data.labels.classes import check_classes, is_continuous, spell_labels, spellings_of
from fulltilt.data.labels.columns import choose_flags, choose_label, flags_as_tags
from fulltilt.data.samples import MAX_CLASSES, Array, Hints, TaskName
from fulltilt.data.tabular.numeric import NumberReader, is_mostly_numbers, parse_numbers, unit_of
from fulltilt.data.tabular.table import Column, Table, given_dialect
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelFormat:
    task: TaskName = "classification"
    unit: str = ""  # that may be written beside a number
    decimal: str = "."
    separator: str = "|"  # between tags
    flags: tuple[str, ...] = ()  # the columns of 0 and 1, if each tag has one

    @classmethod
    def of(cls, column: Column, task: TaskName | None, decimal: Callable[[], str] = lambda: ".") -> Self:
        """Without a `task`, continuous values are numbers to predict, and cells that combine words are tags."""
        if task == "regression" or (task is None and _is_continuous(column)):
            return cls("regression", unit_of(column) if column.numbers is None else "", decimal())
        if task == "multi-label" or (task is None and tags.look_like_tags(column.name, column.values)):
            return cls("multi-label", separator=tags.separator_in(column.values))
        return cls()

    def to_json(self) -> dict[str, Any]:
        return {} if self.task == "classification" else {"label_format": asdict(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        if not (own := stored.get("label_format")):
            return cls()
        if own["task"] not in get_args(TaskName) or own["decimal"] not in (".", ",") or len(own["separator"]) != 1:
            raise ValueError(f"the label format is {own}")
        return cls(own["task"], str(own["unit"]), own["decimal"], str(own["separator"]), tuple(map(str, own["flags"])))

    def column_among(self, found: Mapping[str, Column | None], name: str) -> Column | None:
        """The labels of a table, with a gap for each row that has none."""
        columns = [column for each in self.flags or [name] if (column := found.get(each))]
        if len(columns) < len(self.flags or [name]):
            return None
        if self.flags:
            return flags_as_tags(columns, self.flags)
        column = columns[0]
        if self.task == "regression":
            values = ["" if is_gap_among_numbers(value) else value for value in column.values]
            return Column(column.name, values, column.codes, column.numbers)
        if self.task == "multi-label" and column.counts:  # an empty cell has no tags
            column = column.as_text()
            return Column(column.name, [value or tags.END for value in column.values], column.codes)
        return column

    def read(self, column: Column, source: str, known: Sequence[str] = ()) -> Array:
        """A label for each row. `known` are the training data's spellings."""
        if self.task == "classification":
            return column.labels(source, known)
        if self.task == "regression":
            values, strays = parse_numbers(column, self.decimal, self.unit)
            if strays or np.isinf(values).any():
                raise InputError(
                    f"{source}: the label {column.name!r} must be a number for regression, but holds "
                    f"{listed(map(repr, strays or ['inf']), 3)}. Correct that, or choose another --label or --task."
                )
            return values.astype(np.float64)
        column = column.as_text()
        sets = [tags.split_tags(value, self.separator) for value in column.values]
        spelled = iter(spell_labels([tag for each in sets for tag in each], source, known).astype(str).tolist())
        labels: Array = np.array([tags.joined([next(spelled) for _ in each]) for each in sets], str)[column.codes]
        return labels

    def read_texts(self, texts: Sequence[str], source: str, known: Sequence[str] = ()) -> Array:
        return self.read(Column.of("label", texts), source, known)

    def spellings(self, labels: Array) -> tuple[str, ...]:
        if self.task == "classification":
            return spellings_of(labels)
        return () if self.task == "regression" else tuple(tags.distinct_tags(labels))

    def check(self, labels: Array, subject: str, asked: TaskName | None) -> None:
        """Refuses training labels from which nothing can be learned. `subject` names the file and the column."""
        if self.task == "classification":
            check_classes(labels, subject, insist=asked is not None)
        elif labels.min() == labels.max() if self.task == "regression" else len(np.unique(labels)) < 2:
            raise InputError(f"{subject} is the same for every sample. Add other samples, or choose another --label.")
        elif self.task == "multi-label" and not self.flags:
            if (count := len(found := tags.distinct_tags(labels))) > min(MAX_CLASSES, max(20, len(labels) / 2)):
                raise InputError(
                    f"{subject} has {count:,} tags that hardly repeat, such as {listed(found, 3)}. "
                    "Choose another --label or --task."
                )
            if all(len(tags.tags_in(label)) == 1 for label in np.unique(labels).tolist()):
                raise InputError(
                    f"{subject} has exactly one tag for each sample, so these are classes. Leave out --task, or write "
                    "a sample's tags as in red|round."
                )
        if self.task != "classification" and asked is None:
            reason = "continuous values" if self.task == "regression" else "tags"
            logger.info(f"{subject} holds {reason}, so the task is {self.task}. --task chooses another.")


@dataclass(frozen=True)
class ChosenLabel:
    """The labels of a training table."""

    format: LabelFormat
    columns: list[Column]  # one, or the flags

    @classmethod
    def of(cls, table: Table, hints: Hints, ignored: Sequence[Column], usual: Column | None = None) -> Self:
        """The `usual` column is taken unless the user names one."""
        if flags := choose_flags(table, hints, ignored):
            return cls(LabelFormat("multi-label", flags=tuple(column.name for column in flags)), flags)
        column = usual if usual and hints.label is None else choose_label(table, hints.label, ignored, hints.task)

        def decimal() -> str:
            others = (other for other in table.columns if other not in ignored)
            return NumberReader.of(table, others, given_dialect(hints).decimal).decimal

        return cls(LabelFormat.of(column, hints.task, decimal), [column])

    @property
    def name(self) -> str:
        return self.columns[0].name

    def column_in(self, table: Table) -> Column:
        """Of the training table, or of some of its rows."""
        column = self.format.column_among({column.name: column for column in table.every_column}, self.name)
        assert column is not None
        return column

    def read(self, table: Table, asked: TaskName | None) -> Array:
        labels = self.format.read(self.column_in(table), str(table.path))
        self.format.check(labels, f"{table.path}: column {self.name!r}", asked)
        return labels


def learn_labels(texts: Sequence[str], subject: str, task: TaskName | None) -> tuple[LabelFormat, Array]:
    """For training labels that come from no table."""
    label_format = LabelFormat.of(column := Column.of("label", texts), task)
    label_format.check(labels := label_format.read(column, subject), subject, task)
    return label_format, labels


def _is_continuous(column: Column) -> bool:
    if column.numbers is not None and len(np.unique(column.numbers[: 10 * MAX_CLASSES])) > MAX_CLASSES:
        return True
    counts = column.as_text().counts
    return is_mostly_numbers(column) and is_continuous({k: n for k, n in counts.items() if not is_gap_among_numbers(k)})
