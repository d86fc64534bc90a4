"""The speaker, patient or device that each sample comes from, as --group gives it."""

import logging
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

import numpy as np

from fulltilt.data.cells import is_gap, listed, value_key
from fulltilt.data.samples import Array, Samples, Splits
from fulltilt.data.tabular.table import Column
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)


def groups_in(column: Column) -> Array:
    """Rows with a gap count as one group, since they may well be one."""
    column = column.as_text()
    return np.array(["" if is_gap(value) else value_key(value) for value in column.values])[column.codes]


def groups_of_files(samples: Samples, given: str, from_table: Mapping[str, str]) -> Array:
    """`given` is a regular expression, unless a table has a column of that name. Its first group counts."""
    names = samples.names or []
    if from_table:
        return np.array([value_key(from_table.get(name, "")) for name in names])
    try:
        pattern = re.compile(given)
    except re.error as error:
        raise InputError(
            f"--group {given!r} is neither a column nor a regular expression ({error}). Correct it."
        ) from None
    matches = [pattern.search(PurePosixPath(name).name) or pattern.search(name) for name in names]
    if unmatched := [name for name, match in zip(names, matches, strict=True) if not match]:
        raise InputError(
            f"--group {given!r} is no column, and as a regular expression it does not match {listed(unmatched, 3)} in "
            f"{samples.source}. Give one with the group in brackets, such as '_(.+)_' for 7_anna_12.wav."
        )
    return np.array([match[min(1, pattern.groups)] or "" for match in matches if match])


def report_shared_groups(splits: Splits) -> None:
    for name, samples in [("validation", splits.val), ("test", splits.test)]:
        if samples is not None and samples.groups is not None and splits.train.groups is not None:
            shared = np.intersect1d(samples.groups, splits.train.groups).tolist()
            if shared:
                logger.warning(
                    f"The data's own {name} split shares groups with its training split ({listed(shared, 6)}), so "
                    f"the {name} accuracy does not tell how the model does on new ones."
                )
