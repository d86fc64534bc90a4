"""Many inputs to one memory-mapped array: decoded once, on every core, into the cache."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from xxhash import xxh3_128_hexdigest

from fulltilt.cache import cached, discard, file_state
from fulltilt.data.formats.archives import shown
from fulltilt.data.formats.endings import Content, UnreadableError
from fulltilt.data.manifest import Files, Inputs, Manifest
from fulltilt.data.parallel import in_parallel
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.progress import progress

Header = TypeVar("Header")
Result = TypeVar("Result")
Decoder = Callable[[int], Array]  # gives the same shape and type for every index, or raises UnreadableError

_CHUNK = 16
_SURVEYED_FILES = 1000


def decode_all(
    source: str, state: Callable[[], Iterable[str]], count: int, decode: Decoder
) -> tuple[Array, dict[int, str]]:
    """The inputs that can be read, and by their index why the others cannot. A lone one is not worth keeping."""
    if count == 1:
        with warnings.catch_warnings(action="ignore"):
            result = _attempt(decode, 0)
        return (np.empty(0), {0: result}) if isinstance(result, str) else (result[np.newaxis], {})

    def load(entry: Path) -> tuple[Array, dict[int, str]]:
        index = json.loads((entry / "index.json").read_text())
        shape = (count - len(index["unreadable"]), *index["shape"])
        inputs = np.memmap(entry / "inputs", index["type"], "r", shape=shape) if shape[0] else np.empty(shape)
        return inputs, dict(index["unreadable"])

    return _kept(source, state, lambda entry: _write(entry, count, decode), load)


def survey(train: Manifest, read_header: Callable[[Content], Header], sort: type[Header]) -> list[Header]:
    """The headers of about a thousand files, taken evenly from each class. The unreadable are reported later."""
    inputs, rows = next(train.parts())
    _, classes, sizes = np.unique(train.labels, return_inverse=True, return_counts=True)
    ranks = np.empty(len(rows), int)
    ranks[np.argsort(classes, kind="stable")] = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    rows = rows[ranks % -(-len(rows) // _SURVEYED_FILES) == 0]
    rows = rows[:: max(1, len(rows) // (2 * _SURVEYED_FILES))]  # every file may have a label of its own

    def build(entry: Path) -> None:
        headers = []
        for row in rows.tolist():
            with suppress(UnreadableError):
                headers.append(read_header(inputs.content(row)))
        try:
            (entry / "headers").write_bytes(msgspec.json.encode(headers or [read_header(inputs.content(rows[0]))]))
        except UnreadableError as error:
            raise InputError(
                f"No training file can be read. The first is {inputs.address(rows[0])}: {error}. Replace them."
            ) from None

    def load(entry: Path) -> list[Header]:
        return [msgspec.convert(each, sort) for each in msgspec.json.decode((entry / "headers").read_bytes())]

    return _kept(f"{identity_of(inputs)} headers {train.origin.kind}", lambda: states_of(inputs, rows), build, load)


def identity_of(inputs: Inputs) -> str:
    return str(Path(shown(inputs.folder) if isinstance(inputs, Files) else inputs.source).resolve())


def states_of(inputs: Inputs, rows: Array) -> Iterator[str]:
    """Each changes whenever its input does."""
    if isinstance(inputs, Files):
        folder, names = f"{inputs.folder}/", (inputs.names[row] for row in rows.tolist())  # joining Paths is slow
        return (f"{name} {file_state(name if os.path.isabs(name) else folder + name)}" for name in names)  # noqa: PTH117
    return (xxh3_128_hexdigest(inputs.values[row]) for row in rows.tolist())


def _kept(
    source: str, state: Callable[[], Iterable[str]], build: Callable[[Path], None], load: Callable[[Path], Result]
) -> Result:
    with warnings.catch_warnings(action="ignore"):  # decoders warn of odd metadata, without naming the file
        entry = cached(source, state(), build)
        try:
            return load(entry)
        except (OSError, ValueError):
            discard(entry)
            return load(cached(source, state(), build))


def _write(entry: Path, count: int, decode: Decoder) -> None:
    def chunk(start: int) -> list[Array | str]:
        return [_attempt(decode, index) for index in range(start, min(start + _CHUNK, count))]

    unreadable, last = [], np.empty(0)
    # Written in order, not through a mapping, where a full disk would kill the process with a signal.
    with (entry / "inputs").open("wb") as file, progress(f"reading {count:,} samples", count) as advance_to:
        for index, result in enumerate(chain.from_iterable(in_parallel(chunk, range(0, count, _CHUNK)))):
            if isinstance(result, str):
                unreadable.append((index, result))
            else:
                file.write((last := result).tobytes())
            advance_to(index + 1)
        file.flush()
        os.fsync(file.fileno())
    (entry / "index.json").write_text(
        json.dumps({"shape": last.shape, "type": last.dtype.str, "unreadable": unreadable})
    )


def _attempt(decode: Decoder, index: int) -> Array | str:
    try:
        return decode(index)
    except UnreadableError as error:
        return str(error)
