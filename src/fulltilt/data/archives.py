"""Zip and tar archives as folders: unpacked once into the cache, and still called by their own name."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fulltilt.cache import cached, file_state
from fulltilt.data.unpacking import is_archive, unpack
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_archive_of: dict[str, str] = {}


def unpacked(path: Path) -> Path:
    """The folder that holds an archive's files. Any other path is returned as it is."""
    if not is_archive(path):
        return path

    def build(entry: Path) -> None:
        (entry / "links.json").write_text(json.dumps(unpack(path, entry / "files")))

    entry = cached(f"archive {path.resolve()}", [file_state(path)], build)
    folder = entry / "files"
    if str(folder) not in _archive_of and (links := json.loads((entry / "links.json").read_text())):
        logger.warning("%s: links that lead to no file in the archive are left out: %s", path, ", ".join(links))
    _archive_of[str(folder)] = str(path)
    return folder


def shown(name: str | os.PathLike[str]) -> str:
    """A path or a message, with each unpacked folder in it replaced by its archive: photos.zip/cat/1.jpg."""
    text = os.fspath(name)
    for folder, archive in _archive_of.items():
        text = text.replace(folder, archive)
    return text


@contextmanager
def opened(path: Path) -> Iterator[Path]:
    """Gives unpacked(path). An InputError raised inside speaks of the archive."""
    try:
        yield unpacked(path)
    except InputError as error:
        error.args = (shown(str(error)),)
        raise
