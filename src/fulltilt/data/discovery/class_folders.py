"""Which class and split each file belongs to, going by the folders that it lies in."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fulltilt.data.cells import listed
from fulltilt.data.discovery.groups import NUMBERED_PERSON
from fulltilt.data.discovery.names import INNERMOST_FOLDER, SPLIT_WORDS, file_of, folder_of, split_named
from fulltilt.data.hints import BY_FOLDER
from fulltilt.data.terms import Split
from fulltilt.errors import InputError

_PART = re.compile(r"((?:.*[\W_\d])?(?:fold|part|batch|chunk|shard|split|subset|volume|images))[\W_]?\d+")
_NUMBERED = re.compile(r"(.*[^\W\d_])[\W_]*\d+\)?")
_WITHOUT_NUMBER = r"([^/]*?[^\W\d_])[\W_]*\d*\)?/[^/]+$"
_LEAST_ID = 2100  # past any year
_NOISE = "_background_noise_"  # Speech Commands' recordings to mix in


@dataclass
class _Folder:
    files: list[str] = field(default_factory=list)
    folders: dict[str, "_Folder"] = field(default_factory=lambda: defaultdict(_Folder))

    def all_files(self) -> Iterator[str]:
        yield from self.files
        for folder in self.folders.values():
            yield from folder.all_files()

    def unwrapped(self, labels: Collection[str] = ()) -> "_Folder":
        """Below the folders that only wrap one other, as unpacking leaves them."""
        folder = self
        while len(folder.folders) == 1:
            [(name, inner)] = folder.folders.items()
            if not inner.folders or _label(name) in labels:
                break
            folder = inner
        return folder


def are_parts(names: Collection[str]) -> bool:
    """Whether folders such as fold1 and fold2 only divide a data set."""
    matches = [_PART.fullmatch(name.strip().casefold()) for name in names]
    return len(matches) > 1 and all(matches) and len({match[1] for match in matches if match}) == 1


def are_people(names: Collection[str]) -> bool:
    """Whether folders are named as in patient_12, or by numbers that are too far apart to count classes."""
    if all(name.isdecimal() for name in names):
        return int(max(names, key=int)) > max(_LEAST_ID, 2 * len(names))
    return all(re.fullmatch(NUMBERED_PERSON, name) for name in names)


def _trials_among(labels: Collection[str]) -> dict[str, list[str]]:
    """By name, folders such as walk_1, walk_2, run_3 and run_4, if most are so. One name alone numbers its classes."""
    by_name = defaultdict(list)
    for label in labels:
        if match := _NUMBERED.fullmatch(label):
            by_name[match[1].casefold()].append(label)
    trials = {name: alike for name, alike in by_name.items() if len(alike) > 1}
    return trials if len(trials) > 1 and sum(map(len, trials.values())) > len(labels) / 2 else {}


class ClassFolders:
    """`names` are those of the files of one kind below `path`."""

    def __init__(self, path: Path, names: Iterable[str]) -> None:
        self._path, root = path, _Folder()
        for name in names:
            folder = root
            for part in name.split("/")[:-1]:
                folder = folder.folders[part]
            folder.files.append(name)
        splits = self._find_splits(root.unwrapped())
        self.split_of = {name: split for split, folder in splits.items() for name in folder.all_files()}
        self.class_of: dict[str, str] = {}
        self.classes: Collection[str] = ()  # of the first split that has any
        for folder in splits.values() or [root]:
            classes = _classes(_without_parts(folder), self.classes)
            self.class_of |= {name: label for label, files in classes.items() for name in files}
            self.classes = self.classes or list(classes)

    def require_classes(self) -> None:
        """Refuses folders that may be something else."""
        if are_parts(self.classes):
            raise InputError(
                f"{self._path}: the folders {listed(self.classes, 3)} look like parts of a data set, and not like "
                f"classes. Add a table of the files' names and labels or, if they are, give --label {BY_FOLDER}."
            )
        inner = {file_of(folder_of(name)) for name in self.class_of}.difference(self.classes)
        if 1 < len(inner) < len(self.classes) and are_people(self.classes):
            raise InputError(
                f"{self._path}: the folders {listed(self.classes, 2)} may be people. If {listed(sorted(inner), 4)} in "
                f"them are the classes, give --label-from '{INNERMOST_FOLDER}'. Otherwise give --label {BY_FOLDER}."
            )
        if trials := _trials_among(self.classes):
            (_, some), (_, more), *_ = trials.items()
            raise InputError(
                f"{self._path}: the folders {', '.join(some[:2] + more[:2])} may be numbered trials of a few classes. "
                f"If so, give --label-from '{_WITHOUT_NUMBER}'. If each is a class, give --label {BY_FOLDER}."
            )

    def _find_splits(self, top: _Folder) -> dict[Split, _Folder]:
        """Training first. Empty if the folders are classes, one of which may well be called "train"."""
        if splits := _splits_inside_classes(top):
            return splits
        named: dict[Split, list[str]] = {"train": [], "val": [], "test": []}
        for name in top.folders:
            if split := split_named(name):
                named[split].append(name)
        candidates = [top.folders[name] for names in named.values() for name in names]
        others = [folder for name, folder in top.folders.items() if not split_named(name)]
        inner = {name for folder in candidates for name in folder.folders}
        if not inner:  # train_images/ and test_images/ are splits without labels
            are_splits = not others and sum(map(bool, named.values())) > 1
        elif len(candidates) > 1 or not others:
            are_splits = True
        else:
            are_splits = len(others) == 1 < len(inner) or any(inner.intersection(other.folders) for other in others)
        if not are_splits:
            return {}
        return {split: top.folders[self._only(split, names)] for split, names in named.items() if names}

    def _only(self, split: Split, names: list[str]) -> str:
        plain = [name for name in names if name.strip().lower() in SPLIT_WORDS] or names
        if len(plain) > 1:
            raise InputError(
                f"{self._path}: {plain[0]} and {plain[1]} both look like the {split} split. Merge them, or move one."
            )
        return plain[0]


def _splits_inside_classes(top: _Folder) -> dict[Split, _Folder]:
    """For the layout cat/train/, cat/test/, dog/train/ and so on."""
    splits: dict[Split, _Folder] = {"train": _Folder(), "val": _Folder(), "test": _Folder()}
    for label, folder in top.folders.items():
        if not folder.folders or label.strip().lower() in SPLIT_WORDS:
            return {}
        for name, inner in folder.folders.items():
            split = SPLIT_WORDS.get(name.strip().lower())
            if split is None or inner.folders:
                return {}
            splits[split].folders[label].files += inner.files
    return {split: folder for split, folder in splits.items() if folder.folders}


def _without_parts(split: _Folder) -> _Folder:
    """For the layout fold1/cat/, fold1/dog/, fold2/cat/ and so on."""
    parts, joined = split.unwrapped().folders, _Folder()
    if not are_parts(parts):
        return split
    for part in parts.values():
        for label, folder in part.unwrapped().folders.items():
            joined.folders[label].files += folder.all_files()
    return joined if len(joined.folders) > 1 else split


def _classes(split: _Folder, known: Collection[str]) -> dict[str, list[str]]:
    """`known` are the training labels, whose spelling is taken where only the letter case differs."""
    spellings = defaultdict(list)
    for label in known:
        spellings[label.casefold()].append(label)
    classes: dict[str, list[str]] = defaultdict(list)
    for name, folder in split.unwrapped(known).folders.items():
        label = _label(name)
        alike = spellings[label.casefold()]
        classes[alike[0] if len(alike) == 1 else label] += folder.all_files()
    classes.pop(_NOISE, None)
    # Competitions ship their unlabelled files as test/test/ or test/images/.
    is_wrapper = len(classes) == 1 and known and next(iter(classes)) not in known
    return {} if is_wrapper else dict(classes)


def _label(name: str) -> str:
    # macOS spells accents in two characters, and a name need not be valid Unicode at all.
    printable = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", printable).strip() or name
