"""A folder or archive of pictures, audio clips or IDX files, as a data set to train on."""

from pathlib import Path

from fulltilt.data.archives import opened
from fulltilt.data.media.audio import AudioEncoding
from fulltilt.data.media.cifar import packed_images_in
from fulltilt.data.media.file_index import FileIndex
from fulltilt.data.media.images import ImageEncoding
from fulltilt.data.media.kinds import NOUNS, MediaKind, files_by_kind
from fulltilt.data.media.labelling import Found, label_files
from fulltilt.data.media.listings import Listing, folder_named_by
from fulltilt.data.samples import BY_FOLDER, Hints, Splits
from fulltilt.data.tabular.grid import Grid
from fulltilt.data.unused_flags import warn_of_unused_flags
from fulltilt.errors import InputError

_CLEAR_MAJORITY = 4  # times as many files of one kind as of the other


def read_media(path: Path, hints: Hints) -> Splits:
    with opened(path) as folder:
        if folder.is_file():
            raise InputError(
                f"{path} is a file. Give the folder that holds a subfolder for each class, "
                "or the IDX image and label files."
            )
        if not folder.is_dir():
            raise InputError(f"{path}: no such folder or file. Check the path.")
        found = files_by_kind(folder)
        if hints.kind != "audio" and (idx := packed_images_in(folder, found[None])):
            warn_of_unused_flags(path, hints, "pictures or clips")
            train = idx.samples("train")
            val = idx.samples("val") if "val" in idx.splits else None
            test = idx.samples("test") if "test" in idx.splits else None
            return ImageEncoding.splits_of(train, val, test, hints)
        return _read_files(folder, _kind(path, found, hints), found, hints)


def read_listed_media(path: Path, grid: Grid, hints: Hints) -> Splits | None:
    """The pictures or clips that a table names, if it does."""
    if (folder := folder_named_by(path, grid)) is None:
        return None
    found = files_by_kind(folder)
    for kind in NOUNS:
        if hints.kind in (None, kind) and (listing := Listing.of(grid, FileIndex(folder, found[kind]), hints.header)):
            return _read_files(folder, kind, found, hints, listing)
    return None


def _read_files(folder: Path, kind: MediaKind, found: Found, hints: Hints, given: Listing | None = None) -> Splits:
    labelled = label_files(folder, kind, found, hints, given)
    if labelled.label_column is None:
        warn_of_unused_flags(folder, hints, "pictures or clips", ("label",) if hints.label == BY_FOLDER else ())
    return (ImageEncoding if kind == "image" else AudioEncoding).read_splits(labelled, hints)


def _kind(path: Path, found: dict[MediaKind | None, list[str]], hints: Hints) -> MediaKind:
    images, clips = len(found["image"]), len(found["audio"])
    if not images and not clips:
        example = f"It holds files such as {found[None][0]}" if found[None] else "It is empty"
        raise InputError(
            f"{path} has no pictures, no audio clips and no IDX files. {example}. Give a folder with a subfolder "
            "for each class, or with files named like train-images-idx3-ubyte and train-labels-idx1-ubyte."
        )
    if hints.kind is None:
        if max(images, clips) < _CLEAR_MAJORITY * min(images, clips):
            raise InputError(
                f"{path} has {images:,} pictures and {clips:,} audio clips. Choose with --kind image or --kind audio."
            )
        return "image" if images > clips else "audio"
    for kind in NOUNS:
        if kind == hints.kind and found[kind]:
            return kind
    raise InputError(f"{path} has {images:,} pictures and {clips:,} audio clips, so leave out --kind {hints.kind}.")
