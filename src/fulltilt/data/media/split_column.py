"""A column that says which split each row belongs to."""

from fulltilt.data.cells import value_key
from fulltilt.data.files import Split, split_named, words_in
from fulltilt.data.tabular.table import Column, Table

_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def split_column(table: Table) -> tuple[Column, list[Split | None]] | None:
    """Its values name splits, as "train" and "test" do; or its name does, as "is_valid" does. None is for a gap."""
    for column in table.columns:
        if column.numbers is not None or not 0 < len(column.values) <= 8 or not (values := list(column.counts)):
            continue
        splits = {value: split_named(value) for value in values}
        if all(splits.values()):
            return column, list(map(splits.get, column.cells()))
        named = split_named(column.name)
        is_question = named and words_in(column.name)[0] == "is"
        if named and is_question and all(value_key(value) in _TRUTHS for value in values):
            otherwise: Split = "test" if named == "train" else "train"
            splits = {value: named if _TRUTHS[value_key(value)] else otherwise for value in values}
            return column, list(map(splits.get, column.cells()))
    return None
