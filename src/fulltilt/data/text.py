"""A text file, gzipped or not, a piece at a time and in whatever encoding it was saved."""

import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import IO, Any, AnyStr, Self

import numpy as np

from fulltilt.data.progress import progress
from fulltilt.errors import InputError, describe
from fulltilt.text_encodings import detect_encoding

logger = logging.getLogger(__name__)

MAX_TEXT_BYTES = 4 << 30

_PIECE = 1 << 20
_SAMPLE = 1 << 16
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook. Give it its own ending, .zip or .xlsx.",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook. Save it as .xlsx or CSV.",
    b"<!doctype html": "a web page, as a failed download leaves. Download it again.",
    b"<html": "a web page, as a failed download leaves. Download it again.",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`.",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_WORD = re.compile(r'[^\s\d,;|".-]{1,30}')


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    start: str = ""  # the first lines

    @classmethod
    def open(cls, path: Path, given: str | None = None, usual: str | None = None) -> Self:
        """The `usual` encoding is that of an earlier file. It holds for one that is not Unicode either."""
        with _opened(path) as (_, stream):
            first = stream.read(_PIECE) + stream.readline(_PIECE)
            for signature, diagnosis in _OTHER_FORMATS.items():
                if first[:100].lstrip().lower().startswith(signature.lower()):
                    raise InputError(f"{path} is not a table or a signal file: it is {diagnosis}")
            sample, is_telling = first, given or b"\0" in first or not first.isascii()
            while not is_telling and (piece := stream.read(_PIECE // 4)):
                _check_size(path, stream.tell())
                if is_telling := bool(np.frombuffer(piece, np.uint8).max() > 127):  # far quicker than isascii
                    sample = piece + stream.readline(_PIECE)
        encoding = given or detect_encoding(sample).removesuffix("-sig")
        is_guess = not given and not encoding.startswith("utf")
        if is_guess and usual and not usual.lower().startswith("utf"):
            encoding = usual
        try:
            text = sample.decode(encoding, "replace").rstrip("\0")
        except LookupError:
            raise InputError(f"--encoding {encoding} is unknown. Give a name such as utf-8 or shift_jis.") from None
        if len(_CONTROL.findall(text[:_SAMPLE])) > max(2, len(text[:_SAMPLE]) // 50):
            raise InputError(f"{path} holds binary data, not text. Check that it is the right file.")
        if is_guess:
            words = ", ".join(list(dict.fromkeys(filterfalse(str.isascii, _WORD.findall(text))))[:3])
            logger.info(f"{path.name}: read as {encoding}, which gives {words}. If that is wrong, give --encoding.")
        if not (start := next(cls(path, encoding).pieces(), "")).strip():
            raise InputError(f"{path} is empty. Export or copy it again.")
        return cls(path, encoding, start)

    def pieces(self, characters: int = _PIECE) -> Iterator[str]:
        """Whole lines, with \\n for every line end."""
        path = self.path
        try:
            with _opened(path) as (file, stream), progress(f"reading {path.name}", path.stat().st_size) as advance_to:
                text = io.TextIOWrapper(stream, self.encoding)
                for piece in _whole_lines(path, text, characters):
                    # Joined files have a byte-order mark in the middle, and DOS ends a file with Ctrl-Z.
                    yield without(piece, "\ufeff\0").rstrip("\x1a")
                    advance_to(file.tell())
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {self.encoding} text ({describe(error)}). Save it as UTF-8, or train with the right "
                "--encoding."
            ) from None


def read_text(path: Path, encoding: str | None = None, usual: str | None = None) -> tuple[str, str]:
    """All the text, and its encoding."""
    file = TextFile.open(path, encoding, usual)
    return "".join(file.pieces()), file.encoding


def without(text: str, characters: str) -> str:
    for character in characters:
        if character in text:  # many times quicker than replacing nothing
            text = text.replace(character, "")
    return text


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], Any]]:
    """The file, and its unpacked content."""
    try:
        with path.open("rb") as file:
            _check_size(path, path.stat().st_size)
            yield file, gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Download or copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def _whole_lines(path: Path, stream: IO[AnyStr], size: int) -> Iterator[AnyStr]:
    total = 0
    while piece := stream.read(size) + stream.readline(MAX_TEXT_BYTES):
        _check_size(path, total := total + len(piece))
        yield piece


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(f"{path} holds more than the limit of {MAX_TEXT_BYTES >> 30} GiB of text. Use a part of it.")
