"""The bytes of a text file to a string, in whatever encoding it was saved."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

from fulltilt.errors import InputError, describe

MAX_TEXT_BYTES = 4 << 30

_SAMPLE_BYTES = 1 << 16
_WESTERN = "cp1252"
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook. Give it its own ending, .zip or .xlsx.",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook. Save it as .xlsx or CSV.",
    b"<!doctype html": "a web page, as a failed download leaves. Download it again.",
    b"<html": "a web page, as a failed download leaves. Download it again.",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`.",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


def read_text(path: Path, encoding: str | None = None, usual: str | None = None) -> tuple[str, str]:
    """The text, with \\n for every line end, and its encoding. `usual` is tried when the file is not Unicode."""
    content = _read_bytes(path)
    for signature, diagnosis in _OTHER_FORMATS.items():
        if content[:100].lstrip().lower().startswith(signature.lower()):
            raise InputError(f"{path} is not a table or a signal file: it is {diagnosis}")
    encoding = encoding or _detect(content, usual)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding} is unknown. Give a name such as utf-8, cp1252 or shift_jis.") from None
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text ({describe(error)}). Save it as UTF-8, or train with the right --encoding."
        ) from None
    del content  # before the text is copied
    start = text.rstrip("\0")[:_SAMPLE_BYTES]
    if len(_CONTROL.findall(start)) > max(2, len(start) // 50):
        raise InputError(f"{path} holds binary data, not text. Check that it is the right file.")
    # Joined files have a byte-order mark in the middle, and DOS ends a file with Ctrl-Z.
    text = text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
    if not text or text.isspace():
        raise InputError(f"{path} is empty. Export or copy it again.")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text, encoding


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            too_large = path.stat().st_size > MAX_TEXT_BYTES
            content = b"" if too_large else file.read() if stream is file else _unzipped(stream)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Download or copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None
    if too_large or len(content) > MAX_TEXT_BYTES:
        raise InputError(f"{path} holds more than the limit of {MAX_TEXT_BYTES >> 30} GiB of text. Use a part of it.")
    return content


def _unzipped(stream: io.BufferedIOBase) -> bytes:
    """In pieces, since one read would set the whole limit aside."""
    content = io.BytesIO()
    while content.tell() <= MAX_TEXT_BYTES and content.write(stream.read(1 << 20)):
        pass
    return content.getvalue()


def _detect(content: bytes, usual: str | None) -> str:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    even, odd = content[:_SAMPLE_BYTES:2], content[1:_SAMPLE_BYTES:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 > odd.count(0):
        return "utf-16-be"
    if content.isascii() or _decodes(content, "utf-8"):
        return "utf-8"
    if usual and not usual.lower().startswith("utf") and _decodes(content, usual):
        return usual
    return _legacy_encoding(content)


def _legacy_encoding(content: bytes) -> str:
    # Statistics fail on a few accents among numbers. Western text has them singly; other scripts come in runs.
    sample = b"\n".join(line for line in content.splitlines() if not line.isascii())[:_SAMPLE_BYTES]
    sample = sample.rpartition(b"\n")[0] if len(sample) == _SAMPLE_BYTES else sample
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    if sum(runs) <= 1.5 * len(runs) and _decodes(content, _WESTERN):
        return _WESTERN

    from charset_normalizer import from_bytes

    words = b" ".join(re.findall(rb"[^\s,;\"]*[\x80-\xff][^\s,;\"]*", sample[:4096]))
    guesses = (match.encoding for match in from_bytes(words) if not match.encoding.startswith("utf"))
    return next((guess for guess in guesses if _keeps_ascii(guess) and _decodes(content, guess)), "latin-1")


def _keeps_ascii(encoding: str) -> bool:
    return b"a1,;\t\n".decode(encoding, "replace") == "a1,;\t\n"


def _decodes(content: bytes, encoding: str) -> bool:
    try:
        content.decode(encoding)
    except (UnicodeError, LookupError):
        return False
    return True
