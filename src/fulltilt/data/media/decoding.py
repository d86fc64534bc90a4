"""Many inputs to one memory-mapped array: decoded once, on every core, into the cache."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fulltilt.cache import cached, discard
from fulltilt.data.media.kinds import UnreadableError
from fulltilt.data.parallel import in_parallel
from fulltilt.data.progress import progress
from fulltilt.data.samples import Array

Decoder = Callable[[int], Array]  # gives the same shape and type for every index, or raises UnreadableError

_CHUNK = 16


@dataclass(frozen=True)
class Decoded:
    inputs: Array  # without the unreadable ones
    unreadable: dict[int, str]  # the cause, by index
    settings: dict[str, Any]


def decode_all(
    source: str, state: Callable[[], Iterable[str]], count: int, prepare: Callable[[], tuple[Decoder, dict[str, Any]]]
) -> Decoded:
    """`prepare` gives the decoder and the settings that it chose. It runs only if the cache lacks this state."""

    def build(entry: Path) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # decoders warn of odd metadata, without naming the file
            _write(entry, count, *prepare())

    entry = cached(source, state(), build)
    try:
        return _load(entry, count)
    except (OSError, ValueError):
        discard(entry)
        return _load(cached(source, state(), build), count)


def _write(entry: Path, count: int, decode: Decoder, settings: dict[str, Any]) -> None:
    unreadable, last = [], np.empty(0)
    # Written in order, not through a mapping, where a full disk would kill the process with a signal.
    with (entry / "inputs").open("wb") as file, progress(f"reading {count:,} samples", count) as advance_to:
        for index, result in enumerate(_decoded(decode, count)):
            if isinstance(result, str):
                unreadable.append((index, result))
            else:
                file.write((last := result).tobytes())
            advance_to(index + 1)
        file.flush()
        os.fsync(file.fileno())
    index_file = {"shape": last.shape, "type": last.dtype.str, "unreadable": unreadable, "settings": settings}
    (entry / "index.json").write_text(json.dumps(index_file))


def _load(entry: Path, count: int) -> Decoded:
    index = json.loads((entry / "index.json").read_text())
    shape = (count - len(index["unreadable"]), *index["shape"])
    inputs = np.memmap(entry / "inputs", index["type"], "r", shape=shape) if shape[0] else np.empty(shape)
    return Decoded(inputs, dict(index["unreadable"]), index["settings"])


def _decoded(decode: Decoder, count: int) -> Iterator[Array | str]:
    """Each input in order, or why it cannot be read."""

    def attempt(index: int) -> Array | str:
        try:
            return decode(index)
        except UnreadableError as error:
            return str(error)

    def chunk(start: int) -> list[Array | str]:
        return [attempt(index) for index in range(start, min(start + _CHUNK, count))]

    return chain.from_iterable(in_parallel(chunk, range(0, count, _CHUNK)))
