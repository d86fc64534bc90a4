"""A text file, gzipped or not, in whatever encoding it was saved."""

import gzip
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from itertools import filterfalse
from mmap import ACCESS_READ, mmap
from pathlib import Path

import numpy as np

from fulltilt.data.formats.endings import other_content
from fulltilt.errors import InputError
from fulltilt.text_encodings import detect_encoding

logger = logging.getLogger(__name__)

Text = bytes | mmap  # a large file is not copied

MAX_TEXT_BYTES = 4 << 30
_PIECE = 1 << 24
_END = b"\x1a"  # with which DOS ends a file
_WORD = re.compile(r'[^\s\d,;|".-]{1,30}')


def read_utf8(path: Path, given: str | None = None, usual: str | None = None) -> tuple[Text, str]:
    """The text as UTF-8, and its own encoding. The `usual` one, of an earlier file, holds where neither is Unicode."""
    content, encoding = _read_bytes(path), given or "utf-8"
    if cause := other_content(content[:64]):
        raise InputError(f"{path} cannot be read as text: {cause}. Export or download it again.")
    if given or np.frombuffer(content, np.int8).min() <= 0 or content[-1:] == _END:  # plain ASCII is UTF-8 as it is
        content, encoding = _decoded(path, content[:].removesuffix(_END), given, usual)
    if not re.search(rb"\S", content):
        raise InputError(f"{path} is empty. Export or copy it again.")
    return content, encoding


def read_lines(path: Path, given: str | None = None, usual: str | None = None) -> tuple[list[str], str]:
    """Every line without the spaces at its ends, and the encoding."""
    content, encoding = read_utf8(path, given, usual)
    return [line.decode().strip() for line in content[:].splitlines()], encoding


@contextmanager
def unzipped(path: Path) -> Iterator[BufferedIOBase]:
    """Gzip is known by content, because browsers unpack a download and leave ".gz" in its name."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except EOFError:
        raise InputError(f"{path} is cut off: its gzip stream ends early. Download or copy it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Download or copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def _decoded(path: Path, content: bytes, given: str | None, usual: str | None) -> tuple[bytes, str]:
    if not (encoding := given or detect_encoding(content)):
        raise InputError(f"{path} holds binary data, not text. Check that it is the right file.")
    if is_guess := not given and not encoding.startswith("utf"):
        encoding = usual if usual and not usual.lower().startswith("utf") else encoding
    try:
        text = content.decode(encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding} is unknown. Give a name such as utf-8 or shift_jis.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line} is not {encoding} text. Save it as UTF-8, or give its --encoding, such as cp1252."
        ) from None
    if is_guess:
        words = ", ".join(list(dict.fromkeys(filterfalse(str.isascii, _WORD.findall(text[:200_000]))))[:3])
        logger.warning(f"{path.name}: read as {encoding}, which gives {words}. If that is wrong, give --encoding.")
    if encoding != "utf-8" or "\ufeff" in text or "\0" in text:  # joined files have a byte-order mark in the middle
        content = text.replace("\ufeff", "").replace("\0", "").encode()
    return content, encoding


def _read_bytes(path: Path) -> Text:
    with unzipped(path) as stream:
        pieces, size, total = [], path.stat().st_size, 0
        if _PIECE < size <= MAX_TEXT_BYTES and not isinstance(stream, gzip.GzipFile):
            return mmap(stream.fileno(), 0, access=ACCESS_READ)
        while max(size, total) <= MAX_TEXT_BYTES and (piece := stream.read(_PIECE)):
            pieces.append(piece)
            total += len(piece)
    if max(size, total) > MAX_TEXT_BYTES:
        raise InputError(f"{path} holds more than the limit of {MAX_TEXT_BYTES >> 30} GiB of text. Use a part of it.")
    return b"".join(pieces)
