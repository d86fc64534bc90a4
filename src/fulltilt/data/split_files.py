"""Which files of a folder are the train, val and test files of a table, a signal set or arrays."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fulltilt.data.archives import opened, shown
from fulltilt.data.cells import listed, words_of
from fulltilt.data.files import most_held_out, split_named, visible_files
from fulltilt.data.tabular.workbook import WORKBOOK_SUFFIXES
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

ARRAY_SUFFIXES = (".npz", ".npy", ".mat")
# These often lie beside the same data in other files, so in a folder they count only if there are none.
_SECOND_CHOICES = (".parquet", ".arff")
_TEXT_SUFFIXES = (".txt", ".data", ".train", ".test", ".dat", "")
# Of one set saved in several formats, the first is read.
DATA_SUFFIXES = (".ts", ".tsv", ".csv", ".tab", *WORKBOOK_SUFFIXES, *ARRAY_SUFFIXES, *_TEXT_SUFFIXES, *_SECOND_CHOICES)
LOG_SUFFIX = ".log"  # a recording, but only where no other file is one

_NOTES = {"readme", "license", "licence", "description", "changelog", "citation", "submission"}
_UCR_NAME = re.compile(r"_(TRAIN|TEST)\b")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def has_ucr_name(path: Path) -> bool:
    return bool(_UCR_NAME.search(path.name))


def is_data_file(path: Path) -> bool:
    suffix = suffix_of(path)
    return suffix in DATA_SUFFIXES and (bool(suffix) or has_ucr_name(path))  # old UCR files have no ending


def is_table_file(path: Path) -> bool:
    return is_data_file(path) and suffix_of(path) not in (".ts", *ARRAY_SUFFIXES)


def is_note(path: Path) -> bool:
    return bool(_NOTES & set(words_of(path.stem)))


def check_exists(path: Path) -> None:
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises when a folder above may not be read
        raise InputError(f"{path}: no such folder or file. Check the path and its permissions.")
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save its data to a file first.")


def files_by_split(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Files with no split in their names are for training, unless others are named so."""
    found: dict[str | None, list[Path]] = defaultdict(list)
    has_first_choice = any(suffix_of(file) not in (".txt", *_SECOND_CHOICES) for file in files)
    usable = [file for file in files if not (has_first_choice and suffix_of(file) in _SECOND_CHOICES)]
    for file in sorted(usable, key=lambda file: ((*DATA_SUFFIXES, LOG_SUFFIX).index(suffix_of(file)), file)):
        found[_split_of(file.relative_to(folder))].append(file)
    others = found.pop(None, [])
    if "train" not in found and others:
        found["train"] = [file for file in others if suffix_of(file) != ".txt"] or others
    return {str(split): _in_one_format(alike) for split, alike in found.items()}


def _in_one_format(files: list[Path]) -> list[Path]:
    firsts: dict[Path, Path] = {}
    return [file for file in files if firsts.setdefault(_bare(file), file) == file]


def find_split_files(folder: Path) -> dict[str, Path]:
    """A file for each split that has one."""
    files = [file for file in visible_files(folder) if is_data_file(file) and not is_note(file)]
    if not (found := files_by_split(folder, files)):
        raise InputError(f"{folder} has no table, signal or array file. Expected endings such as .csv, .ts or .npz.")
    chosen = {}
    for split, (first, *rest) in found.items():
        if rest:
            names = listed((file.relative_to(folder) for file in (first, *rest)), 6)
            raise InputError(
                f"{folder} has several files that could be the {split} data: {names}. Give one file with a sample and "
                "its label in each row, or a folder with one such file each for train, val and test. If each is a long "
                "recording with a column of labels, give --window N."
            )
        chosen[split] = first
    if unused := [file.relative_to(folder) for file in files if file not in chosen.values()]:
        logger.info(f"{shown(folder)}: did not read {listed(unused, 5)}.")
    return chosen


def partners_of(file: Path) -> dict[str, Path]:
    """For a file such as Name_TRAIN.tsv, the files beside it that differ only in their split."""
    if file.suffix == ".data" and file.with_suffix(".test").is_file():  # as in the UCI repository
        return {"test": file.with_suffix(".test")}
    if _split_of(Path(file.name)) != "train":
        return {}
    before, _, after = re.split(r"(train(?:ing)?)(?!.*train)", file.name.lower())
    partners = {}
    for other in sorted(file.parent.iterdir()):
        name = other.name.lower()
        if name.startswith(before) and name.endswith(after) and other.is_file():
            word = name.removeprefix(before).removesuffix(after)
            if word.isalpha() and (split := split_named(word)) in ("val", "test"):
                partners[str(split)] = other
    return partners


@contextmanager
def file_to_score(path: Path) -> Iterator[Path]:
    """The file itself or, of a folder or an archive, the test file."""
    check_exists(path)
    with opened(path) as place:
        files = find_split_files(place) if place.is_dir() else {"test": place}
        split = most_held_out(files)
        if split != "test":
            logger.warning(f"{path} has no test split, so {files[split].name} is used.")
        yield files[split]


def _split_of(relative: Path) -> str | None:
    return next(filter(None, map(split_named, reversed(relative.parts))), None)


def _bare(file: Path) -> Path:
    return file.with_name(file.name.lower().removesuffix(".gz").removesuffix(suffix_of(file)))
