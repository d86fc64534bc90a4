"""A snapshot may come from a stranger, so its text must not steer a terminal or start a new line in a command."""

import dataclasses
from typing import Any, TypeVar, cast

Value = TypeVar("Value")


def printable(value: Value) -> Value:
    """A copy in which every text, however deep, has its control characters spelt out."""
    return cast(Value, _printable(value))


def _printable(value: Any) -> Any:
    if isinstance(value, str):
        return value if value.isprintable() else "".join(map(_spelt_out, value))
    if isinstance(value, list):
        return [_printable(item) for item in value]
    if isinstance(value, dict):
        return {_printable(key): _printable(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **_printable(vars(value)))
    return value


def _spelt_out(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character in "\t\r\n" else character.encode("unicode_escape").decode()
