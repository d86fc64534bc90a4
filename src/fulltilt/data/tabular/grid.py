"""The cells of a text file or a sheet, before anything is known of their meaning."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from fulltilt.data.samples import Array

MEASURED = 1  # the code of a cell that is held only as a number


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
    """Each distinct text is held once, and a large file's measurements only as numbers."""

    path: Path  # as messages name it
    dialect: Dialect
    texts: list[str]  # the first is "", and the second a number that stands for any measurement
    codes: Array  # (rows, columns), into `texts`
    lines: Array  # the line of the file on which each row starts
    widths: Array  # the number of cells that each row was written with
    numbers: Array  # (rows, measured columns), with NaN where the text has to be read
    measured: dict[int, int]  # for each such column, its place in `numbers`

    def __len__(self) -> int:
        return len(self.codes)

    def row(self, index: int) -> list[str]:
        return [self.texts[code] for code in self.codes[index].tolist()]

    def select(self, rows: Array | slice) -> Self:
        if not isinstance(rows, slice) and rows.all():
            return self
        parts = self.codes[rows], self.lines[rows], self.widths[rows], self.numbers[rows]
        return type(self)(self.path, self.dialect, self.texts, *parts, self.measured)

    def from_column(self, start: int) -> Self:
        measured = {place - start: at for place, at in self.measured.items()}
        return replace(self, codes=self.codes[:, start:], measured=measured)
