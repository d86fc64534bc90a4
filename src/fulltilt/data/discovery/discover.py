"""The one way from what a user gives to a manifest, for training, scoring and predicting alike."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fulltilt.data.discovery.data_files import data_files_in, read_data_folder, read_file_with_partners, unread_format
from fulltilt.data.discovery.files import read_files
from fulltilt.data.discovery.folder import Folder
from fulltilt.data.discovery.in_memory import read_in_memory
from fulltilt.data.discovery.named_files import manifest_in
from fulltilt.data.discovery.names import folder_of, most_held_out
from fulltilt.data.discovery.packed import has_idx_name, read_demo, read_packed
from fulltilt.data.discovery.request import NoLabelsError, Request
from fulltilt.data.discovery.written import read_listed_rows
from fulltilt.data.formats.archives import shown, unpacked
from fulltilt.data.formats.endings import FILE_KINDS, UNREAD_FORMATS, Kind, ending_of, form_by_ending, kind_by_content
from fulltilt.data.formats.idx import is_idx, read_images
from fulltilt.data.manifest import Files, Manifest, Values
from fulltilt.data.origin import Origin
from fulltilt.data.terms import SPLITS
from fulltilt.errors import FulltiltError, InputError

logger = logging.getLogger(__name__)

_MOST_PLOTS = 10  # that may lie beside a table without being the data
_CLEAR_MAJORITY = 4  # times as many files of one kind as of another


def discover(data: Any, request: Request, name: str = "input") -> Manifest:
    """`data` is a path, None for the demo, or something in memory that messages call `name`."""
    is_path = isinstance(data, str | os.PathLike)
    name, hints = str(data) if is_path else name, request.hints
    try:
        manifest = (
            _of_path(Path(data), request)
            if is_path
            else read_demo(request)
            if data is None and not request.known
            else read_in_memory(data, request, name)
        )
    except InputError as error:
        error.args = (shown(str(error)),)
        raise
    except MemoryError:
        raise FulltiltError(
            f"Memory ran out while reading {name}. Use a part of the data, or a machine with more memory."
        ) from None
    if not is_path and len(manifest) == 1 and isinstance(lone := manifest.inputs[0], Values) and not lone.addresses:
        manifest = replace(manifest, inputs=(replace(lone, addresses=[name]),))
    splits = [SPLITS[place] for place in np.flatnonzero(np.bincount(manifest.splits))]
    if request.known:
        if request.needs_labels and "test" not in splits and (len(splits) > 1 or os.path.isdir(name)):  # noqa: PTH112
            logger.warning(
                f"{name} has no test split, so {'its validation split' if 'val' in splits else 'all of it'} is used."
            )
        return manifest.of_split(most_held_out(splits)) if request.needs_labels else manifest
    if "train" not in splits:
        raise InputError(f"{name} has no training split, but only {' and '.join(splits)}. Add one, or rename that.")
    for flag, is_given, is_used in [
        ("--group", hints.group, manifest.groups is not None),
        ("--label-from", hints.label_from, manifest.origin.label_from),
        ("--size", hints.size, manifest.origin.kind == "image"),
    ]:
        if is_given and not is_used:
            raise InputError(
                f"{flag} has no meaning for {name}, which is read as {manifest.origin.kind} data. Drop it."
            )
    return manifest


def unlabelled_files(path: Path, kind: Kind | None) -> Manifest | None:
    """The pictures or clips below a folder, for a user to label."""
    folder = Folder(place) if (place := unpacked(path)).is_dir() else Folder(place, ())
    kind = kind or max(FILE_KINDS, key=lambda kind: len(folder.of_form(kind)))
    files = Files(place, folder.of_form(kind))
    return Manifest.of(Origin(kind=kind), files, labels=np.full(len(files), "")) if files else None


def _of_path(path: Path, request: Request) -> Manifest:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises when a folder above may not be read)
        raise InputError(f"{path}: no such folder or file. Check the path and its permissions.")
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save its data to a file first.")
    if not (place := unpacked(path)).is_dir():
        return _of_file(place, request)
    folder, manifest = Folder(place), None
    if request.kind in (None, "image") and not request.window:
        manifest = read_packed(folder, request)
    if manifest is None and (kind := _kind_of_files(folder, request)):
        manifest = read_files(folder, kind, folder.of_form(kind), request)
    manifest = manifest or read_data_folder(folder, request)
    if isinstance(files := manifest.inputs[0], Files):  # which a table among the data files may have named
        folder.use(files.names)
    folder.report()
    return manifest


def _of_file(path: Path, request: Request) -> Manifest:
    known, form = request.known, form_by_ending(path.name) or kind_by_content(path)
    if form is None and ending_of(path.name) in UNREAD_FORMATS:
        raise unread_format(path)
    is_packed = form in (None, "table") and (has_idx_name(path.name) or is_idx(path))
    if is_packed or form in FILE_KINDS or (form is None and known and known.kind in FILE_KINDS):
        if not known or request.needs_labels:
            raise NoLabelsError(
                f"{path} is a file without labels. Give the folder that holds a subfolder for each class, or the IDX "
                "image and label files."
            )
        request.require_kind(path, *(["image"] if is_packed else FILE_KINDS))
        return Manifest.of(
            known, Values(str(path), read_images(path)) if is_packed else Files(path.parent, [path.name])
        )
    if ending_of(path.name) == "dat" and path.with_suffix(".hea").is_file():
        path, form = path.with_suffix(".hea"), "recording"
    cells = request.read_cells(path) if form in (None, "table") else None
    if cells and (table := manifest_in(cells)):
        whole = replace(request, purpose="train", known=None, earlier=known) if known else request
        if listed := read_listed_rows(path, table, request, lambda source: _as_known(_of_path(source, whole), known)):
            return listed
    return read_file_with_partners(path, request, cells)


def _as_known(manifest: Manifest, known: Origin | None) -> Manifest:
    return replace(manifest, origin=known or manifest.origin)


def _kind_of_files(folder: Folder, request: Request) -> Kind | None:
    """None unless the folder's pictures or clips are the data. A table may have a few plots beside it."""
    counts = {kind: len(folder.of_form(kind)) for kind in FILE_KINDS if request.kind in (None, kind)}
    names, known = folder.of_form(*counts), request.known
    if not names or request.window:
        return None
    is_for_files = known is not None and not (known.features or known.label_array)
    if data_files_in(folder) and len(names) <= _MOST_PLOTS and len(set(map(folder_of, names))) < 2 and not is_for_files:
        return None
    (most, kind), (second, _), *_ = [
        *sorted(((count, kind) for kind, count in counts.items()), reverse=True),
        (0, None),
    ]
    if most < _CLEAR_MAJORITY * second:
        found = " and ".join(f"{count:,} {FILE_KINDS[kind]}" for kind, count in counts.items() if count)
        raise InputError(f"{folder.path} has {found}. Choose with {' or '.join(f'--kind {kind}' for kind in counts)}.")
    return kind
