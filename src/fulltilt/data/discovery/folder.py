"""The files below a folder, listed once, and an account of them: each is used, or has a reason why not."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from fulltilt.data.cells import listed
from fulltilt.data.discovery.names import has_ucr_name
from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.endings import ending_of, form_by_ending, kind_by_content
from fulltilt.data.formats.recordings import has_only_annotations
from fulltilt.errors import InputError

logger = logging.getLogger(__name__)

_LITTER = {"$recycle.bin", "@eadir", "__macosx", "__pycache__", "lost+found", "system volume information"}
_LITTER |= {"desktop.ini", "ehthumbs.db", "icon\r", "thumbs.db"}


class Folder:
    """Names are from the folder, with "/", which takes far less time and memory than paths."""

    def __init__(self, path: Path, names: Iterable[str] | None = None, most: int | None = None) -> None:
        """It looks at the first `most` files at every depth, in the order of their names, or else at `names`."""
        self.path = path
        self._reasons: dict[str, str | None] = {}  # None for a file that is used
        self.names = list(islice(self._walk() if names is None else names, most))
        self._by_form: dict[str | None, list[str]] = defaultdict(list)
        records = {name[:-4] for name in self.names if name.lower().endswith(".hea")}
        for name in self.names:
            is_of_a_record = records and name.rpartition(".")[0] in records and ending_of(name) != "hea"
            if is_of_a_record or (name[-4:].lower() == ".edf" and has_only_annotations(path / name)):
                self._reasons[name] = None  # it is read along with its recording
            else:
                self._by_form[form_by_ending(name) or form_without_ending(path / name)].append(name)

    def of_form(self, *forms: str | None) -> list[str]:
        return [name for form in forms for name in self._by_form[form]]

    def use(self, names: Iterable[str]) -> None:
        self._reasons |= dict.fromkeys(names)

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        """The reason completes "left out 3", as "files that no list names" does. The first one given counts."""
        self._reasons = dict.fromkeys(names, reason) | self._reasons

    def report(self) -> None:
        self.leave_out(self.names, "other files")
        by_reason = defaultdict(list)
        for name, reason in self._reasons.items():
            if reason:
                by_reason[reason].append(name)
        for reason, names in by_reason.items():
            logger.warning(f"{shown(self.path)}: left out {len(names):,} {reason}: {listed(sorted(names), 5)}.")

    def _walk(self) -> Iterator[str]:
        real = Path(os.path.realpath(self.path))
        # Each level keeps the folders above it, so that a link back to one of them is not followed.
        levels = [("", iter(entries_of(self.path)), {real, *real.parents})]
        while levels:
            prefix, entries, above = levels[-1]
            for name, is_folder in entries:
                if not is_folder:
                    yield prefix + name
                elif (real := Path(os.path.realpath(self.path / prefix / name))) not in above:
                    levels.append((f"{prefix}{name}/", iter(self._entries_below(f"{prefix}{name}/")), above | {real}))
                    break
            else:
                levels.pop()

    def _entries_below(self, name: str) -> list[tuple[str, bool]]:
        try:
            entries = entries_of(self.path / name)
            reason = "run folders" if {("run.json", False), ("curves.png", False)} <= set(entries) else None
        except InputError:
            entries, reason = [], "folders that cannot be read"
        if reason or not entries:
            self._reasons[name] = reason or "empty folders"
        return [] if reason else entries


def form_without_ending(path: Path) -> str | None:
    return kind_by_content(path) or ("table" if has_ucr_name(path.name) and not ending_of(path.name) else None)


def entries_of(folder: Path) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder's. Hidden entries and what operating systems leave behind are skipped."""
    try:
        with os.scandir(folder) as entries:
            found = [(entry.name, _is_folder(entry)) for entry in entries if not _is_litter(entry.name.lower())]
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}. Check the path and its permissions.") from None
    return sorted((name, is_folder) for name, is_folder in found if is_folder is not None)


def _is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _LITTER or name.endswith("zone.identifier")


def _is_folder(entry: os.DirEntry[str]) -> bool | None:
    """None for a pipe or a device, on which a reader would hang. A broken link counts as a file, and so is reported."""
    try:
        if entry.is_dir() or entry.is_file():
            return entry.is_dir()
        entry.stat()
    except OSError:
        return False
    return None
