"""Preprocessed C++ as tokens that remember their line."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""
    ^\#[ ]*(?P<line>\d+)[ ]"(?P<file>(?:\\.|[^"\\])*)"[^\n]*\n
    | (?P<directive>^[ ]*\#[^\n]*)
    | (?P<space>[ \t\r\f\v]+|\n)
    | (?:u8|[uUL])?R"(?P<fence>[^\s()\\]{0,16})\((?s:.*?)\)(?P=fence)"
    | (?:u8|[uUL])?(?:"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+')
    | \.?\d(?:[eEpP][+-]|'\w|[\w.])*
    | (?:[\w$]|\\[uU])+
    | :: | -> | <<< | << | [-+*/%&|^<>=!]= | .
    """,
    re.VERBOSE | re.MULTILINE,
)
_PACKING = re.compile(r"\s*#\s*pragma\s+(pack\b.*)")


@dataclass(eq=False)
class Token:
    text: str
    file: str
    line: int
    space: str  # before it
    span: slice  # of the text that it came from
    replacement: str | None = None  # what is compiled in its place

    @property
    def is_name(self) -> bool:
        return self.text.isidentifier()


def tokenize(preprocessed: str, file: str = "") -> Iterator[Token]:
    line, space = 1, ""
    for match in _TOKEN.finditer(preprocessed):
        if match["line"]:
            file, line, space = re.sub(r"\\(.)", r"\1", match["file"]), int(match["line"]), " "
            continue
        if match["space"]:
            space = " "
        elif not match["directive"]:
            yield Token(match[0], file, line, space, slice(*match.span()))
            space = ""
        elif packing := _PACKING.match(match[0]):  # the one pragma that changes what a kernel computes
            yield Token(";", file, line, " ", slice(*match.span()), f'; _Pragma("{packing[1]}")')
        line += match[0].count("\n")


def line_directive(file: str, line: int) -> str:
    escaped = file.replace("\\", "\\\\").replace('"', '\\"').replace("\n", " ")
    return f'#line {line} "{escaped}"\n'


def render(tokens: Iterable[Token]) -> str:
    """C++ in which each token is on its own line of the user's file."""
    parts, place = [], None
    for token in tokens:
        if place != (place := (token.file, token.line)):
            parts.append("\n" + line_directive(*place))
        parts.append(token.space + (token.text if token.replacement is None else token.replacement))
    return "".join(parts) + "\n"
