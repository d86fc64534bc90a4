"""Telling pictures from clips from other files, and saying why one does not decode. Needs no decoder."""

import re
from pathlib import Path
from typing import Literal

from fulltilt.data.files import visible_names

MediaKind = Literal["image", "audio"]

NOUNS: dict[MediaKind, str] = {"image": "pictures", "audio": "audio clips"}

# Formats that cannot be decoded are here too, so that their files are named as unreadable, with the fix.
_SUFFIXES: dict[str, MediaKind] = {
    **dict.fromkeys(["png", "jpg", "jpeg", "jpe", "jfif", "bmp", "tif", "tiff", "webp", "gif"], "image"),
    **dict.fromkeys(["pbm", "pgm", "ppm", "pnm", "avif", "heic", "heif"], "image"),
    **dict.fromkeys(["wav", "wave", "flac", "ogg", "oga", "opus", "mp3", "aif", "aiff", "aifc", "au", "caf"], "audio"),
    **dict.fromkeys(["m4a", "aac", "wma"], "audio"),
}
_SIGNATURES: dict[MediaKind, re.Pattern[bytes]] = {
    "image": re.compile(
        rb"\x89PNG|\xff\xd8\xff|BM....\0\0\0\0|II\*\0|MM\0\*|RIFF....WEBP|GIF8[79]a|....ftyphei", re.DOTALL
    ),
    "audio": re.compile(rb"(RIFF|RF64)....WAVE|fLaC|OggS|ID3[\2-\4]|\xff[\xfb\xf3\xe3]|FORM....AIF", re.DOTALL),
}
_CAUSES = {
    rb"\Z": "it is empty",
    rb"(\xef\xbb\xbf)?\s*<": "it is a web page or other markup, as a failed download leaves",
    rb"version https": "it is a Git LFS pointer; run `git lfs pull`",
    rb"....ftyp(hei|hev|mif)": "it is a HEIC picture that is cut off or damaged",
    rb"....ftyp(M4A|mp4|iso|3gp)|\x1aE\xdf\xa3": "it is an M4A, MP4 or WebM file; convert it to WAV or FLAC",
}


class UnreadableError(Exception):
    """A file does not decode. The message is the cause, as a phrase."""


def kind_by_ending(name: str) -> MediaKind | None:
    _, dot, suffix = name.rpartition(".")
    return _SUFFIXES.get(suffix.strip().lower()) if dot else None


def media_kind(folder: Path, name: str) -> MediaKind | None:
    """By the ending of the name in any letter case, or else by how the file starts."""
    if kind := kind_by_ending(name):
        return kind
    try:
        start = _start_of(folder / name)
    except OSError:
        return None
    return next((kind for kind, signature in _SIGNATURES.items() if signature.match(start)), None)


def files_by_kind(folder: Path) -> dict[MediaKind | None, list[str]]:
    found: dict[MediaKind | None, list[str]] = {"image": [], "audio": [], None: []}
    for name in visible_names(folder):
        found[media_kind(folder, name)].append(name)
    return found


def unreadable(path: Path, otherwise: str) -> UnreadableError:
    """The error for a file that a decoder refused, with a plainer cause if its first bytes show one."""
    try:
        start = _start_of(path)
    except OSError as error:
        return UnreadableError(str(error.strerror).lower())
    causes = (cause for pattern, cause in _CAUSES.items() if re.match(pattern, start, re.DOTALL))
    return UnreadableError(next(causes, otherwise))


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)
