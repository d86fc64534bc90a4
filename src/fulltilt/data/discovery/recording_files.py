"""Which files of a folder are recordings, and whether their labels lie outside them."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from fulltilt.data.discovery.channels import joined_sensors, sensors_among
from fulltilt.data.discovery.class_folders import ClassFolders
from fulltilt.data.discovery.file_index import FileIndex
from fulltilt.data.discovery.files import read_files
from fulltilt.data.discovery.folder import Folder
from fulltilt.data.discovery.listings import SideFiles
from fulltilt.data.discovery.names import SIDE_WORDS, file_of, folder_of, is_note, most_held_out, split_named, words_in
from fulltilt.data.discovery.recordings import read_recordings
from fulltilt.data.discovery.request import Request
from fulltilt.data.discovery.split_files import files_by_split, require_training_file
from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.endings import ending_of
from fulltilt.data.hints import BY_FOLDER
from fulltilt.data.manifest import Files, Manifest
from fulltilt.data.origin import Origin
from fulltilt.data.table import Table
from fulltilt.data.terms import SPLITS
from fulltilt.errors import InputError

_FEWEST_TO_LIST, _RARE_SHARE = 4, 0.2


def read_recording_folder(folder: Folder, request: Request, given: tuple[str, Table] | None = None) -> Manifest | None:
    """None if it holds no recordings. `given` is a table that names them."""
    known, names = request.known, [name for name in recordings_in(folder) if not (given and name == given[0])]
    if not names or request.kind not in (None, "signal") or (known and not known.is_recording):
        return None
    if not (given or (known.by_folder if known else _have_labels_outside(folder, names, request))):
        return _read_long_recordings(folder, names, request) if request.window else None
    if sensors := sensors_among(folder, names, request):
        folder.use(files := [name for name in names if file_of(name) in sensors])
        names = list(dict.fromkeys(map(folder_of, files)))
    takes = read_files(folder, "signal", names, request, given)
    takes = replace(takes, origin=replace(takes.origin, by_folder=True, sensors=sensors))
    if known and request.needs_labels:
        takes = takes.of_split(most_held_out([SPLITS[place] for place in takes.splits]))
    return _read(takes, request, first=int(takes.splits.argmin()))


def read_one_recording(cells: Table, request: Request) -> Manifest:
    if request.known and request.known.by_folder and request.needs_labels:
        raise InputError(
            f"{cells.source} has no label of its own. Give a folder of recordings, labelled as in training."
        )
    request.require_kind(cells.source, "signal")
    takes = Manifest.of(Origin(kind="signal"), Files(Path(), [cells.source]))
    return read_recordings(takes, lambda *_: cells, request)


def recordings_in(folder: Folder) -> list[str]:
    """The data files, but for notes and the tables that only describe them."""
    names = [name for name in folder.of_form("table", "arrays", "recording") if not is_note(name)]
    names = [name for name in names if ending_of(name) != "json"]
    names = names or [name for name in folder.of_form(None) if ending_of(name) == "log"]
    return sorted(name for name in names if SIDE_WORDS.isdisjoint(words_in(name))) or names


def _have_labels_outside(folder: Folder, names: list[str], request: Request) -> bool:
    """It removes from `names` the few that lie above the rest or end otherwise, if those may label them."""
    hints, endings, depth = request.hints, Counter(map(ending_of, names)), median(name.count("/") for name in names)
    aside = [
        name for name in names if endings[ending_of(name)] < _RARE_SHARE * len(names) or name.count("/") < min(depth, 1)
    ]
    takes = [name for name in names if name not in aside]
    classes = ClassFolders(folder.path, takes).classes
    are_classes = (
        len(classes) > 1 and hints.label in (None, BY_FOLDER) and (len(takes) >= 2 * len(classes) or request.window)
    )
    is_listed = (
        len(takes) >= _FEWEST_TO_LIST
        and SideFiles.among(Folder(folder.path, folder.names), FileIndex(folder.path, takes), request, None).listings
    )
    if found := bool(hints.label_from or are_classes or is_listed):
        names[:] = takes
    return found


def _read_long_recordings(folder: Folder, names: list[str], request: Request) -> Manifest:
    """A file with another ending than the bulk, such as a table of the subjects, is no recording."""
    sizes, by_ending = (
        {name: (folder.path / name).stat().st_size for name in names if (folder.path / name).exists()},
        Counter[str](),
    )
    for name, size in sizes.items():
        by_ending[ending_of(name)] += size
    usual = max(by_ending, key=by_ending.__getitem__, default=None)
    splits = files_by_split([name for name in names if ending_of(name) == usual or split_named(file_of(name))])
    if request.known and (request.needs_labels or "test" in splits):
        splits = {(split := most_held_out(splits)): splits[split]}
    elif not request.known:
        require_training_file(folder.path, splits)
    split_of = {name: place for place, split in enumerate(SPLITS) for name in splits.get(split, ())}
    folder.use(split_of)
    files = Files(folder.path, list(split_of), has_short_names=True)
    takes = Manifest.of(Origin(kind="signal"), files, splits=np.array(list(split_of.values()), np.int8))
    # The longest training file shows best which columns are channels.
    return _read(takes, request, first=int(np.argmax([sizes.get(name, 0) * (not split_of[name]) for name in split_of])))


def _read(takes: Manifest, request: Request, first: int) -> Manifest:
    (files,), sensors = takes.inputs, takes.origin.sensors
    assert isinstance(files, Files)

    def read(take: int, request: Request) -> Table:
        path = files.folder / files.names[takes.rows[take]]
        if not sensors:
            return request.read_cells(path)
        return joined_sensors(
            shown(path), {name: request.read_cells(path / name) for name in sensors}, request.hints.header
        )

    return read_recordings(takes, read, request, first)
