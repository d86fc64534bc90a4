"""Finding the files that a user means, and what their names say."""

import logging
import os
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Literal

from fulltilt.data.text import read_text
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

Split = Literal["train", "val", "test"]

SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_LITTER = {
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "__pycache__",
    "desktop.ini",
    "ehthumbs.db",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}
_WORD = re.compile(r"t10k|idx\d|[a-z]+")
_JOINED_WORDS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?i:(?<=[a-z])(?=image|label|set|data))")


def words_in(name: str) -> list[str]:
    """The lower-case words of a name such as seg_train, TrainImages or testset."""
    return _WORD.findall(_JOINED_WORDS.sub(" ", name).lower())


def split_named(name: str) -> Split | None:
    """The split that a file's or a folder's name mentions. Of several, the last."""
    return next((SPLIT_WORDS[word] for word in reversed(words_in(name)) if word in SPLIT_WORDS), None)


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system or an open Office document."""
    lower = name.lower()
    return lower.startswith((".", "~$")) or lower in _LITTER or lower.endswith("zone.identifier")


def is_run(folder: Path) -> bool:
    """Whether training wrote this folder. Its plot is not a picture to learn from."""
    # Path.is_file raises for a folder that cannot be read, which the walk reports itself.
    return all(os.path.isfile(folder / name) for name in ("run.json", "curves.png"))  # noqa: PTH113


def lines_in(path: Path) -> list[str]:
    """Those that are not empty, without the spaces at their ends."""
    return list(filter(None, map(str.strip, read_text(path)[0].split("\n"))))


def subfolders(folder: Path) -> list[str]:
    return [name for name, is_folder in _entries(folder) if is_folder]


def visible_files(folder: Path) -> list[Path]:
    """The files at every depth, in the order of their names. Runs below the folder are skipped."""
    return [folder / name for name in visible_names(folder)]


def visible_names(folder: Path) -> Iterator[str]:
    """As visible_files, but relative to the folder and as text with "/", which takes far less time and memory."""
    real = Path(os.path.realpath(folder))
    # Each level keeps the folders above it, so that a link back to one of them is not followed.
    levels = [("", _entries(folder), {real, *real.parents})]
    while levels:
        prefix, entries, above = levels[-1]
        for name, is_folder in entries:
            if not is_folder:
                yield prefix + name
            elif (real := Path(os.path.realpath(folder / prefix / name))) not in above and not is_run(real):
                try:
                    levels.append((f"{prefix}{name}/", _entries(folder / prefix / name), above | {real}))
                    break
                except InputError as error:
                    logger.warning("%s Its files are left out.", error)
        else:
            levels.pop()


def _entries(folder: Path) -> Iterator[tuple[str, bool]]:
    try:
        with os.scandir(folder) as entries:
            found = [(entry.name, _is_folder(entry)) for entry in entries if not is_litter(entry.name)]
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}. Check the path and its permissions.") from None
    return iter(sorted((name, is_folder) for name, is_folder in found if is_folder is not None))


def _is_folder(entry: os.DirEntry[str]) -> bool | None:
    """None for a pipe or a device, on which a reader would hang. A broken link counts as a file, and so is reported."""
    try:
        if entry.is_dir() or entry.is_file():
            return entry.is_dir()
        entry.stat()
    except OSError:
        return False
    return None


def most_held_out(splits: Container[str]) -> Split:
    """The split to score a model on."""
    order: tuple[Split, ...] = ("test", "val", "train")
    return next(split for split in order if split in splits)
