"""The cells of a text file or a sheet, before anything is known of their meaning."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np

from fulltilt.data.samples import Array
from fulltilt.errors import InputError

MAX_CELLS = 60_000_000


@dataclass(frozen=True)
class Dialect:
    """How a file is written. None: not known, or not applicable."""

    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    encoding: str | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class Grid:
    """Each distinct text is held once, since most cells of a large table repeat others."""

    path: Path  # as messages name it
    dialect: Dialect
    texts: list[str]  # the first is ""
    codes: Array  # (rows, columns), into `texts`
    lines: Array  # the line of the file on which each row starts
    widths: Array  # the number of cells that each row was written with

    @classmethod
    def of(cls, path: Path, dialect: Dialect, rows: Iterable[tuple[int, Sequence[str]]]) -> Self:
        """From numbered rows. Drops the empty ones."""
        code_of: dict[str, int] = defaultdict(count(1).__next__, {"": 0})
        flat, lines, widths, widest = array("i"), array("i"), array("i"), 0
        for line, row in rows:
            cells = list(map(str.strip, row))
            if not any(cells):
                continue
            flat.extend(map(code_of.__getitem__, cells))
            lines.append(line)
            widths.append(len(cells))
            widest = max(widest, len(cells))
            if widest * len(lines) > MAX_CELLS:
                raise InputError(f"{path} has more than the limit of {MAX_CELLS:,} cells. Use a part, or an .npz file.")
        codes = np.zeros((len(lines), widest), np.int32)
        codes[np.arange(widest) < np.array(widths)[:, np.newaxis]] = flat
        return cls(path, dialect, list(code_of), codes, np.array(lines), np.array(widths))

    def __len__(self) -> int:
        return len(self.codes)

    def row(self, index: int) -> list[str]:
        return [self.texts[code] for code in self.codes[index].tolist()]

    def select(self, rows: Array | slice) -> Self:
        return replace(self, codes=self.codes[rows], lines=self.lines[rows], widths=self.widths[rows])
