"""Warns of a file that is in two classes, where one label is wrong, or in two splits, which flatters the score."""

import hashlib
import logging
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fulltilt.data.archives import shown
from fulltilt.data.cells import listed
from fulltilt.data.files import Split
from fulltilt.data.samples import Samples

logger = logging.getLogger(__name__)

_COMPARED_VALUES = 128  # from the middle of each decoded sample, so that few files have to be read again


class _File(NamedTuple):
    name: str
    label: str
    split: Split


def report_duplicates(folder: Path, splits: dict[Split, Samples]) -> None:
    alike, same = defaultdict(list), defaultdict(list)
    for split, samples in splits.items():
        rows = samples.inputs.reshape(len(samples), -1)
        middles = rows[:, rows.shape[1] // 2 :][:, :_COMPARED_VALUES].copy()
        for name, label, middle in zip(samples.names or (), samples.labels.tolist(), middles, strict=True):
            alike[hash(middle.tobytes())].append(_File(name, label, split))
    for files in alike.values():
        for file in files if len({(each.label, each.split) for each in files}) > 1 else ():
            with (folder / file.name).open("rb") as content:
                same[hashlib.file_digest(content, "sha256").digest()].append(file)
    for part, plural, harm in [
        ("label", "classes", "One label is wrong"),
        ("split", "splits", "That flatters the score"),
    ]:
        copies = ({getattr(file, part): file.name for file in files} for files in same.values())
        if found := [" = ".join(f"{name} ({at})" for at, name in names.items()) for names in copies if len(names) > 1]:
            logger.warning(
                f"{shown(folder)}: the same file is in two {plural}: {listed(found, 3)}. {harm}, so remove one of each."
            )
