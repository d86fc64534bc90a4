"""Which column of a later table is which column of the training table."""

import logging
from dataclasses import replace

from fulltilt.data.cells import listed, value_key
from fulltilt.data.numbers import is_mostly_numbers
from fulltilt.data.origin import Origin
from fulltilt.data.table import Column, Table
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)


def with_training_names(table: Table, known: Origin, *, labelled: bool) -> Table:
    """By name if both tables have a header, and else by place."""
    if table.header is not None and known.dialect.header:
        names = _by_name(table, known)
    else:
        names = _by_place(table, known) if known.features else _around_steps(table, known, labelled)
    return replace(table, header=[*names, *[""] * (len(table.every_column) - len(names))])


def _by_name(table: Table, known: Origin) -> list[str]:
    if missing := [repr(name) for name in known.input_columns if not table.find(name)]:
        raise InputError(
            f"{table.source} lacks columns that the model reads: {listed(missing)}. Add them, even if "
            f"empty, or train with --ignore for each. It has: {listed(column.name for column in table.columns)}."
        )
    name_of = {table.find(name): name for name in (*known.columns, *known.input_columns)}
    return [name_of.get(column, column.name) for column in table.columns]


def _by_place(table: Table, known: Origin) -> list[str]:
    unlabelled = [name for name in known.columns if name not in known.label_columns]
    widths = range(len(table.columns), len(table.every_column) + 1)  # empty cells at the end may be gaps, or nothing
    layouts = [names for names in (list(known.columns), unlabelled, known.input_columns) if len(names) in widths]
    if not layouts:
        raise InputError(
            f"{table.source} has {len(table.columns)} columns and none of the training file's names. Give it the "
            f"same {len(unlabelled)} in the same order, with or without the label: {listed(unlabelled)}."
        )
    if len(layouts) > 1 and known.label_column in layouts[0]:
        label = table.every_column[layouts[0].index(known.label_column)]
        layouts = layouts if _holds_labels(label, known, 0.5) else layouts[1:]
    if known.dialect.header:
        logger.warning(f"{table.source} has no header, so its columns are taken to be: {listed(layouts[0])}.")
    return layouts[0]


def _around_steps(table: Table, known: Origin, labelled: bool) -> list[str]:
    """Signals may have another length, so only the label and the skipped columns keep their places."""
    names, columns, label = list(known.columns), table.columns, known.label_column or ""
    if len(names) > 1 and names[-1] == label:  # a label at the end stays there
        names = (names[:-1] + [""] * len(columns))[: len(columns) - 1] + names[-1:]
    if names.index(label) >= len(columns) or not _has_labels(table, columns[names.index(label)], known, labelled):
        names = [name for name in names if name not in known.label_columns]
    special, names = {*known.label_columns, *known.skipped_columns}, names + [""] * len(columns)
    return [name if name in special else f"step {place + 1}" for place, name in enumerate(names[: len(columns)])]


def _has_labels(table: Table, column: Column, known: Origin, is_expected: bool) -> bool:
    spare = len(table.columns) - len(known.skipped_columns) - known.shape[1]
    if known.equal_length and (spare == len(known.label_columns) or (spare == 0 and not is_expected)):
        return spare > 0
    if known.label_format.task == "regression":  # nothing tells such a label from a step
        return is_expected
    found = not is_mostly_numbers(column) or _holds_labels(column, known, 0.5 if is_expected else 1)
    if not is_expected:
        logger.info(f"{table.source}: {column.name} is read as {'labels' if found else 'a step of the signal'}.")
    return found


def _holds_labels(column: Column, known: Origin, share: float) -> bool:
    """Whether at least a share of the column's cells are labels of the training data, or left blank."""
    if known.label_format.task != "classification":
        return is_mostly_numbers(column) == (known.label_format.task == "regression")
    keys = set(map(value_key, known.label_spellings))
    return sum(n for value, n in column.counts.items() if value_key(value) not in keys) <= (1 - share) * len(column)
