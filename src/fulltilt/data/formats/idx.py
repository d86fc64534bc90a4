"""One IDX file, the format of MNIST: a magic number, big-endian dimensions, then big-endian values."""

import math
import struct
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from fulltilt.data.formats.endings import other_content
from fulltilt.data.formats.text import unzipped
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

MAX_BYTES = 2 << 30

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_DIMENSIONS = 4
_CHUNK_BYTES = 1 << 20
_GET_IT_AGAIN = "Download or copy it again."


def is_idx(path: Path) -> bool:
    """Whether the file starts as an IDX file does, gzipped or not."""
    try:
        with unzipped(path) as stream:
            return _is_magic(stream.read(4))
    except InputError:
        return False


def read_images(path: Path) -> Array:
    """The images in a file, as (count, channels, height, width)."""
    values = read_idx(path)
    if values.ndim == 3:
        return values[:, np.newaxis]
    if values.ndim == 4 and values.shape[3] in (1, 3):
        return values.transpose(0, 3, 1, 2)
    if values.ndim == 4 and values.shape[1] in (1, 3):
        return values
    raise InputError(
        f"{path}: expected images (count x height x width, with 1 or 3 channels if any), but it holds "
        f"{_dimensions(values.shape)} values. Check that the image and label files are not swapped."
    )


def read_labels(path: Path) -> Array:
    """The labels in a file, as one whole number per sample."""
    values = read_idx(path)
    if values.shape[1:] not in ((), (1,)):
        raise InputError(
            f"{path}: expected one label per sample, but it holds {_dimensions(values.shape)} values. "
            "Check that the image and label files are not swapped."
        )
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.int64)
    if not np.array_equal(labels, values):
        raise InputError(f"{path}: the labels are not whole numbers. Give each class an integer.")
    return labels.reshape(-1)


def read_idx(path: Path) -> Array:
    """The file's values in native byte order. Never unpacks more than the header declares."""
    with unzipped(path) as stream:
        dtype, shape = _read_header(stream, path)
        size = math.prod(shape) * dtype.itemsize
        declared = f"its header declares {_dimensions(shape)} values ({size:,} bytes)"
        if size == 0:
            raise InputError(f"{path}: {declared}, so it is empty. Give a file with samples in it.")
        if size > MAX_BYTES:
            raise InputError(
                f"{path}: {declared}, over the limit of {MAX_BYTES >> 30} GiB. "
                "Check that the header is intact and big-endian, or use a part of the data."
            )
        body = bytearray()
        while len(body) <= size and (chunk := stream.read(_CHUNK_BYTES)):
            body += chunk
    if len(body) < size:
        raise InputError(f"{path} is cut off: {declared}, but only {len(body):,} bytes follow. {_GET_IT_AGAIN}")
    if len(body) > size:
        raise InputError(f"{path}: {declared}, but more data follows. Correct the header, or get the file again.")
    values = np.frombuffer(body, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
    if dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"{path} holds NaN or infinite values. Replace them, or remove those samples.")
    return values


def _read_header(stream: BufferedIOBase, path: Path) -> tuple[np.dtype[np.generic], tuple[int, ...]]:
    magic = stream.read(4)
    if len(magic) == 4 and not _is_magic(magic):
        if cause := other_content(magic + stream.read(60)):
            raise InputError(f"{path} is not an IDX file: {cause}. {_GET_IT_AGAIN}")
        raise InputError(
            f"{path} is not an IDX file: it starts with {magic.hex(' ')}, where MNIST's images start with "
            "00 00 08 03 and its labels with 00 00 08 01. Check that it is the right file."
        )
    try:
        return np.dtype(_DTYPES[magic[2]]), struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
    except (LookupError, struct.error):
        raise InputError(f"{path} is cut off inside its header. {_GET_IT_AGAIN}") from None


def _is_magic(magic: bytes) -> bool:
    return len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _DTYPES and 1 <= magic[3] <= _MAX_DIMENSIONS


def _dimensions(shape: tuple[int, ...]) -> str:
    return " x ".join(f"{size:,}" for size in shape)
