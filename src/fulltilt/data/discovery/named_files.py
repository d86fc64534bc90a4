"""A table that is given as the data, and names the files to learn from."""

import os
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from fulltilt.data.cells import name_key
from fulltilt.data.discovery.file_index import FileIndex
from fulltilt.data.discovery.files import read_files
from fulltilt.data.discovery.folder import Folder, entries_of
from fulltilt.data.discovery.layout import find_table
from fulltilt.data.discovery.listings import as_manifest, first_cells
from fulltilt.data.discovery.names import SIDE_WORDS, words_in
from fulltilt.data.discovery.recording_files import read_recording_folder, recordings_in
from fulltilt.data.discovery.request import Request
from fulltilt.data.formats.archives import unpacked
from fulltilt.data.formats.endings import FILE_KINDS, Kind, form_by_ending
from fulltilt.data.manifest import Manifest
from fulltilt.data.table import Table
from fulltilt.errors import InputError

# A table may lie among any number of unrelated files, so only this many are looked at for a first match.
_FILES_FOR_NAMES, _FILES_FOR_IDS = 200_000, 5_000
_SAMPLE_ROWS, _TITLE_ROWS = 40, 10


def read_named_files(path: Path, cells: Table, request: Request) -> Manifest | None:
    """None for a table that names none. They are looked for in its own folder and in the one above."""
    known, hints = request.known, request.hints
    if request.kind == "table" or (known and known.columns and not known.by_folder):
        return None
    if any(sort == pa.large_binary() for sort in cells.cells.schema.types):  # it holds the files themselves
        return None
    if (table := manifest_in(cells)) and (manifest := _read_manifest(path, table, request)):
        return manifest
    some = first_cells(cells, _SAMPLE_ROWS)
    names = next((each for each in some if sum(map(bool, map(form_by_ending, each))) > len(each) / 2), None)
    own, is_aside = path.parent, not {*SIDE_WORDS, "csv"}.isdisjoint(words_in(path.absolute().parent.name))
    above = own.parent if own.name not in ("", "..") else own / ".."
    for place in [above] if is_aside else [own, above] if names else [own]:
        found = Folder(place, most=_FILES_FOR_NAMES if names else _FILES_FOR_IDS)
        for kind, files in _candidates(found, request, has_endings=bool(names) or is_aside).items():
            if files and any(map(FileIndex(place, files).share_named, first_cells(cells))):
                folder = found if len(found.names) < _FILES_FOR_IDS else Folder(place)
                return _read(folder, kind, (Path(os.path.relpath(path, place)).as_posix(), cells), request)
    example = next(filter(form_by_ending, reversed(names or [])), "")
    if not names or hints.kind == "signal" or (form := form_by_ending(example)) not in FILE_KINDS:
        return None
    elsewhere = Folder(own, (cell for cell in cells.every_column[some.index(names)].values if _is_file(own, cell)))
    if not elsewhere.of_form(form):
        raise InputError(
            f"{path} names files such as {example}, which are not in its folder or the one above. Move the table "
            "beside them or, to learn from its other columns, give --kind table."
        )
    return _read(elsewhere, form, (path.name, cells), request)


def manifest_in(cells: Table) -> Table | None:
    top = cells.header or (cell for column in first_cells(cells, _TITLE_ROWS) for cell in column)
    return as_manifest(find_table(cells, header=True)) if {"input", "label"} <= set(map(name_key, top)) else None


def _candidates(folder: Folder, request: Request, has_endings: bool) -> dict[Kind, list[str]]:
    """Ids match the names of too many data files by chance, so a plain table is never taken for a list of those."""
    found = {kind: folder.of_form(kind) for kind in FILE_KINDS}
    found["signal"] = (
        recordings_in(folder) if has_endings or request.window or request.kind else folder.of_form("recording")
    )
    return {kind: names for kind, names in found.items() if request.kind in (None, kind)}


def _read_manifest(path: Path, table: Table, request: Request) -> Manifest | None:
    """Its paths may lead anywhere, also into an archive, so no folder is searched."""
    column = table.chosen("input", "--label")
    found = {cell: name for cell in column.values if (name := _located(path.parent, cell))}
    if len(found) <= len(column.values) / 2:
        return None
    inputs = pa.array([found.get(cell, cell) for cell in column.texts()])
    table = replace(table, cells=table.cells.set_column(table.every_column.index(column), "input", inputs))
    takes = [name for name in found.values() if not form_by_ending(name) and (path.parent / name).is_dir()]
    sensors = [
        f"{take}/{name}" for take in takes for name, is_folder in entries_of(path.parent / take) if not is_folder
    ]
    folder = Folder(path.parent, sensors or found.values())
    kind, files = max(_candidates(folder, request, True).items(), key=lambda each: len(each[1]))
    return _read(folder, kind, (path.name, table), request) if files else None


def _is_file(base: Path, name: str | Path) -> bool:
    return os.path.isfile(base / name)  # noqa: PTH113 (Path.is_file raises for a text that is too long)


def _located(base: Path, cell: str) -> str | None:
    if not cell or os.path.exists(base / cell):  # noqa: PTH110 (Path.exists raises for a text that is too long)
        return cell
    archive = next((each for each in (base / cell).parents if _is_file(Path(), each)), None)
    inner = archive and unpacked(archive) / (base / cell).relative_to(archive)
    return inner.as_posix() if inner and inner.exists() else None


def _read(folder: Folder, kind: Kind, given: tuple[str, Table], request: Request) -> Manifest | None:
    is_media = kind in FILE_KINDS
    manifest = (
        read_files(folder, kind, folder.of_form(kind), request, given)
        if is_media
        else read_recording_folder(folder, request, given)
    )
    folder.use([given[0]])
    folder.report()
    return manifest
