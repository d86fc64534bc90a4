"""Folders of derived data, built once and kept until their source changes or the room is needed.

An entry is built aside and renamed into place, so it is whole or absent. A run holds a shared lock on the entries
that it uses, and only entries that nobody holds are removed.
"""

import atexit
import hashlib
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from fulltilt.cache_folder import cache_folder
from fulltilt.errors import FulltiltError, InputError

VERSION = 1  # raise it whenever the same files would give other contents
DEFAULT_GIB = 10

_RECORD = "size"  # holds the entry's bytes, carries its lock, and is touched at each use
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}(\.partial)?")
_MOST_HELD = 64
_SECONDS_TO_LOCK = 60
_held: dict[str, BinaryIO] = {}


def cached(source: str, state: Iterable[str], build: Callable[[Path], None]) -> Path:
    """The folder that `build` filled for this source in this state. It replaces that of any earlier state."""
    root, key = cache_folder(), _digest([source])
    entry = root / f"{key}-{_digest(state, str(VERSION))}"
    if not _hold(key, entry):
        limit = _limit()
        _prune(root, limit, outdated=key)
        try:
            _build(key, entry, build)
        except OSError as error:
            raise FulltiltError(
                f"The cache in {root} cannot be written: {error.strerror}. "
                "Make room there, or set XDG_CACHE_HOME to a folder on another disk."
            ) from None
        _prune(root, limit, outdated=key)
    return entry / "contents"


def discard(contents: Path) -> None:
    """Forget a folder that `cached` gave and that turned out to be damaged."""
    _remove(contents.parent)


def file_state(path: str | Path) -> str:
    """Changes whenever the file does. The change time gives away a replacement that kept the size and the date."""
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path costs more than the call)
    except OSError:
        return "missing"
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(parts: Iterable[str], salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for part in parts:
        digest.update(os.fsencode(part) + b"\0")
    return digest.hexdigest()[:32]


def _limit() -> int:
    setting = os.environ.get("FULLTILT_CACHE_GIB") or str(DEFAULT_GIB)
    try:
        return int(float(setting) * 2**30)
    except (ValueError, OverflowError):
        raise InputError(f"FULLTILT_CACHE_GIB is {setting!r}. Set it to a number, such as {DEFAULT_GIB}.") from None


def _build(key: str, entry: Path, build: Callable[[Path], None]) -> None:
    partial = _partial_beside(entry)
    try:
        (partial / "contents").mkdir(parents=True)
        with (partial / _RECORD).open("w+b") as record:
            _lock(record, exclusive=False)
            build(partial / "contents")
            size = sum(Path(folder, name).stat().st_size for folder, _, names in os.walk(partial) for name in names)
            record.write(b"%d" % size)
        if entry.exists() and not (entry / _RECORD).exists():  # half deleted by hand
            _remove(entry)
        try:
            partial.rename(entry)
        except OSError:
            if not entry.exists():  # otherwise another run finished the same entry first
                raise
        _hold(key, entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _hold(key: str, entry: Path) -> bool:
    """Whether the entry exists. If so it is safe from other runs, in place of the one held for the same source."""
    if earlier := _held.pop(key, None) or (len(_held) >= _MOST_HELD and _held.pop(next(iter(_held)))):
        earlier.close()
    try:
        _held[key] = (entry / _RECORD).open("r+b")
        _lock(_held[key], exclusive=False)
        os.utime(entry / _RECORD)  # fails if it was removed while we waited for the lock
    except OSError:
        return False
    return True


def _lock(record: BinaryIO, exclusive: bool) -> None:
    """Raises BlockingIOError if an exclusive lock is taken. Windows needs none, as an open file pins its folder."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
        except BlockingIOError:
            raise
        except OSError:  # some network file systems have no locks
            return


def _prune(root: Path, limit: int, outdated: str) -> None:
    """Remove what killed runs left, earlier states of one source, and the least recently used past the limit."""
    entries = []
    for entry in root.iterdir():
        with suppress(OSError, ValueError):  # another run may be removing it
            if not _ENTRY_NAME.fullmatch(entry.name):
                continue
            if not entry.suffix:
                entries.append(((entry / _RECORD).stat().st_mtime_ns, int((entry / _RECORD).read_bytes()), entry))
            elif time.time() - entry.stat().st_mtime > _SECONDS_TO_LOCK:
                _remove_unless_held(entry)
    total = sum(size for _, size, _ in entries)
    for _, size, entry in sorted(entries, key=lambda found: (not found[2].name.startswith(outdated), found[0])):
        if (total > limit or entry.name.startswith(outdated)) and _remove_unless_held(entry):
            total -= size


def _remove_unless_held(entry: Path) -> bool:
    try:
        with (entry / _RECORD).open("a+b") as record:
            _lock(record, exclusive=True)
            if sys.platform == "win32":
                record.close()
            _remove(entry)
    except OSError:
        return False
    return True


def _remove(entry: Path) -> None:
    # Renamed first, so that an interrupted removal does not leave half an entry.
    with suppress(FileNotFoundError):
        shutil.rmtree(entry.rename(_partial_beside(entry)), ignore_errors=True)


def _partial_beside(entry: Path) -> Path:
    return entry.with_name(f"{entry.name[:32]}-{uuid.uuid4().hex}.partial")


@atexit.register
def release() -> None:
    """Let go of every entry, so that it may be removed."""
    while _held:
        _held.popitem()[1].close()
