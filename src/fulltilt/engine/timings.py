"""What short measurements have found out about this machine. The choice of each product's method follows from it alone.

It is measured when a large product is first planned, and then kept in the cache. A resumed run and the workers of a job
*adopt* the timings of another process, since a different choice would round differently.
"""

import functools
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import msgspec
import torch

from fulltilt import cache
from fulltilt.engine import extension
from fulltilt.errors import FulltiltError, InputError
from fulltilt.hardware.processor import processor_name

SWITCH = "FULLTILT_TIMINGS"
VERSION = 1


class Timings(msgspec.Struct, frozen=True, eq=False):
    version: int
    machine: str
    seconds: dict[str, float]  # by trial. What is missing is left to estimates, or else not chosen.

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()


adopted: ContextVar[Timings | None] = ContextVar("adopted", default=None)
_own: dict[tuple[str, str], Timings] = {}  # by the instruction set and the user's file


def current() -> Timings:
    """The extension must be loaded."""
    if (timings := known()) is None:
        chosen = os.environ.get(SWITCH)
        timings = _own[_key()] = _from_file(Path(chosen)) if chosen else _from_cache()
    return timings


def known() -> Timings | None:
    """None as long as no choice has needed them."""
    return adopted.get() or (_own.get(_key()) if _own else None)


@contextmanager
def adopting(stored: str | None) -> Iterator[None]:
    """Those of another processor or build are passed over: they would choose badly, and the bits differ anyway."""
    timings = None
    if stored and extension.load() is None:
        with suppress(msgspec.DecodeError):
            timings = msgspec.json.decode(stored, type=Timings)
    fits = timings is not None and (timings.version, timings.machine) == (VERSION, _machine())
    token = adopted.set(timings if fits else adopted.get())
    try:
        yield
    finally:
        adopted.reset(token)


def _key() -> tuple[str, str]:
    return extension.kernels.name, os.environ.get(SWITCH, "")


def _from_cache() -> Timings:
    """Of processes that measure at the same time, the first to finish decides for all."""
    try:
        return _read(cache.compiled_file(["timings", str(VERSION), _machine(), _build()], _measure_into))
    except (FulltiltError, OSError):  # a full disk is no reason not to train
        return _measured()


def _from_file(file: Path) -> Timings:
    try:
        if not file.exists():
            _measure_into(partial := file.with_name(f"{file.name}.{os.getpid()}"))
            partial.unlink() if file.exists() else partial.replace(file)
        timings = _read(file)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(
            f"{SWITCH} names {file}, which cannot be used: {error}. Name a new file, or unset it."
        ) from None
    if timings.version != VERSION:
        raise InputError(f"{file} is from another release of fulltilt. Delete it, and it will be measured again.")
    return msgspec.structs.replace(timings, machine=_machine())


def _read(file: Path) -> Timings:
    return msgspec.json.decode(file.read_bytes(), type=Timings)


def _measure_into(file: Path) -> None:
    file.write_text(_measured().to_json(), encoding="utf-8")


def _measured() -> Timings:
    from fulltilt.engine.ops import probing

    return Timings(VERSION, _machine(), probing.measure())


def _machine() -> str:
    return f"{_processor()}, {extension.kernels.name}, torch {torch.__version__}"


@functools.cache
def _processor() -> str:
    """Virtual machines give many processors one name, so their features and caches count too."""
    features = sorted((name, value) for name, value in extension.cpu_features().items() if not name.startswith("num_"))
    return f"{processor_name()} ({zlib.crc32(repr(features).encode()):08x})"


def _build() -> str:
    from fulltilt import _native

    return f"{zlib.crc32(Path(_native.__file__).read_bytes()):08x}"
