"""Small JSON files with a `format` number, read into dataclasses."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from fulltilt import __version__
from fulltilt.errors import InputError

Record = TypeVar("Record")

MOST_BYTES = 4 << 20


def read_record(path: Path, kind: type[Record], *, name: str, newest_format: int, remedy: str) -> Record:
    """In any UTF encoding, since PowerShell redirects into UTF-16. Keys that `kind` lacks are ignored."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"The {name} {path} cannot be read: {error.strerror}. Check the path.") from None
    try:
        if len(content) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
        stored = json.loads(content, parse_constant=_refuse)
        if not isinstance(stored, dict) or type(stored.get("format")) is not int or stored["format"] < 1:
            raise ValueError('it has no "format" number')
        if stored["format"] <= newest_format:
            return msgspec.convert(stored, kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is damaged, or is no {name} ({error}). {remedy}") from None
    raise InputError(
        f"{path} is in {name} format {stored['format']}, from a newer fulltilt; version {__version__} reads "
        f"format {newest_format}. Upgrade fulltilt."
    )


def as_json(record: object) -> str:
    return json.dumps(msgspec.to_builtins(record), indent=2, allow_nan=False)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is no number")
