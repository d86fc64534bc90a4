"""The speaker, patient or device that each sample comes from: as --group gives it, or as names suggest."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from fulltilt.data.cells import listed, value_key, words_of
from fulltilt.data.discovery.names import INNERMOST_FOLDER, PERSON_WORDS, file_of, folder_of, split_named
from fulltilt.data.manifest import Manifest
from fulltilt.data.table import Column
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

_FEWEST_GROUPS, _FEWEST_MEMBERS = 3, 1.2  # on average
NUMBERED_PERSON = rf"(?i)(?<![a-z])((?:{'|'.join(sorted(PERSON_WORDS))}|sub|subj|spk|p)[-_ ]?\d+)"
_SAMPLE_NAMES = 500


def groups_in(column: Column) -> Array:
    """Rows with a gap count as one group, since they may well be one."""
    return np.array(["" if column.is_gap(value) else value_key(value) for value in column.values])[column.codes]


def found_in_names(names: Iterable[str], pattern: str, flag: str) -> list[str | None]:
    """The first group of a regular expression. --group tries the file's name first, and --label-from its path."""
    try:
        search = re.compile(pattern).search
    except re.error as error:
        problem = "neither a column nor a" if flag == "--group" else "no"
        raise InputError(f"{flag} {pattern!r} is {problem} regular expression ({error}). Correct it.") from None
    pairs = ((file_of(name), name) if flag == "--group" else (name, file_of(name)) for name in names)
    matches = (search(first) or search(second) for first, second in pairs)
    return [match and (match[min(1, match.re.groups)] or "") for match in matches]


def groups_of_files(names: Sequence[str], pattern: str, source: str) -> Array:
    groups = found_in_names(names, pattern, "--group")
    if unmatched := [name for name, group in zip(names, groups, strict=True) if group is None]:
        raise InputError(
            f"--group {pattern!r} is no column, and as a regular expression it does not match {listed(unmatched, 3)} "
            f"in {source}. Give one with the group in brackets, such as '_(.+)_' for 7_anna_12.wav."
        )
    return np.array(groups)


def is_named_as_people(name: str) -> bool:
    return bool(words := set(words_of(name)) - {"id", "no", "number", "name"}) and words <= PERSON_WORDS


def may_name_people(name: str) -> bool:
    """Also an id that recurs, such as a customer's or a lesion's."""
    return is_named_as_people(name) or (len(words := words_of(name)) > 1 and words[-1] == "id")


def with_likely_groups(manifest: Manifest, columns: Iterable[Column] = (), names: Sequence[str] = ()) -> Manifest:
    """From a column or a field of the files' names that looks like people: it recurs, and is not the label."""
    if manifest.groups is not None:
        return manifest
    for column in sorted(columns, key=lambda each: not is_named_as_people(each.name)):
        recurs = may_name_people(column.name) and len(column.cells.unique()) < len(column)  # quick to see
        if recurs and _could_be_groups(groups := groups_in(column), manifest.main_labels):
            return replace(manifest, likely_groups=groups, likely_group_flag=column.name)
    for pattern in _fields_of(names):
        found = found_in_names(names, pattern, "--group")
        if None not in found and _could_be_groups(groups := np.array(found), manifest.main_labels):
            return replace(manifest, likely_groups=groups, likely_group_flag=pattern)
    return manifest


def _could_be_groups(groups: Array, labels: Array) -> bool:
    distinct = np.unique(groups).tolist()
    if not _FEWEST_GROUPS <= len(distinct) <= len(groups) / _FEWEST_MEMBERS or all(map(split_named, distinct)):
        return False
    return not len(np.unique(labels)) == len(distinct) == len(set(zip(groups.tolist(), labels.tolist(), strict=True)))


def _fields_of(names: Sequence[str]) -> Iterator[str]:
    """A pattern for each part that may name people. A number at the end is taken to count the files."""
    some = names[:: max(1, len(names) // _SAMPLE_NAMES)]
    if some and (person := re.search(NUMBERED_PERSON, some[0])):
        yield f"({person[1].rstrip('0123456789')}[0-9]+)"
    stems = [file_of(name).rpartition(".")[0] for name in some]
    for mark in "_- ":
        rows = [stem.split(mark) for stem in stems]
        fields = list(zip(*rows, strict=False)) if rows and min(map(len, rows)) > 1 else []
        for place, values in sorted(enumerate(fields), key=lambda each: not words_of(each[1][0])):
            if words_of(values[0]) or place < len(fields) - 1:
                yield f"^{f'[^{mark}]*{mark}' * place}([^{mark}.]+)"
    if some and min(name.count("/") for name in some) > 1 and not split_named(file_of(folder_of(some[0]))):
        yield INNERMOST_FOLDER
