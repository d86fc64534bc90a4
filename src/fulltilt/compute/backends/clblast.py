"""Matrix products on OpenCL, through CLBlast's C interface.

The library is loaded when first needed. Its Python binding is built from source as it installs, so depending on that
would deny all of OpenCL to a machine without CLBlast's headers.
"""

import ctypes
import ctypes.util
import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_double, c_float, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from fulltilt.compute.backends.base import Native
from fulltilt.errors import FulltiltError, InputError

_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112
_MOST_ELEMENTS = 2**31 - 1  # its kernels index with `int`


def multiply(queue: Any, left: Native, right: Native, result: Native, count: int) -> None:
    """Queues `count` products of dense matrices. With beta at zero, CLBlast never reads what `result` held.

    Each is a call of its own. CLBlast's batched product is wrong on devices tuned with GEMMK=1, unless the depth is a
    multiple of KREG, and on any device it can drop a buffer's offset. Its C interface tells neither case.
    """
    arrays = left, right, result
    if max(array.size for array in arrays) > _MOST_ELEMENTS:
        raise InputError(f"CLBlast multiplies arrays of at most {_MOST_ELEMENTS:,} values. Split the product.")
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    letter, number = ("S", c_float) if result.dtype.itemsize == 4 else ("D", c_double)
    orders = [_AS_IS if factor.flags.c_contiguous else _TRANSPOSED for factor in (left, right)]
    leading = depth if orders[0] == _AS_IS else rows, columns if orders[1] == _AS_IS else depth, columns
    routine = getattr(library(), f"CLBlast{letter}gemm")

    for index in range(count):
        a, b, c = (_matrix(array, row, index, count) for array, row in zip(arrays, leading, strict=True))
        status = routine(
            _ROW_MAJOR,
            *orders,
            *map(c_size_t, (rows, columns, depth)),
            number(1),
            *a,
            *b,
            number(0),
            *c,
            ctypes.byref(c_void_p(queue.int_ptr)),
            None,
        )
        if status:
            raise FulltiltError(
                f"CLBlast failed with status {status} on {queue.device.name}; clblast_c.h lists the codes. "
                "Try smaller matrices, or another device."
            )


def _matrix(array: Native, leading: int, index: int, count: int) -> list[object]:
    """The buffer, the offset and the leading dimension."""
    offset = array.offset // array.dtype.itemsize + index * (array.size // count)
    return [c_void_p(array.base_data.int_ptr), c_size_t(offset), c_size_t(leading)]


@functools.cache
def library() -> ctypes.CDLL:
    for place in _places():
        with suppress(OSError):
            return ctypes.CDLL(place)
    raise InputError(
        "Products on OpenCL need the CLBlast library. Install it (Debian, Ubuntu: apt install libclblast1; "
        "macOS: brew install clblast; conda: conda install clblast), or choose 'cpu'."
    )


def _places() -> Iterator[str]:
    name = {"win32": "clblast.dll", "darwin": "libclblast.dylib"}.get(sys.platform, "libclblast.so.1")
    yield name
    # The loader searches neither a conda environment nor Homebrew.
    for folder in (Path(sys.prefix, "lib"), Path(sys.prefix, "Library", "bin"), Path("/opt/homebrew/lib")):
        yield str(folder / name)
    if found := ctypes.util.find_library("clblast"):
        yield found
