"""A folder of IDX files: which file holds the images or the labels of which split."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fulltilt.data.idx import is_idx, read_images, read_labels
from fulltilt.data.samples import Array, Samples
from fulltilt.errors import InputError

MAX_DEPTH = 2  # reaches data/MNIST/raw/ from data/

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation", "dev"},
    "test": {"test", "testing", "t10k"},
}
_ROLE_WORDS = {
    "labels": {"label", "labels", "lbl", "lbls", "target", "targets", "y"},
    "images": {"image", "images", "img", "imgs", "input", "inputs", "x"},
}
_ROLE_BY_RANK = {"labels": {"idx1"}, "images": {"idx3", "idx4"}}
_WORD = re.compile(r"t10k|idx\d|[a-z]+")
_JOINED_WORDS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?i:(?<=[a-z])(?=image|label))")


class IdxFolder:
    """Finds the files by name, and reads only those asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files: dict[tuple[str, str], list[Path]] = defaultdict(list)
        if path.is_file():
            raise InputError(f"{path} is a file. Give the folder that holds the IDX image and label files.")
        if not path.is_dir():
            raise InputError(f"{path}: no such folder. Give a folder of IDX files, such as MNIST's.")
        for file in _visible_files(path):
            names = file.relative_to(path).parts[::-1]
            role = _named(_ROLE_WORDS, names) or _named(_ROLE_BY_RANK, names)
            # A damaged file with an IDX name is kept, so that reading it says what is wrong with it.
            if role and (re.search("idx|ubyte", file.name, re.IGNORECASE) or is_idx(file)):
                self._files[_named(_SPLIT_WORDS, names) or "train", role].append(file)
        if not self._files:
            raise InputError(
                f"{path} has no IDX files. Expected names like train-images-idx3-ubyte and train-labels-idx1-ubyte, "
                f"gzipped or not, at most {MAX_DEPTH} folders down."
            )

    def has(self, split: str) -> bool:
        return any(found == split for found, _ in self._files)

    def images(self, split: str) -> tuple[Path, Array]:
        return self._read(split, "images", read_images)

    def samples(self, split: str) -> Samples:
        image_file, images = self.images(split)
        label_file, labels = self._read(split, "labels", read_labels)
        if len(images) != len(labels):
            raise InputError(
                f"{image_file} holds {len(images):,} images but {label_file} holds {len(labels):,} labels. "
                "Check that both belong to the same split of the same data set."
            )
        return Samples(images, labels, str(image_file))

    def _read(self, split: str, role: str, read: Callable[[Path], Array]) -> tuple[Path, Array]:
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


def _named(choices: dict[str, set[str]], names: tuple[str, ...]) -> str | None:
    """The choice that the file's name mentions or, failing that, the nearest folder's name."""
    for name in names:
        for word in reversed(_WORD.findall(_JOINED_WORDS.sub(" ", name).lower())):
            for choice, spellings in choices.items():
                if word in spellings:
                    return choice
    return None


def _visible_files(folder: Path, depth: int = 0) -> Iterator[Path]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        if depth > 0:  # such as lost+found
            return
        raise InputError(f"{folder} cannot be read: {error.strerror}. Check its permissions.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_file():
            yield Path(entry.path)
        elif entry.is_dir() and depth < MAX_DEPTH:
            yield from _visible_files(Path(entry.path), depth + 1)
