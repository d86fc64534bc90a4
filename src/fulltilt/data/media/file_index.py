"""Finds the file that a table or a list means by a name, which may lack its folders or its ending."""

import filecmp
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from fulltilt.data.files import Split, split_named, words_in
from fulltilt.data.media.kinds import kind_by_ending
from fulltilt.errors import InputError

_FEWEST_FILES = 10  # with no more, they may be plots that share names with a few ids
_MASK_WORDS = {"mask", "masks", "trimaps", "annotations", "segmentation", "segmentations"}


class FileIndex:
    """`names` are relative to `folder`, with "/"."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder, self.names = folder, list(names)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        """Most folders have no table or list, and so never need it."""
        by_stem = defaultdict(list)
        for name in self.names:
            by_stem[_stem(_parts(name)[-1])].append(name)
        return by_stem

    def has(self, cell: str) -> bool:
        return _stem(_parts(cell)[-1]) in self._by_stem

    def are_named_by(self, cells: list[str]) -> float:
        """The share of these cells that name a file, or 0 if those that do may be chance."""
        distinct = set(cells) - {""}
        found = [cell for cell in distinct if self.has(cell)]
        of_cells, of_files = len(found) / max(1, len(distinct)), len(found) / max(1, len(self.names))
        if any(map(kind_by_ending, found)):
            is_plausible = len(distinct) >= len(cells) / 20
        elif all(cell.isdecimal() for cell in found):  # ratings and ids match numbered plots
            is_plausible = len(distinct) >= 0.9 * len(cells) and of_cells >= 0.5 and of_files >= 0.1
        else:  # and a class may have a picture of its name
            is_plausible = len(distinct) >= len(cells) / 2
        if not is_plausible:
            return 0
        return of_cells if of_cells >= 0.5 or (of_files >= 0.5 and len(found) > _FEWEST_FILES) else 0

    def find(self, cell: str, where: str, split: Split | None = None, clues: Iterable[str] = ()) -> str | None:
        """Among files of one name, it goes by the folders given, then by the split, then by `clues` to a folder."""
        wanted = _parts(cell)
        found = self._by_stem.get(_stem(wanted[-1]), [])
        if len(found) > 1:
            found = _best(found, [_agreement(wanted, _parts(name)) for name in found])
        if len(found) > 1:
            found = _best(found, [split_of_folders(name) == split for name in found])
        if len(found) > 1:
            keys = {_parts(clue)[-1] for clue in clues}
            found = _best(found, [sum(_fits(folder, keys) for folder in _parts(name)[:-1]) for name in found])
        if len(found) > 1:
            found = _best(found, [_MASK_WORDS.isdisjoint(words_in(name.rpartition("/")[0])) for name in found])
        if not found:
            return None
        first, *others = found
        for other in others:
            if not filecmp.cmp(self.folder / first, self.folder / other, shallow=False):
                raise InputError(f"{where}: {cell!r} could be {first} or {other}. Write its folder before the name.")
        return first


def split_of_folders(name: str) -> Split | None:
    return next(filter(None, map(split_named, name.split("/")[:-1])), None)


def _parts(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/").strip().split("/")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if kind_by_ending(name) else name


def _agreement(wanted: list[str], parts: list[str]) -> tuple[int, bool]:
    """How many of the innermost folders are the same, and whether the ending is."""
    pairs = zip(wanted[-2::-1], parts[-2::-1], strict=False)
    return next((depth for depth, (a, b) in enumerate([*pairs, (0, 1)]) if a != b)), wanted[-1] == parts[-1]


def _fits(folder: str, keys: set[str]) -> bool:
    """As "fold3" fits a 3."""
    return folder in keys or folder.removeprefix("".join(words_in(folder))).strip(" _-") in keys


def _best(names: list[str], scores: list[int] | list[bool] | list[tuple[int, bool]]) -> list[str]:
    highest = max(scores)
    return [name for name, score in zip(names, scores, strict=True) if score == highest]
