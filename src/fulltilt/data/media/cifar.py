"""CIFAR's binary batches: for each picture a label byte, or two, and then 3x32x32 bytes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fulltilt.data.archives import shown
from fulltilt.data.files import Split, lines_in, split_named, visible_names
from fulltilt.data.media.idx_folder import IdxFolder
from fulltilt.data.samples import Array, Samples
from fulltilt.errors import InputError

_SHAPE = (3, 32, 32)
# By the files' names: how many label bytes there are, of which the last counts, and the file that names the classes.
_LAYOUTS = {
    r"data_batch_\d+\.bin|test_batch\.bin": (1, "batches.meta.txt"),
    r"(train|test)\.bin": (2, "fine_label_names.txt"),
}


class CifarFolder:
    def __init__(self, files: Iterable[Path], label_bytes: int, names_file: str) -> None:
        self._label_bytes, self._names_file = label_bytes, names_file
        self._files: dict[Split, list[Path]] = defaultdict(list)
        for file in files:
            self._files[split_named(file.name) or "train"].append(file)
        self.splits = set(self._files)

    def images(self, split: Split) -> tuple[Path, Array]:
        return self._files[split][0], self.samples(split).inputs

    def samples(self, split: Split) -> Samples:
        if not (files := self._files.get(split)):
            folder = next(iter(self._files.values()))[0].parent
            raise InputError(f"{folder} has no {split} batches. Add files named like data_batch_1.bin.")
        records = np.concatenate(list(map(self._records, files)))
        labels, names_file = records[:, self._label_bytes - 1].astype(np.int64), files[0].with_name(self._names_file)
        if names_file.is_file():
            names = lines_in(names_file)
            if labels.max() >= len(names):
                raise InputError(
                    f"{names_file} names {len(names)} classes, but a label is {labels.max()}. Add the rest."
                )
            labels = np.array(names)[labels]
        return Samples(records[:, self._label_bytes :].reshape(-1, *_SHAPE), labels, shown(files[0].parent))

    def _records(self, file: Path) -> Array:
        size, record = file.stat().st_size, self._label_bytes + math.prod(_SHAPE)
        if not size or size % record:
            raise InputError(
                f"{file} is cut off, or no CIFAR batch of {record:,} bytes to a picture. Download it again."
            )
        return np.fromfile(file, np.uint8).reshape(-1, record)


def packed_images_in(folder: Path, names: Iterable[str] | None = None) -> IdxFolder | CifarFolder | None:
    """`names` are the files to consider, if the folder is already listed."""
    names = list(visible_names(folder) if names is None else names)
    for pattern, (label_bytes, names_file) in _LAYOUTS.items():
        files = [folder / name for name in names if re.fullmatch(pattern, name.rpartition("/")[2].lower())]
        # Any file may be called train.bin.
        if files and (label_bytes == 1 or files[0].stat().st_size % (label_bytes + math.prod(_SHAPE)) == 0):
            return CifarFolder(files, label_bytes, names_file)
    return IdxFolder.find(folder, names)
