"""A folder of IDX files: which file holds the images or the labels of which split."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

import numpy as np

from fulltilt.data.archives import shown
from fulltilt.data.files import Split, split_named, visible_names, words_in
from fulltilt.data.media.idx import is_idx, read_images, read_labels
from fulltilt.data.media.kinds import media_kind
from fulltilt.data.samples import Array, Samples
from fulltilt.errors import InputError

MAX_DEPTH = 3  # reaches data/MNIST/raw/ in an archive

_ROLE_WORDS = {
    "labels": {"label", "labels", "lbl", "lbls", "target", "targets", "y"},
    "images": {"image", "images", "img", "imgs", "input", "inputs", "x"},
}
_ROLE_BY_RANK = {"labels": {"idx1"}, "images": {"idx3", "idx4"}}


class IdxFolder:
    """Finds the files by name, and reads only those asked for."""

    def __init__(self, path: Path, files: dict[tuple[Split, str], list[Path]]) -> None:
        self._path, self._files = path, files
        self.splits = {split for split, _ in files}

    @classmethod
    def find(cls, path: Path, names: Iterable[str] | None = None) -> Self | None:
        """None if the folder has no IDX files. `names` are the files to consider, if the folder is already listed."""
        files: dict[tuple[Split, str], list[Path]] = defaultdict(list)
        for name in visible_names(path) if names is None else names:
            if name.count("/") > MAX_DEPTH or media_kind(path, name):
                continue
            file, parts = path / name, name.split("/")[::-1]
            role = _named(_ROLE_WORDS, parts) or _named(_ROLE_BY_RANK, parts)
            # A damaged file with an IDX name is kept, so that reading it says what is wrong with it.
            if role and (has_idx_name(file) or is_idx(file)):
                files[next(filter(None, map(split_named, parts)), "train"), role].append(file)
        return cls(path, files) if files else None

    def images(self, split: Split) -> tuple[Path, Array]:
        return self._read(split, "images", read_images)

    def samples(self, split: Split) -> Samples:
        image_file, images = self.images(split)
        label_file, labels = self._read(split, "labels", read_labels)
        if len(images) != len(labels):
            raise InputError(
                f"{image_file} holds {len(images):,} images but {label_file} holds {len(labels):,} labels. "
                "Check that both belong to the same split of the same data set."
            )
        return Samples(images, labels, shown(image_file))

    def _read(self, split: Split, role: str, read: Callable[[Path], Array]) -> tuple[Path, Array]:
        files = self._files.get((split, role))
        if not files:
            found = ", ".join(file.name for files in self._files.values() for file in files)
            example = f"{split}-{role}-idx{3 if role == 'images' else 1}-ubyte"
            raise InputError(f"{self._path} has no {split} {role} (found {found}). Add a file named like {example}.")
        # Checksum files may share the name, and a file often lies beside its own gzipped copy.
        first, *copies = [file for file in files if is_idx(file)] or files
        values = read(first)
        for copy in copies:
            if not np.array_equal(values, read(copy)):
                raise InputError(
                    f"{first} and {copy} both look like the {split} {role}, but they differ. "
                    "Keep one data set to a folder, with train, val or test in each file's name."
                )
        return first, values


def has_idx_name(path: Path) -> bool:
    return bool(re.search(r"idx\d|\.idx|ubyte", path.name, re.IGNORECASE))


def _named(choices: dict[str, set[str]], names: list[str]) -> str | None:
    """The choice that the file's name mentions or, failing that, the nearest folder's name."""
    for name in names:
        for word in reversed(words_in(name)):
            for choice, spellings in choices.items():
                if word in spellings:
                    return choice
    return None
