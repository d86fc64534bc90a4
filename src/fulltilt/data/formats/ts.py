"""The .ts format of the UEA archive: @ lines, then a signal to a line, with colons between channels and the label."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fulltilt.data.cells import is_gap_among_numbers, is_number, listed, parse_number, value_key
from fulltilt.data.formats.text import read_lines
from fulltilt.data.terms import Array
from fulltilt.errors import InputError

_STAMPED = re.compile(r"\(([^()]*),([^(),]*)\)")
_STAMPED_CHANNEL = re.compile(rf"{_STAMPED.pattern}(?:\s*,\s*{_STAMPED.pattern})*")


@dataclass(frozen=True)
class TsFile:
    signals: list[list[Array]]  # each a list of channels
    lines: list[int]
    labels: list[str] | None
    encoding: str
    has_targets: bool  # the labels are numbers to predict


def read_ts(path: Path, encoding: str | None = None, usual: str | None = None, channels: int | None = None) -> TsFile:
    """With `channels`, which a trained model needs, rows may lack the label that the header promises."""
    lines, encoding = read_lines(path, encoding, usual)
    tags, rows = _parts(path, lines)
    has_targets = _is_true(tags, "targetlabel")
    if _is_true(tags, "timestamps"):  # only their order is used
        rows = {line: _STAMPED_CHANNEL.sub(_in_time_order, row) for line, row in rows.items()}
    fields = {line: [field.strip() for field in row.removesuffix(":").split(":")] for line, row in rows.items()}
    first = next(iter(fields.values()))
    labelled = (
        has_targets
        or _is_true(tags, "classlabel")
        or ("classlabel" not in tags and len(first) > 1 and "," not in first[-1])
    )
    if len(first) == channels and ("," in first[-1] or channels == 1):
        labelled = False
    found = len(first) - labelled
    if found < 1 or (labelled and "," in first[-1] and is_number(first[-1].split(",")[0])):
        raise InputError(f"{path}, line {next(iter(fields))} has no label after a last colon. Add one to each row.")
    if channels not in (None, found):
        raise InputError(f"{path} has {found} channels, but the model was trained on {channels}. Give the same ones.")
    for line, row in fields.items():
        if len(row) != len(first):
            raise InputError(
                f"{path}, line {line} has {len(row)} parts between colons, but the first row has {len(first)}. "
                "Give each row the same channels and a label, or get the file again if it is cut off."
            )
    labels = [row[-1] for row in fields.values()] if labelled else None
    declared = tags.get("classlabel", [])[1:]
    if labels and declared and channels is None:
        _check_declared(path, dict(zip(labels, fields, strict=True)), declared)
    signals = [[_values(field, f"{path}, line {line}") for field in row[:found]] for line, row in fields.items()]
    return TsFile(signals, list(fields), labels, encoding, has_targets)


def _parts(path: Path, lines: list[str]) -> tuple[dict[str, list[str]], dict[int, str]]:
    tags: dict[str, list[str]] = {}
    rows: dict[int, str] = {}
    for number, line in enumerate(lines, 1):
        if line.startswith("@"):
            if not tags:
                rows.clear()  # a description that is not marked as a comment
            name, *values = line.split()
            tags[name[1:].lower()] = values
        elif line and not line.startswith(("#", "%", "```")):
            rows[number] = line
    if not rows:
        raise InputError(f"{path} has no signals. They belong below a line @data, one to a line.")
    return tags, rows


def _in_time_order(channel: re.Match[str]) -> str:
    """Stamps are numbers, or else dates, which the format writes with the year first."""
    pairs = [(stamp.strip(), value) for stamp, value in _STAMPED.findall(channel[0])]
    numbers = [parse_number(stamp, ".") for stamp, _ in pairs]
    order = np.argsort([stamp for stamp, _ in pairs] if None in numbers else np.array(numbers), kind="stable")
    return ",".join(pairs[place][1] for place in order.tolist())


def _is_true(tags: dict[str, list[str]], name: str) -> bool:
    return [word.lower() for word in tags.get(name, [])[:1]] == ["true"]


def _check_declared(path: Path, lines: dict[str, int], declared: list[str]) -> None:
    words = {value_key(word) for word in declared}
    for label, line in lines.items():
        if not is_gap_among_numbers(label) and not {value_key(word) for word in label.split()} <= words:
            raise InputError(
                f"{path}, line {line}: the label {label!r} is not among those of @classLabel ({listed(declared)}). "
                "Correct it, or add it there."
            )


def _values(field: str, where: str) -> Array:
    cells = field.split(",")
    try:
        return np.array(cells, np.float64)
    except ValueError:
        return np.array([_value(cell.strip(), where) for cell in cells])


def _value(cell: str, where: str) -> float:
    number = np.nan if is_gap_among_numbers(cell) else parse_number(cell, ".")
    if number is None:
        raise InputError(f"{where}: expected a number, but found {cell[:40]!r}. Correct it, or write ? for a gap.")
    return number
