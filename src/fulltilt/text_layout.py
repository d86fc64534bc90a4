"""Text for a terminal."""

from collections.abc import Mapping


def aligned(rows: Mapping[str, list[str]]) -> str:
    """Each name, with its lines in a column beside it."""
    width = max(map(len, rows)) + 2
    return "\n".join(name.ljust(width) + f"\n{'':{width}}".join(lines) for name, lines in rows.items())


def shortened(text: str, most: int = 24) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def table(rows: list[list[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)
