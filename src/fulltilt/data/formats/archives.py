"""Zip and tar archives as folders: unpacked once into the cache, and still called by their own name."""

import errno
import io
import json
import logging
import lzma
import os
import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from fulltilt.cache import cached, file_state
from fulltilt.errors import InputError, describe
from fulltilt.progress import progress

logger = logging.getLogger(__name__)

MAX_BYTES = 100 << 30
MAX_FILES = 2_000_000
MAX_RATIO = 200  # of unpacked to packed size, once past _ANY_RATIO_BYTES
_ANY_RATIO_BYTES = 1 << 30
_MAX_DEPTH = 100
_ARCHIVE_NAME = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_TAR_COMPRESSIONS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_ZIPPED_DOCUMENTS = {"[Content_Types].xml", "mimetype"}
_DAMAGE = zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError, OverflowError

_archive_of: dict[str, str] = {}


class _Member(NamedTuple):
    name: str
    size: int  # as declared. Neither library reads past it
    open: Callable[[], IO[bytes] | None]
    link: str | None = None  # its target, from the top of the archive


def unpacked(path: Path) -> Path:
    """The folder that holds an archive's files. Any other path is returned as it is."""
    if not _is_archive(path):
        return path

    def build(entry: Path) -> None:
        (entry / "links.json").write_text(json.dumps(unpack(path, entry / "files")))

    folder = cached(f"archive {path.resolve()}", [file_state(path)], build) / "files"
    if str(folder) not in _archive_of and (links := json.loads(folder.with_name("links.json").read_text())):
        logger.warning("%s: links that lead to no file in the archive are left out: %s", path, ", ".join(links))
    _archive_of[str(folder)] = str(path)
    return folder


def shown(name: str | os.PathLike[str]) -> str:
    """A path or a message, with each unpacked folder in it replaced by its archive: photos.zip/cat/1.jpg."""
    text = os.fspath(name)
    for folder, archive in _archive_of.items():
        text = text.replace(folder, archive)
    return text


def unpack(archive: Path, folder: Path) -> list[str]:
    """Makes only plain files, so that nothing can lead out of the folder. Returns the links that lead to no file."""
    folder.mkdir()
    most_bytes = min(MAX_BYTES, max(_ANY_RATIO_BYTES, MAX_RATIO * archive.stat().st_size))
    size = files = 0
    broken = list[str]()
    try:
        with archive.open("rb") as file, progress(f"unpacking {archive.name}", archive.stat().st_size) as advance_to:
            for member in _with_links_as_copies(archive, folder, _members(archive, file), broken):
                if (size := size + member.size) > most_bytes or (files := files + 1) > MAX_FILES:
                    raise InputError(
                        f"{archive} unpacks to more than a limit: {MAX_BYTES >> 30} GiB, {MAX_RATIO} times the "
                        f"archive's size, or {MAX_FILES:,} files. If you trust it, unpack it and give the folder."
                    )
                if (target := _place_of(archive, folder, member.name)) != folder and (content := member.open()):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with content, target.open("wb") as copy:
                        shutil.copyfileobj(content, copy)
                advance_to(file.tell())
    except NotImplementedError:
        raise InputError(f"{archive} uses a compression that Python lacks. Unpack it, and give the folder.") from None
    except _DAMAGE as error:
        if isinstance(error, InputError) or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"{archive} cannot be unpacked: it is cut off, damaged or not a zip or tar archive ({describe(error)}). "
            "Download or copy it again."
        ) from None
    return broken


def _is_archive(path: Path) -> bool:
    """By name or else by content, since browsers rename downloads. Workbooks and .npz files do not count."""
    if not path.is_file() or _ARCHIVE_NAME.search(path.name):
        return path.is_file()
    with suppress(*_DAMAGE, NotImplementedError), path.open("rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
        if start.startswith(b"PK\3\4") and path.suffix.lower() != ".npz":
            names = zipfile.ZipFile(file).namelist()
            return _ZIPPED_DOCUMENTS.isdisjoint(names) and not all(name.endswith(".npy") for name in names)
        return (start.startswith(_TAR_COMPRESSIONS) or start[257:262] == b"ustar") and tarfile.is_tarfile(path)
    return False


def _place_of(archive: Path, folder: Path, name: str) -> Path:
    if _leaves_folder(name):
        raise InputError(
            f"{archive} holds {name!r}, which would land outside the archive's folder. "
            "Pack it again with relative paths only."
        )
    if len(parts := re.split(r"[/\\]", name)) > _MAX_DEPTH:
        raise InputError(f"{archive} has folders nested over {_MAX_DEPTH} deep. Pack it again without them.")
    return folder.joinpath(*parts)


def _leaves_folder(name: str) -> bool:
    # Windows tools write backslashes, and there a colon in any part can name a drive.
    absolute = re.match(r"[/\\]|[A-Za-z]:[/\\]", name) or (os.name == "nt" and ":" in name)
    return bool(absolute) or ".." in re.split(r"[/\\]", name)


def _with_links_as_copies(
    archive: Path, folder: Path, members: Iterator[_Member], broken: list[str]
) -> Iterator[_Member]:
    links = []
    for member in members:
        if member.link is None:
            yield member
        else:
            links.append((member.name, posixpath.normpath(member.link)))
    for name, target in links:
        source = folder if _leaves_folder(target) else _place_of(archive, folder, target)
        if source.is_file() and source != _place_of(archive, folder, name):
            yield _Member(name, source.stat().st_size, partial(io.FileIO, source))
        else:
            broken.append(name)


def _members(archive: Path, file: IO[bytes]) -> Iterator[_Member]:
    is_zip = file.read(2) == b"PK" and zipfile.is_zipfile(file)
    file.seek(0)
    return _zip_members(archive, file) if is_zip else _tar_members(file)


def _zip_members(path: Path, file: IO[bytes]) -> Iterator[_Member]:
    try:
        archive = zipfile.ZipFile(file, metadata_encoding="utf-8")  # macOS writes UTF-8 without saying so
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(file)
    if any(b"PK\1\2" in member.comment for member in archive.infolist()):
        raise zipfile.BadZipFile("a wrong length in its list of files hides some of them")
    members = [member for member in archive.infolist() if member.file_size or member.filename[-1:] not in "/\\"]
    # A zip archive declares all its sizes at once, so one that is too large is refused before anything is written.
    yield _Member("", sum(member.file_size for member in members), lambda: None)
    for member in members:
        if member.flag_bits & 1:
            raise InputError(f"{path} needs a password. Unpack it, and give the folder.")
        is_link = stat.S_ISLNK(member.external_attr >> 16) and member.file_size < 4096
        target = is_link and posixpath.join(posixpath.dirname(member.filename), os.fsdecode(archive.read(member)))
        yield _Member(member.filename, 0, partial(archive.open, member), target or None)


def _tar_members(file: IO[bytes]) -> Iterator[_Member]:
    with tarfile.open(fileobj=file) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            start = posixpath.dirname(member.name) if member.issym() else ""
            target = posixpath.join(start, member.linkname) if member.issym() or member.islnk() else None
            yield _Member(member.name, member.size, partial(archive.extractfile, member), target)
        # tarfile takes a cut-off or damaged header for the end. Reading on also checks a compressed stream's sum.
        stream = archive.fileobj
        if stream and (stream.tell() < archive.offset + tarfile.BLOCKSIZE or any(stream.read(1 << 20))):
            raise tarfile.ReadError("it does not end as a tar archive does")
