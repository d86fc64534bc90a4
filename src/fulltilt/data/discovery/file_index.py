"""Finds the file that a table or a list means by a name, which may lack its folders or its ending."""

import filecmp
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from fulltilt.data.discovery.names import folder_of, split_named, words_in
from fulltilt.data.formats.endings import form_by_ending
from fulltilt.data.terms import Split
from fulltilt.errors import InputError

_FEWEST_FILES = 10  # with no more, they may be plots that share names with a few ids
_MASK_WORDS = ("masks", "mask", "trimaps", "annotations", "segmentations", "segmentation")
_MAY_BE_MASK = re.compile("|".join(_MASK_WORDS)).search


class FileIndex:
    """`names` are from `folder`, with "/"."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder, self.names = folder, dict.fromkeys(names)

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        """Most folders have no table or list, and so never need it."""
        by_stem = defaultdict(list)
        for name in self.names:
            by_stem[_stem(name)].append(name)
        return by_stem

    def has(self, cell: str) -> bool:
        return _stem(cell) in self._by_stem

    def share_named(self, cells: list[str]) -> float:
        """The share of these cells that name a file, or 0 if those that do may be chance."""
        distinct = set(cells) - {""}
        found = [cell for cell in distinct if self.has(cell)]
        of_cells, of_files = len(found) / max(1, len(distinct)), len(found) / max(1, len(self.names))
        if any(map(form_by_ending, found)):
            is_plausible = len(distinct) >= len(cells) / 20
        elif all(cell.isdecimal() for cell in found):  # ratings and ids match numbered plots
            is_plausible = len(distinct) >= 0.9 * len(cells) and of_cells >= 0.5 and of_files >= 0.1
        else:  # and a class may have a picture of its name
            is_plausible = len(distinct) >= len(cells) / 2
        return of_cells if is_plausible and (of_cells >= 0.5 or (of_files >= 0.5 and len(found) > _FEWEST_FILES)) else 0

    def at(self, cell: str, beside: str) -> str | None:
        """The file at just this path from the folder `beside`."""
        return name if (name := f"{beside}/{cell}" if beside else cell) in self.names else None

    def find(self, cell: str, where: str, beside: str, split: Split | None, clues: Iterable[str] = ()) -> str | None:
        """`beside` is the table's folder. The cell's folders, the split and `clues` decide among files of one name."""
        if exact := self.at(cell, beside):
            return exact
        if len(found := self._by_stem.get(_stem(cell), [])) > 1:
            wanted, keys = _parts(cell), {_parts(clue)[-1] for clue in clues} - {""}
            scores: list[Callable[[str], object]] = [
                lambda name: _agreement(wanted, _parts(name)),
                lambda name: split_named(folder_of(name)) == split,
                lambda name: sum(_fits(folder, keys) for folder in _parts(name)[:-1]),
            ]
            ranks = {name: [score(name) for score in scores] for name in found}
            found = [name for name in found if ranks[name] == max(ranks.values())]
        for other in found[1:]:
            if not filecmp.cmp(self.folder / found[0], self.folder / other, shallow=False):
                raise InputError(f"{where}: {cell!r} could be {found[0]} or {other}. Write its folder before the name.")
        return found[0] if found else None


def masks_among(names: list[str]) -> list[str]:
    """Pictures that are called masks, by their folder or at the end of their name, and have another picture's name."""
    marked = [name for name in names if _MAY_BE_MASK(name.lower())]
    marked = [name for name in marked if not set(_MASK_WORDS).isdisjoint(words_in(name))]
    stems = set(map(_stem, set(names).difference(marked))) if marked else ()

    def of_its_picture(stem: str) -> str:
        return next((stem.rpartition(word)[0][:-1] for word in _MASK_WORDS if word in stem), stem)

    return [name for name in marked if of_its_picture(_stem(name)) in stems]


def _parts(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name).casefold().replace("\\", "/").strip().split("/")


def _stem(name: str) -> str:
    name = _parts(name)[-1]
    return name.rpartition(".")[0] if form_by_ending(name) else name


def _agreement(wanted: list[str], parts: list[str]) -> tuple[int, bool]:
    """How many of the innermost folders are the same, and whether the ending is."""
    pairs = zip(wanted[-2::-1], parts[-2::-1], strict=False)
    return next((depth for depth, (a, b) in enumerate([*pairs, (0, 1)]) if a != b)), wanted[-1] == parts[-1]


def _fits(folder: str, keys: set[str]) -> bool:
    """As "fold3" fits a 3."""
    return folder in keys or folder.removeprefix("".join(words_in(folder))).strip(" _-") in keys
