"""What pictures and clips share: one file is one sample, and its folder or a table gives its label."""

import json
import logging
import os
import warnings
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from fulltilt.cache import file_state
from fulltilt.data.archives import shown
from fulltilt.data.cells import listed
from fulltilt.data.class_folders import Classes, ClassFolders, flattened
from fulltilt.data.files import Split, most_held_out
from fulltilt.data.groups import groups_of_files
from fulltilt.data.labels.formats import LabelFormat
from fulltilt.data.media.decoding import Decoded, Decoder, decode_all
from fulltilt.data.media.duplicates import report_duplicates
from fulltilt.data.media.file_index import FileIndex
from fulltilt.data.media.kinds import NOUNS, MediaKind, UnreadableError, files_by_kind
from fulltilt.data.media.labelling import Found, Labelled, label_files, typed
from fulltilt.data.media.listings import Listing, folder_named_by
from fulltilt.data.media.side_files import SideFiles
from fulltilt.data.samples import BY_FOLDER, Array, Encoding, Hints, Samples, Splits
from fulltilt.data.tabular.grid import Dialect
from fulltilt.data.tabular.table import read_grid
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

Header = TypeVar("Header")

SURVEYED_FILES = 1000


@dataclass(frozen=True)
class FileEncoding(Encoding):
    kind: ClassVar[MediaKind]

    label_column: str | None = field(default=None, kw_only=True)  # if a table gave the training labels
    labels_as: LabelFormat = field(default_factory=LabelFormat, kw_only=True)

    @property
    def label_format(self) -> LabelFormat:
        return self.labels_as

    @classmethod
    @abstractmethod
    def choose(cls, files: list[Path], hints: Hints) -> Self:
        """The settings that suit these training files, from their headers."""

    @abstractmethod
    def encode(self, path: Path) -> Array:
        """Raises UnreadableError."""

    @classmethod
    def read_splits(cls, labelled: Labelled, hints: Hints) -> Splits:
        splits, path = dict(labelled.splits), labelled.folder
        if "train" not in splits:
            raise InputError(f"{path} has no training split with a folder for each class. Add {path}/train/CLASS/.")
        classes = splits.pop("train")

        like = hints.like if isinstance(hints.like, cls) else None

        def choose() -> FileEncoding:
            return like or cls.choose([path / name for name in _spread(classes)], hints)

        identity = like._identity() if like else f"{cls.kind} {hints.size} {hints.squares}"
        train, settings = _labelled(path, "train", classes, labelled.label_format, identity, choose)
        encoding = replace(cls.from_json(settings), label_column=labelled.label_column, labels_as=labelled.label_format)
        others = {split: encoding._read_classes(path, split, classes) for split, classes in splits.items()}
        found: dict[Split, Samples] = {"train": train, **others}
        report_duplicates(path, found)
        for split, samples in found.items() if hints.group else ():
            found[split] = replace(samples, groups=groups_of_files(samples, str(hints.group), labelled.groups))
        return Splits(encoding, found["train"], found.get("val"), found.get("test"), labelled.text_encoding)

    def _read_file(self, path: Path) -> Samples:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # decoders warn of odd metadata
                inputs = self.encode(path)[np.newaxis]
        except UnreadableError as error:
            raise InputError(f"{path} cannot be read: {error}. This model takes {NOUNS[self.kind]}.") from None
        return Samples(inputs, np.empty(0), str(path), names=[str(path)])

    def _files_in(self, path: Path) -> tuple[Path, Found, Listing | None]:
        """The folder with its files and, if `path` is a table of them, that too."""
        grid = read_grid(path, Dialect(), Dialect()) if path.is_file() else None
        folder = path if grid is None else folder_named_by(path, grid)
        if folder and (found := files_by_kind(folder))[self.kind]:
            listing = Listing.of(grid, FileIndex(folder, found[self.kind])) if grid else None
            if listing or grid is None:
                return folder, found, listing
        verb = "has" if grid is None else "names"
        raise InputError(f"{path} {verb} no {NOUNS[self.kind]}. Give data of the kind that the model was trained on.")

    def _read_split_to_score(self, path: Path) -> Samples:
        folder, found, listing = self._files_in(path)
        trained = self.label_column or BY_FOLDER, self.label_format
        splits = label_files(folder, self.kind, found, Hints(), listing, *trained).splits
        split = split_to_score(path, splits)
        return self._read_classes(folder, split, splits[split])

    def _read_files_to_predict(self, given: Path) -> Samples:
        path, found, listing = self._files_in(given)
        if listing is None:
            names = self._names_to_predict(path, found)
        else:
            named = listing.files
            if missing := [cell for cell, file in zip(listing.column.cells(), named, strict=True) if file is None]:
                raise InputError(f"{given} names files that are missing: {listed(missing, 5)}. Remove their rows.")
            names = list(filter(None, named))
        decoded = _decode(path, names, f"predict {self._identity()}", lambda: self)
        if decoded.unreadable:
            files = "; ".join(f"{names[index]} ({cause})" for index, cause in decoded.unreadable.items())
            raise InputError(f"{path} has files that cannot be read: {files}. Replace or remove them.")
        return Samples(decoded.inputs, np.empty(0), shown(path), names=[shown(path / name) for name in names])

    def _names_to_predict(self, folder: Path, found: Found) -> list[str]:
        try:
            beside = SideFiles.among(found[None], FileIndex(folder, found[self.kind]), Hints())
            unread, splits = beside.unread, beside.splits()
        except InputError as error:  # predicting needs no table
            logger.warning(f"{shown(str(error))} Any splits in it are not used.")
            unread, splits = found[None], {}
        others = [name for kind in NOUNS if kind != self.kind for name in found[kind]] + unread
        tested = [name for name, split in splits.items() if split == "test"]
        return ClassFolders(folder, NOUNS[self.kind], found[self.kind], others).to_predict(tested)

    def _read_classes(self, path: Path, split: Split, classes: Classes) -> Samples:
        return _labelled(path, split, classes, self.label_format, self._identity(), lambda: self)[0]

    def _identity(self) -> str:
        return f"{self.kind} {json.dumps(self.to_json())}"


