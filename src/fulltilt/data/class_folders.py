"""Which class and split each file belongs to, going by the folders that it lies in."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fulltilt.data.archives import shown
from fulltilt.data.files import SPLIT_WORDS, Split, is_run, split_named, subfolders
from fulltilt.data.samples import BY_FOLDER, MAX_CLASSES, Array
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

Classes = dict[str, list[str]]  # the files of each label, relative to the data set's folder

_MOST_NAMED = 5
_PART = re.compile(r"((?:.*[\W_\d])?(?:fold|part|batch|chunk|shard|split|subset|volume|images))[\W_]?\d+")
_NUMBERED = re.compile(r"(.*[^\W\d_])[\W_]*\d+\)?")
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


def flattened(classes: Classes) -> tuple[list[str], Array]:
    """Every file, and the label of each."""
    names = [name for files in classes.values() for name in files]
    return names, np.repeat(list(classes), list(map(len, classes.values())))


def are_parts(names: Collection[str]) -> bool:
    """Whether folders such as fold1 and fold2 only divide a data set."""
    matches = [_PART.fullmatch(name.strip().casefold()) for name in names]
    return len(matches) > 1 and all(matches) and len({match[1] for match in matches if match}) == 1


def _trials_among(labels: Collection[str]) -> dict[str, list[str]]:
    """By name, folders such as walk_1, walk_2, run_3 and run_4, if most are so. One name alone numbers its classes."""
    by_name = defaultdict(list)
    for label in labels:
        if match := _NUMBERED.fullmatch(label):
            by_name[match[1].casefold()].append(label)
    trials = {name: alike for name, alike in by_name.items() if len(alike) > 1}
    return trials if len(trials) > 1 and sum(map(len, trials.values())) > len(labels) / 2 else {}


class ClassFolders:
    """The files of one kind below a folder. `noun` is their plural, and `others` are the files of no use."""

    def __init__(self, path: Path, noun: str, names: list[str], others: list[str]) -> None:
        self.path, self._noun, self._others = path, noun, others
        self._root = _Folder()
        for name in names:
            folder = self._root
            for part in name.split("/")[:-1]:
                folder = folder.folders[part]
            folder.files.append(name)
        self._splits = self._find_splits(self._root.unwrapped())

    def class_of_each(self) -> dict[str, str]:
        splits = self._classes_by_split().values()
        return {file: label for classes in splits for label, files in classes.items() for file in files}

    def _classes_by_split(self) -> dict[Split, Classes]:
        splits: dict[Split, Classes] = {}
        for split, folder in (self._splits or {"train": self._root}).items():
            if classes := _classes(_without_parts(folder), splits.get("train", {})):
                splits[split] = classes
        return splits

    def labelled(self, are_classes: bool = False) -> dict[Split, Classes]:
        """The splits that have classes. Says which files belong to none. With `are_classes`, even fold1 is one."""
        if not (splits := self._classes_by_split()):
            raise InputError(
                f"{self.path} has {self._noun} but no class folders, so they have no labels. Put them in a folder for "
                f"each class, as in {self.path}/cat/ and {self.path}/dog/, or add a table of their names and labels."
            )
        labels = next(iter(splits.values()))
        if not are_classes and are_parts(labels):
            raise InputError(
                f"{self.path}: the folders {', '.join(list(labels)[:3])} look like parts of a data set, and not like "
                "its classes. Add a table of the files' names and labels or, if they are classes, give "
                f"--label {BY_FOLDER}."
            )
        if not are_classes and (trials := _trials_among(labels)):
            (name, some), (_, more), *_ = trials.items()
            raise InputError(
                f"{self.path}: the folders {', '.join(some[:2] + more[:2])} may be numbered trials of a few classes. "
                f"If so, move them into a folder for each class, as in {name}/{some[0]}/. If each is a class of its "
                f"own, give --label {BY_FOLDER}."
            )
        if (count := max(map(len, splits.values()))) > MAX_CLASSES:
            raise InputError(
                f"{self.path} has {count:,} class folders, over the limit of {MAX_CLASSES:,}. "
                "Check that each folder is a class, not a sample."
            )
        self._report_unused(name for classes in splits.values() for names in classes.values() for name in names)
        bare = list(self._bare_folders(self._root, ""))
        if runs := [name for name in bare if is_run(self.path / name)]:
            logger.info("%s: skipped run folders: %s.", shown(self.path), ", ".join(runs))
        self._report([name for name in bare if name not in runs], f"with no {self._noun}", "folders")
        return splits

    def _bare_folders(self, folder: _Folder, prefix: str) -> Iterator[str]:
        """Those without a file of this kind, beside others that have some: most likely classes left empty."""
        if folder.folders:
            for name in subfolders(self.path / prefix):
                if name in folder.folders:
                    yield from self._bare_folders(folder.folders[name], f"{prefix}{name}/")
                else:
                    yield f"{prefix}{name}/"

    def to_predict(self, tested: Iterable[str] = ()) -> list[str]:
        """The test split if there is one, and otherwise every file. `tested` are those that a list puts in it."""
        self._report(self._others, f"that are not {self._noun}")
        test = set(tested)
        if "test" in self._splits and len(self._splits) > 1:
            test.update(self._splits["test"].all_files())
        if test:
            logger.info("%s has splits, so its test split is used.", shown(self.path))
        return sorted(test or self._root.all_files())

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
                f"{self.path}: {plain[0]} and {plain[1]} both look like the {split} split. Merge them, or move one."
            )
        return plain[0]

    def _report_unused(self, used: Iterable[str]) -> None:
        self._report(self._others, f"that are not {self._noun}")
        self._report(sorted(set(self._root.all_files()).difference(used)), "outside the class folders")

    def _report(self, names: list[str], reason: str, what: str = "files") -> None:
        if names:
            more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            logger.warning(
                "%s: left out %s %s: %s%s.", shown(self.path), what, reason, ", ".join(names[:_MOST_NAMED]), more
            )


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


def _classes(split: _Folder, known: Collection[str]) -> Classes:
    """`known` are the training labels, whose spelling is taken where only the letter case differs."""
    spellings = defaultdict(list)
    for label in known:
        spellings[label.casefold()].append(label)
    classes: Classes = defaultdict(list)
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
