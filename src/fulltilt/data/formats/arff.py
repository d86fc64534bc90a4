"""Weka's ARFF: @attribute lines that name the columns, then rows of values, which may be sparse."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fulltilt.data.formats.text import read_lines
from fulltilt.data.table import Declared, Dialect, Table
from fulltilt.errors import InputError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_VALUE = re.compile(rf"{_QUOTED}|%.*|[^\s,{{}}%]+")


def read_arff(path: Path, given: Dialect, usual: Dialect) -> Table:
    texts, encoding = read_lines(path, given.encoding, usual.encoding)
    lines, names, omitted, declared = enumerate(texts, 1), list[str](), list[str](), dict[int, Declared]()
    for number, line in lines:
        if match := _ATTRIBUTE.match(line):
            if match[2].lower().startswith("relational"):
                raise InputError(f"{path}, line {number}: relational attributes are not read. Use the .ts file.")
            if is_nominal := match[2].startswith("{"):
                declared[len(names)] = "categories"
            names += _values(match[1])
            # A sparse row leaves out zeros, and a category's first value is its zero.
            omitted.append([*_values(match[2]), "0"][0] if is_nominal else "0")
        elif line.lower().startswith("@data") and names:
            break
    else:
        raise InputError(f"{path} has no @attribute lines with @data below them. Export or download it again.")
    table = Table.of_rows(str(path), Dialect(",", header=True, encoding=encoding), _rows(path, lines, omitted))
    return replace(table, header=names, declared=declared)


def _rows(path: Path, lines: Iterator[tuple[int, str]], omitted: list[str]) -> Iterator[tuple[int, list[str]]]:
    for number, line in lines:
        values = _values(line.partition("}")[0] if line.startswith("{") and "'" not in line else line)
        if line.startswith("{"):
            try:
                places = [range(len(omitted))[int(place)] for place in values[::2]]
                present = dict(zip(places, values[1::2], strict=True))
            except (ValueError, IndexError):
                raise InputError(f"{path}, line {number} is no sparse row of its columns. Export it again.") from None
            values = [present.get(place, value) for place, value in enumerate(omitted)]
        if len(values) == len(omitted):
            yield number, ["" if value == "?" else value for value in values]
        elif values:
            raise InputError(f"{path}, line {number} has {len(values)} values for {len(omitted)} attributes. Mend it.")


def _values(text: str) -> list[str]:
    found = (value for value in _VALUE.findall(text) if not value.startswith("%"))
    return [re.sub(r"\\(.)", r"\1", value[1:-1]) if value[0] in "'\"" else value for value in found]
