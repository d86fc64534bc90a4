"""Blanks a .cu file's host functions, which NVRTC refuses. Every other line keeps its place."""

import re
from collections.abc import Collection

_PIECE = re.compile(
    r"""(?P<skipped>//[^\n]*|/\*.*?\*/|^[ \t]*\#(?:\\\n|[^\n])*)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[\w']+|\S""",
    re.DOTALL | re.MULTILINE,
)


def without_host_code(text: str, host_functions: Collection[str]) -> str:
    """Directives stay, since a conditional may reach beyond the function."""
    pieces = [piece for piece in _PIECE.finditer(text) if not piece["skipped"]]
    words, letters = [piece[0] for piece in pieces], list(text)
    start = depth = 0
    for at, word in enumerate(words):
        opens_scope = word == "{" and not depth and ("namespace" in words[start:at] or words[at - 1] == '"C"')
        depth = max(0, depth + (word == "{" and not opens_scope) - (word == "}"))
        if depth or not (opens_scope or word in ("}", ";")):
            continue
        head = words[start : words.index("(", start, at)] if "(" in words[start:at] else []
        if head and head[-1] in host_functions and not {"{", "=", "__device__", "__global__"}.intersection(head):
            for piece in pieces[start : at + 1]:
                letters[piece.start() : piece.end()] = " " * len(piece[0])
        start = at + 1
    return "".join(letters)
