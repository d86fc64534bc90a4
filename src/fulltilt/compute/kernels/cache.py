"""Compiled kernels, kept on disk."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from fulltilt.cache_folder import cache_folder
from fulltilt.errors import FulltiltError

MOST_FILES = 1000
_DIGEST_BYTES = 32


def compiled_file(key: Iterable[str], build: Callable[[Path], None]) -> Path:
    """The file that `build` wrote for this key, which names all that affects it. A damaged one is built again.

    It ends in a checksum, which a loader of shared libraries ignores.
    """
    folder = cache_folder() / "kernels-1"
    file = folder / hashlib.sha256(repr(list(key)).encode()).hexdigest()
    with suppress(OSError):
        whole = file.read_bytes()
        if hashlib.sha256(whole[:-_DIGEST_BYTES]).digest() == whole[-_DIGEST_BYTES:]:
            file.touch()
            return file
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            build(partial := Path(scratch, "compiled"))
            with partial.open("r+b") as opened:
                opened.write(hashlib.sha256(opened.read()).digest())
            partial.replace(file)
    except OSError as error:
        raise FulltiltError(
            f"The kernel cannot be compiled in {folder}: {error.strerror}. "
            "Make room there, or set XDG_CACHE_HOME to a folder on another disk."
        ) from error
    _prune(folder)
    return file


def compiled_bytes(key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    def write(file: Path) -> None:
        file.write_bytes(build())

    return compiled_file(key, write).read_bytes()[:-_DIGEST_BYTES]


def _prune(folder: Path) -> None:
    with suppress(OSError):  # another process may be doing the same
        for file in sorted(filter(Path.is_file, folder.iterdir()), key=os.path.getmtime)[:-MOST_FILES]:
            file.unlink()
