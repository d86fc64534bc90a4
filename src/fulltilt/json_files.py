"""JSON files with a format number, read into dataclasses."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from fulltilt import __version__
from fulltilt.errors import InputError

Record = TypeVar("Record")

MOST_BYTES = 4 << 20


def read_record(
    path: Path,
    kind: type[Record],
    *,
    name: str,
    newest_format: int,
    remedy: str,
    key: str = "format",
    lax: bool = False,
) -> Record:
    """In any UTF encoding, since PowerShell redirects into UTF-16. Keys that `kind` lacks are ignored.

    `lax` allows any size, and NaN.
    """
    try:
        with path.open("rb") as file:
            content = file.read(-1 if lax else MOST_BYTES + 1)
        if not lax and len(content) > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB")
        stored = json.loads(content, parse_constant=None if lax else _refuse)
        if not isinstance(stored, dict) or type(stored.get(key)) is not int or stored[key] < 1:
            raise ValueError(f'it has no "{key}" number')
        require_known_format(path, name, stored[key], newest_format)
        return msgspec.convert(stored, kind)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"The {name} {path} cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is damaged, or is no {name} ({error}). {remedy}") from None


def require_known_format(source: Path | str, name: str, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(
            f"{source} is in {name} format {found}, from a newer fulltilt; version {__version__} reads "
            f"format {newest}. Upgrade fulltilt."
        )


def as_json(record: object) -> str:
    return json.dumps(msgspec.to_builtins(record), indent=2, allow_nan=False)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is no number")
