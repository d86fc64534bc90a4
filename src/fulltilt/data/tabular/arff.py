"""Weka's ARFF: @attribute lines that name the columns, then rows of values, which may be sparse."""

import re
from collections.abc import Iterator
from pathlib import Path

from fulltilt.data.tabular.collecting import blocks_of, collect
from fulltilt.data.tabular.grid import Dialect, Grid
from fulltilt.data.text import read_text
from fulltilt.errors import InputError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_VALUE = re.compile(rf"{_QUOTED}|%.*|[^\s,{{}}%]+")


def read_arff(path: Path, given: Dialect, usual: Dialect) -> Grid:
    text, encoding = read_text(path, given.encoding, usual.encoding)
    return collect(path, Dialect(",", header=True, encoding=encoding), blocks_of(_rows(path, text)))


def _rows(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    names, omitted = [], []
    for number, line in lines:
        if match := _ATTRIBUTE.match(line):
            if match[2].lower().startswith("relational"):
                raise InputError(f"{path}, line {number}: relational attributes are not read. Use the .ts file.")
            names += _values(match[1])
            # A sparse row leaves out zeros, and a category's first value is its zero.
            omitted.append([*_values(match[2]), "0"][0] if match[2].startswith("{") else "0")
        elif line.lower().startswith("@data") and names:
            yield number, names
            break
    else:
        raise InputError(f"{path} has no @attribute lines with @data below them. Export or download it again.")
    for number, line in lines:
        values = _values(line.partition("}")[0] if line.startswith("{") and "'" not in line else line)
        if line.startswith("{"):
            try:
                present = {
                    range(len(names))[int(at)]: value for at, value in zip(values[::2], values[1::2], strict=True)
                }
            except (ValueError, IndexError):
                raise InputError(f"{path}, line {number} is no sparse row of its columns. Export it again.") from None
            values = [present.get(place, value) for place, value in enumerate(omitted)]
        yield number, values


def _values(text: str) -> list[str]:
    found = (value for value in _VALUE.findall(text) if not value.startswith("%"))
    return [re.sub(r"\\(.)", r"\1", value[1:-1]) if value[0] in "'\"" else value for value in found]
