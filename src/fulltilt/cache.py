"""Decoded data and compiled kernels, built once and kept until their source changes or the room is needed.

An entry is built aside and renamed into place, so it is whole or absent. Every run that uses an entry holds a lock
named after it, and only entries that nobody holds are removed.
"""

import atexit
import functools
import hashlib
import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import BaseFileLock, FileLock, Timeout

from fulltilt.errors import FulltiltError, InputError

logger = logging.getLogger(__name__)

VERSION = 2  # raise it whenever the same files would give other contents
DEFAULT_GIB = 10
MOST_ENTRIES = 1000

_RECORD = "size"  # holds the entry's bytes, and is touched at each use
_ENTRIES = "[0-9a-f]" * 32 + "-" + "[0-9a-f]" * 32 + "*"
_MOST_HELD = 64
_held: dict[str, BaseFileLock] = {}  # a lock is released when it is dropped


def cache_folder() -> Path:
    with suppress(OSError, RuntimeError):
        chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))  # which platformdirs ignores on Windows
        root = (
            chosen / "fulltilt" if chosen.is_absolute() else platformdirs.user_cache_path("fulltilt", appauthor=False)
        )
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # ensure_exists refuses a folder under another user's
        if os.access(root, os.W_OK):
            return root
    return _temporary_folder()


@functools.cache
def _temporary_folder() -> Path:
    logger.warning("The cache folder cannot be written, so nothing is kept. Set XDG_CACHE_HOME to another folder.")
    atexit.register(shutil.rmtree, root := tempfile.mkdtemp(prefix="fulltilt-"), ignore_errors=True)
    return Path(root)


def cached(source: str, state: Iterable[str], build: Callable[[Path], object], shelf: str = "") -> Path:
    """The folder that `build` filled for this source in this state. It replaces that of any earlier state.

    A shelf has limits of its own, and a run holds only the latest entry that it took from there.
    """
    root, key = cache_folder() / shelf, _digest([source])
    entry = root / f"{key}-{_digest(state, str(VERSION))}"
    partial = _partial_beside(entry)
    with _in_use(entry.name):
        _held.pop(shelf or key, None)
        _held[shelf or key] = _kept_while_building = take_lock(cache_folder() / "locks" / partial.name)
        if len(_held) > _MOST_HELD:
            del _held[next(iter(_held))]
    try:
        os.utime(entry / _RECORD)
    except OSError:
        _prune(root, outdated=key)
        _build(entry, partial, build)
        _prune(root, outdated=key)
    return entry / "contents"


def compiled_file(key: Iterable[str], build: Callable[[Path], object]) -> Path:
    """The file that `build` wrote for this key, which names all that affects it. A damaged one is built again."""

    def fill(folder: Path) -> None:
        build(folder / "compiled")
        (folder / hashlib.sha256((folder / "compiled").read_bytes()).hexdigest()).touch()

    find = functools.partial(cached, ascii(list(key)), [], fill, shelf="kernels")
    file = find() / "compiled"
    if not (file.is_file() and file.with_name(hashlib.sha256(file.read_bytes()).hexdigest()).exists()):
        discard(file.parent)
        find()
    return file


def discard(contents: Path) -> None:
    """Forget a folder that `cached` gave. Renamed first, so that an interruption does not leave half an entry."""
    with suppress(OSError):  # another run may have been first
        shutil.rmtree(contents.parent.rename(_partial_beside(contents.parent)), ignore_errors=True)


def file_state(path: str | Path) -> str:
    """Changes whenever the file does. The change time gives away a replacement that kept the size and the date."""
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path costs more than the call)
    except OSError:
        return "missing"
    changed = status.st_ino if os.name == "nt" else status.st_ctime_ns  # on Windows that is the time of creation
    return f"{status.st_size} {status.st_mtime_ns} {changed}"


def _digest(parts: Iterable[str], salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for part in parts:
        digest.update(os.fsencode(part) + b"\0")
    return digest.hexdigest()[:32]


def _build(entry: Path, partial: Path, build: Callable[[Path], object]) -> None:
    try:
        (partial / "contents").mkdir(parents=True)
        build(partial / "contents")
        size = sum(Path(folder, name).stat().st_size for folder, _, names in os.walk(partial) for name in names)
        (partial / _RECORD).write_text(str(size))
        if entry.exists() and not (entry / _RECORD).exists():  # half deleted by hand
            discard(entry / "contents")
        partial.rename(entry)
    except OSError as error:
        if not (entry / _RECORD).exists():  # otherwise another run finished the same entry first
            raise FulltiltError(
                f"The cache in {entry.parent} cannot be written: {error.strerror}. "
                "Make room there, or set XDG_CACHE_HOME to a folder on another disk."
            ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _partial_beside(entry: Path) -> Path:
    return entry.with_suffix(f".{uuid.uuid4().hex[:12]}")


def _prune(root: Path, outdated: str) -> None:
    """Remove what killed runs left, earlier states of one source, and the least recently used past the limits."""
    setting = os.environ.get("FULLTILT_CACHE_GIB") or str(DEFAULT_GIB)
    try:
        room = int(float(setting) * 2**30)
    except (ValueError, OverflowError):
        raise InputError(f"FULLTILT_CACHE_GIB is {setting!r}. Set it to a number, such as {DEFAULT_GIB}.") from None
    with _in_use() as in_use:
        entries = []
        for entry in root.glob(_ENTRIES):
            with suppress(OSError, ValueError):  # another run may be removing it
                if not entry.suffix:
                    used, size = (entry / _RECORD).stat().st_mtime_ns, int((entry / _RECORD).read_bytes())
                    entries.append((not entry.name.startswith(outdated), used, size, entry))
                elif entry.name not in in_use and time.time() - entry.stat().st_mtime > 60:  # in case locks fail
                    shutil.rmtree(entry)
        room, count = room - sum(size for _, _, size, _ in entries), len(entries)
        for is_wanted, _, size, entry in sorted(entries):
            if entry.name not in in_use and (not is_wanted or room < 0 or count > MOST_ENTRIES):
                discard(entry / "contents")
                room, count = room + size, count - 1


@contextmanager
def _in_use(name: str = _ENTRIES) -> Iterator[set[str]]:
    """The entries that some run holds, and their partial folders. No other run takes or removes one meanwhile."""
    turn = take_lock(cache_folder() / "locks" / "turn", timeout=-1)
    held = [Path(lock.lock_file) for lock in _held.values()]  # our own count even where locks fail
    try:
        for file in (cache_folder() / "locks").glob(f"{name}.*"):
            try:
                take_lock(file).release()
            except Timeout:
                held.append(file)
            else:
                with suppress(OSError):
                    file.unlink()
        yield {file.stem for file in held} | {file.name for file in held}
    finally:
        turn.release()


def take_lock(file: Path, timeout: float = 0) -> BaseFileLock:
    """Raises Timeout if it is taken. It ends with the process, and forked children do not keep it."""
    lock = FileLock(file, thread_local=False, fallback_to_soft=False)  # a soft lock can outlive a killed run
    try:
        lock.acquire(timeout)
    except Timeout:
        raise
    except OSError:  # some network file systems have no locks
        pass
    return lock
