"""The named arrays in a NumPy or MATLAB file. Nothing is ever unpickled."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fulltilt.data.terms import Array
from fulltilt.errors import InputError, describe

MAX_BYTES = 4 << 30

_MAX_DEPTH = 2  # of structs in structs
_PLAIN_KINDS = "biufUS"

# None stands for a value that is not an array of real numbers or of text.
Arrays = dict[str, Array | None]


def load_arrays(path: Path) -> Arrays:
    matlab = path.suffix.lower() == ".mat"
    try:
        arrays = dict(_matlab(path) if matlab else _numpy(path))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # these libraries raise all sorts for a damaged file
        maker = "MATLAB's save" if matlab else "numpy.savez"
        raise InputError(f"{path} cannot be read ({describe(error)}). Write it again with {maker}.") from None
    return {
        name: values if values is not None and values.dtype.kind in _PLAIN_KINDS else None
        for name, values in arrays.items()
    }


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} unpacks to over the limit of {MAX_BYTES >> 30} GiB. Use a part of the data.")


def _numpy(path: Path) -> Iterator[tuple[str, Array | None]]:
    with path.open("rb") as file:
        if file.peek(2).startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
                _check_size(path, sum(member.file_size for member in members))
                for member in members:
                    with archive.open(member) as stream:
                        yield member.filename.removesuffix(".npy"), _npy(stream, member.file_size)
        else:
            _check_size(path, path.stat().st_size)
            yield "data", _npy(file, path.stat().st_size)


def _npy(stream: Any, size: int) -> Array | None:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        return None
    if math.prod(shape) * dtype.itemsize > size:  # before memory is set aside for it
        raise ValueError(f"an array of shape {shape} is cut off")
    stream.seek(0)
    values: Array = npy.read_array(stream, allow_pickle=False)
    return values


def _matlab(path: Path) -> Iterator[tuple[str, Array | None]]:
    from scipy.io import matlab

    file = str(path)
    if matlab.matfile_version(file)[0] == 2:
        yield from _hdf5(path)
        return
    contents: list[Any] = matlab.whosmat(file)
    _check_size(path, sum(_matlab_bytes(shape, sort) for _, shape, sort in contents))
    for name, value in matlab.loadmat(file).items():
        if not name.startswith("__"):
            yield from _matlab_value(name, value)


def _matlab_bytes(shape: tuple[int, ...], sort: str) -> int:
    return math.prod(shape) * (1 if sort in ("uint8", "int8", "logical") else 4 if sort == "single" else 8)


def _matlab_value(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Array | None]]:
    if hasattr(value, "toarray"):  # sparse
        yield name, value.toarray() if 8 * math.prod(value.shape) <= MAX_BYTES else None
    elif type(value) is not np.ndarray:  # a MATLAB object, such as a table or a categorical array
        yield name, None
    elif value.dtype.names and value.size == 1 and depth < _MAX_DEPTH:
        for field in value.dtype.names:
            yield from _matlab_value(f"{name}.{field}", value.flat[0][field], depth + 1)
    elif value.dtype.kind == "O":
        yield name, _from_cells(list(value.flat))
    else:
        yield name, value


def _from_cells(cells: list[Any]) -> Array | None:
    """A cell array of texts, of numbers, or of matrices of one shape."""
    if not cells or not all(isinstance(cell, np.ndarray) and cell.shape == cells[0].shape for cell in cells):
        return None
    return np.stack([cell.squeeze() for cell in cells])


def _hdf5(path: Path) -> Iterator[tuple[str, Array | None]]:
    """MATLAB's -v7.3 is HDF5, with the dimensions in reverse."""
    import h5py

    total = 0

    def read(item: Any, depth: int) -> Array | None:
        nonlocal total
        if isinstance(item, h5py.Group) and "MATLAB_sparse" in item.attrs:
            return read_sparse(item)
        if not isinstance(item, h5py.Dataset) or {"MATLAB_object_decode", "MATLAB_empty"} & set(item.attrs):
            return None
        if item.external or item.is_virtual:  # these would read other files
            return None
        total += item.size * item.dtype.itemsize
        _check_size(path, total)
        values: Array = np.asarray(item[()]).T
        if h5py.check_dtype(ref=item.dtype):
            return None if depth else _from_cells([read(file[cell], depth + 1) for cell in values.flat])
        if item.attrs.get("MATLAB_class") in (b"char", "char"):
            return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in np.atleast_2d(values)])
        return values

    def read_sparse(group: Any) -> Array | None:
        """By columns: the values, their rows, and where each column starts. With only zeros, it has just the last."""
        nonlocal total
        from scipy.sparse import csc_array

        is_own = {name: isinstance(group.get(name, getlink=True), h5py.HardLink) for name in ("data", "ir", "jc")}
        values, rows, starts = (read(group[name], 1) if own else np.empty(0, int) for name, own in is_own.items())
        if values is None or rows is None or starts is None or values.dtype.kind not in _PLAIN_KINDS:
            return None
        shape = int(group.attrs["MATLAB_sparse"]), starts.size - 1
        total += math.prod(shape) * values.itemsize
        _check_size(path, total)
        matrix = csc_array((values.ravel(), rows.ravel().astype(np.int64), starts.ravel().astype(np.int64)), shape)
        matrix.check_format(full_check=True)  # a row out of range would be written outside the array
        return matrix.toarray()

    def walk(group: Any, prefix: str, depth: int) -> Iterator[tuple[str, Array | None]]:
        for name in group:
            if name.startswith("#") or not isinstance(group.get(name, getlink=True), h5py.HardLink):
                continue
            item = group[name]
            if isinstance(item, h5py.Group) and "MATLAB_sparse" not in item.attrs and depth < _MAX_DEPTH:
                yield from walk(item, f"{prefix}{name}.", depth + 1)
            else:
                yield prefix + name, read(item, 0)

    with h5py.File(path, "r") as file:
        yield from walk(file, "", 0)