def labels_in(stored: dict[str, Any]) -> dict[str, Any]:
    """The keywords that every such encoding has, from its stored form."""
    column = str(stored["label_column"]) if stored.get("label_column") else None
    return {"label_column": column, "labels_as": LabelFormat.from_json(stored)}


def survey(files: list[Path], read_header: Callable[[Path], Header]) -> list[Header]:
    """The headers that can be read. The other files are reported when they are decoded."""
    headers = []
    for file in files:
        with suppress(UnreadableError):
            headers.append(read_header(file))
    if not headers:
        try:
            read_header(files[0])
        except UnreadableError as error:
            raise InputError(f"No training file can be read. The first is {files[0]}: {error}. Replace them.") from None
    return headers


def split_to_score(path: Path, splits: Collection[Split]) -> Split:
    split = most_held_out(splits)
    if split != "test":
        used = "all of it" if len(splits) == 1 else f"its {split} split"
        logger.warning("%s has no test split, so %s is used.", shown(path), used)
    return split


def _spread(classes: Classes) -> list[str]:
    """About SURVEYED_FILES files, taken evenly from each class."""
    step = -(-sum(map(len, classes.values())) // SURVEYED_FILES)
    some = [name for names in classes.values() for name in names[::step]]
    return some[:: max(1, len(some) // (2 * SURVEYED_FILES))]  # every file may have a label of its own


def _labelled(
    path: Path,
    split: Split,
    classes: Classes,
    label_format: LabelFormat,
    identity: str,
    choose: Callable[[], FileEncoding],
) -> tuple[Samples, dict[str, Any]]:
    names, labels = flattened(classes)
    labels = typed(labels, label_format)
    decoded = _decode(path, names, f"{split} {identity}", choose)
    if decoded.unreadable:
        files = "".join(f"\n  {shown(path / names[index])}: {cause}" for index, cause in decoded.unreadable.items())
        logger.warning("Left out %d of %d files, which cannot be read:%s", len(decoded.unreadable), len(names), files)
    source = shown(path if split == "train" else f"{path} ({split} split)")
    if not len(decoded.inputs):
        raise InputError(f"{source} has no file that can be read. Replace the files listed above.")
    names = [name for index, name in enumerate(names) if index not in decoded.unreadable]
    return Samples(decoded.inputs, np.delete(labels, list(decoded.unreadable)), source, names=names), decoded.settings


def _decode(path: Path, names: list[str], identity: str, choose: Callable[[], FileEncoding]) -> Decoded:
    def state() -> Iterator[str]:
        return (f"{name} {file_state(f'{path}{os.sep}{name}')}" for name in names)

    def prepare() -> tuple[Decoder, dict[str, Any]]:
        encoding = choose()
        return lambda index: encoding.encode(path / names[index]), encoding.to_json()

    return decode_all(f"{Path(shown(path)).resolve()} {identity}", state, len(names), prepare)
