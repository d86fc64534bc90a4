"""One sheet of an Excel workbook, as text. Formulas are never run: their saved results are read."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fulltilt.data.cells import listed, name_key
from fulltilt.data.table import Dialect, Table
from fulltilt.errors import InputError, describe

MAX_UNPACKED_BYTES = 512 << 20

_SAMPLE_ROWS = 200


def read_workbook(path: Path, given: Dialect, usual: Dialect) -> Table:
    import openpyxl

    try:
        # An open file, because openpyxl judges a path by its ending.
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to over the limit of {MAX_UNPACKED_BYTES >> 20} MiB. Save it as CSV.")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheet = _choose_sheet(path, book.worksheets, given.sheet, usual.sheet)
            dialect = Dialect(decimal=given.decimal, sheet=sheet.title)
            return Table.of_rows(str(path), dialect, _rows(sheet, given.decimal or "."))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl has no error class of its own for a damaged file
        raise InputError(
            f"{path} cannot be read as an Excel workbook ({describe(error)}). "
            "Save it again as .xlsx without a password, or as CSV."
        ) from None


def _choose_sheet(path: Path, sheets: list[Any], given: str | None, usual: str | None) -> Any:
    named = {name_key(sheet.title): sheet for sheet in sheets}
    if given is not None:
        numbered = {str(number): sheet for number, sheet in enumerate(sheets, 1)}
        if (sheet := (numbered | named).get(name_key(given))) is None:
            raise InputError(f"{path} has no sheet {given!r}. Give --sheet one of: {listed(s.title for s in sheets)}.")
        return sheet
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    sizes = [_size(sheet) for sheet in visible]
    # A sheet of notes is no rival to the data.
    tables = [sheet for sheet, size in zip(visible, sizes, strict=True) if size > max(sizes) / 10] or visible[:1]
    if len(tables) == 1:
        return tables[0]
    if usual is not None and named.get(name_key(usual)) in tables:
        return named[name_key(usual)]
    raise InputError(
        f"{path} has several sheets with data: {listed(sheet.title for sheet in tables)}. "
        "Train with --sheet NAME, or save the one you mean by itself."
    )


def _size(sheet: Any) -> int:
    filled = (sum(map(bool, row)) for _, row in islice(_rows(sheet, "."), _SAMPLE_ROWS))
    return sum(cells for cells in filled if cells > 1)


def _rows(sheet: Any, decimal: str) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # some programs declare a wrong size
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        row = [_text(value, decimal) for value in values]
        while row and not row[-1]:
            row.pop()
        yield line, row


def _text(value: object, decimal: str) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    text = repr(value).removesuffix(".0")
    # A fourth decimal keeps 1.234 from looking like a thousand.
    return (text + "0" if re.search(r"\.\d{3}$", text) else text).replace(".", decimal)
