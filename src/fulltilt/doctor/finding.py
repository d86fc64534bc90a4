"""What a rule reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]

COMMAND_INDENT = "    "


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str  # one line
    fix: str  # a step on each line; those that are indented are commands
    about: tuple[str, ...] = ()  # the frameworks that it stops; none if it is about the whole machine

    def stops(self, framework: str) -> bool:
        return self.severity == "error" and (not self.about or framework in self.about)


def steps(*lines: str) -> str:
    return "\n".join(line for line in lines if line)


def commands(*lines: str) -> str:
    return steps(*(COMMAND_INDENT + line for line in lines if line))


def listed(items: Iterable[object]) -> str:
    """As in "a, b and c", with no repeats."""
    *others, last = list(dict.fromkeys(map(str, items))) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def quoted_error(text: str | None, most: int = 300) -> str:
    """A sentence with another program's words, or nothing."""
    words = " ".join((text or "").split())
    return f' It said: "{words[:most]}{"..." if len(words) > most else ""}"' if words else ""
