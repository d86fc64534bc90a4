"""Copying an archive's files into a folder. Only plain files are made, so nothing can lead out of it."""

import errno
import lzma
import os
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from fulltilt.data.files import is_litter
from fulltilt.data.progress import progress
from fulltilt.errors import InputError, describe

MAX_BYTES = 100 << 30
MAX_FILES = 2_000_000
MAX_RATIO = 200  # of unpacked to packed size, once past _ANY_RATIO_BYTES

_ANY_RATIO_BYTES = 1 << 30
_MAX_DEPTH = 100
_ARCHIVE_NAME = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_TAR_COMPRESSIONS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_ZIPPED_DOCUMENTS = {"[Content_Types].xml", "mimetype"}
_ZIP_ENCRYPTED = 0x1
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    ValueError,
    OverflowError,
)
_FULL_DISK = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def is_archive(path: Path) -> bool:
    """By name or else by content, since browsers rename downloads. Workbooks and .npz files do not count."""
    if not path.is_file():
        return False
    if _ARCHIVE_NAME.search(path.name):
        return True
    with suppress(*_DAMAGE, NotImplementedError), path.open("rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
        if start.startswith(b"PK\3\4") and path.suffix.lower() != ".npz":
            names = zipfile.ZipFile(file).namelist()
            return _ZIPPED_DOCUMENTS.isdisjoint(names) and not all(name.endswith(".npy") for name in names)
        return (start.startswith(_TAR_COMPRESSIONS) or start[257:262] == b"ustar") and tarfile.is_tarfile(path)
    return False


def unpack(archive: Path, folder: Path) -> list[str]:
    """Returns the names of the links that were left out, as they lead to no file in the archive."""
    folder.mkdir()
    try:
        with archive.open("rb") as file, progress(f"unpacking {archive.name}", archive.stat().st_size) as advance_to:
            writer = _Writer(archive, folder, lambda: advance_to(file.tell()))
            is_zip = file.read(2) == b"PK" and zipfile.is_zipfile(file)
            file.seek(0)
            (_unzip if is_zip else _untar)(file, writer)
            return writer.resolve_links()
    except InputError:
        raise
    except NotImplementedError:
        raise InputError(f"{archive} uses a compression that Python lacks. Unpack it, and give the folder.") from None
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno in _FULL_DISK:
            raise
        raise InputError(
            f"{archive} cannot be unpacked: it is cut off, damaged or not a zip or tar archive ({describe(error)}). "
            "Download or copy it again."
        ) from None


class _Writer:
    def __init__(self, archive: Path, folder: Path, on_file: Callable[[], None]) -> None:
        self.archive, self._folder, self._on_file = archive, folder, on_file
        self._most_bytes = min(MAX_BYTES, max(_ANY_RATIO_BYTES, MAX_RATIO * archive.stat().st_size))
        self._bytes = self._files = 0
        self._links: list[tuple[str, str]] = []

    def expect(self, size: int, files: int = 1) -> None:
        """Refuses on the sizes that the archive declares. Neither library reads past them."""
        self._bytes += size
        self._files += files
        if self._bytes > self._most_bytes or self._files > MAX_FILES:
            raise InputError(
                f"{self.archive} unpacks to at least {self._bytes:,} bytes in {self._files:,} files. The limits are "
                f"{MAX_BYTES >> 30} GiB, {MAX_RATIO} times the archive's size and {MAX_FILES:,} files. "
                "If you trust it, unpack it yourself and give the folder."
            )

    def write(self, name: str, content: IO[bytes]) -> None:
        if target := self._target(name):
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)
        self._on_file()

    def link(self, name: str, target: str, symbolic: bool) -> None:
        if self._target(name):
            start = posixpath.dirname(name) if symbolic else ""
            self._links.append((name, posixpath.normpath(posixpath.join(start, target))))

    def resolve_links(self) -> list[str]:
        left_out = []
        for name, target in self._links:
            source = None if _leaves_folder(target) else self._target(target)
            if source is None or source == self._target(name) or not source.is_file():
                left_out.append(name)
                continue
            self.expect(source.stat().st_size, files=0)
            with source.open("rb") as content:
                self.write(name, content)
        return left_out

    def _target(self, name: str) -> Path | None:
        """None for litter."""
        if _leaves_folder(name):
            raise InputError(
                f"{self.archive} holds {name!r}, which would land outside the archive's folder. "
                "Pack it again with relative paths only."
            )
        parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        if len(parts) > _MAX_DEPTH:
            raise InputError(f"{self.archive} has folders nested over {_MAX_DEPTH} deep. Pack it again without them.")
        return self._folder.joinpath(*parts) if parts and not any(map(is_litter, parts)) else None


def _leaves_folder(name: str) -> bool:
    # Windows tools write backslashes, and there a colon in any part can name a drive.
    absolute = re.match(r"[/\\]|[A-Za-z]:[/\\]", name) or (os.name == "nt" and ":" in name)
    return bool(absolute) or ".." in re.split(r"[/\\]", name)


def _unzip(file: IO[bytes], writer: _Writer) -> None:
    try:
        archive = zipfile.ZipFile(file, metadata_encoding="utf-8")  # macOS writes UTF-8 without saying so
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(file, metadata_encoding="cp437")
    with archive:
        members = [member for member in archive.infolist() if member.file_size or member.filename[-1:] not in "/\\"]
        if any(b"PK\1\2" in member.comment for member in archive.infolist()):
            raise zipfile.BadZipFile("a wrong length in its list of files hides some of them")
        writer.expect(sum(member.file_size for member in members), len(members))
        for member in members:
            if member.flag_bits & _ZIP_ENCRYPTED:
                raise InputError(f"{writer.archive} needs a password. Unpack it, and give the folder.")
            with archive.open(member) as content:
                if stat.S_ISLNK(member.external_attr >> 16):
                    writer.link(member.filename, content.read(4096).decode(errors="replace"), symbolic=True)
                else:
                    writer.write(member.filename, content)


def _untar(file: IO[bytes], writer: _Writer) -> None:
    with tarfile.open(fileobj=file) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            writer.expect(member.size)
            if member.issym() or member.islnk():
                writer.link(member.name, member.linkname, symbolic=member.issym())
            elif member.isfile() and (content := archive.extractfile(member)):
                writer.write(member.name, content)
        # tarfile takes a cut-off or damaged header for the end. Reading on also checks a compressed stream's sum.
        stream = archive.fileobj
        if stream and (stream.tell() < archive.offset + tarfile.BLOCKSIZE or any(stream.read(1 << 20))):
            raise tarfile.ReadError("it does not end as a tar archive does")
