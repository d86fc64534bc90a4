"""Blanks the host code of a .cu file and its headers, which NVRTC refuses. Every other line keeps its place."""

import re
from collections.abc import Mapping
from itertools import pairwise

from fulltilt.compute.kernels.device_code import FOR_THE_DEVICE, needed_tokens
from fulltilt.compute.kernels.tokens import Token, tokenize

_LITERAL = r"""(?P<literal>R"(?P<fence>\w*)\(.*?\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')"""
_COMMENT = re.compile(rf"{_LITERAL}|//(?:\\\n|[^\n])*|/\*.*?\*/", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?:define[ \t]+(?P<macro>\w+))?(?P<body>(?:\\\n|.)*)", re.MULTILINE)
_DECLARING = {*FOR_THE_DEVICE, "struct", "class", "typedef", "using", "namespace"}
_ALIGNING = {"__align__", "alignas", "aligned"}
_CUDAS_NAMESPACES = ("cooperative_groups", "cub", "cuda", "experimental", "nvcuda", "thrust", "wmma")


def without_host_code(files: Mapping[str, str], wanted: str) -> dict[str, str]:
    """Macros are left for NVRTC to expand, so what one might declare or use stays, as does what `wanted` names."""
    tokens: list[Token] = []
    macros: dict[str, set[str]] = {}
    used = set(re.findall(r"\w+", wanted))
    for file, text in files.items():
        code = _COMMENT.sub(lambda found: found["literal"] or " " * len(found[0]), text)
        for directive in _DIRECTIVE.finditer(code):
            if directive["macro"]:
                macros.setdefault(directive["macro"], set()).update(re.findall(r"\w+", directive["body"]))
            elif "unroll" in directive["body"]:
                used.update(re.findall(r"\w+", directive["body"]))
        tokens += tokenize(_DIRECTIVE.sub(lambda found: " " * len(found[0]), code), file)
    meanings = dict.fromkeys(_leading_to(_ALIGNING, macros), "__align__")
    meanings |= dict.fromkeys(_leading_to(_DECLARING, macros), "__device__")
    for token, following in pairwise(tokens):
        if meanings.get(token.text) == "__align__" and following.text != "(":
            token.text = "const"  # a word that takes no arguments and declares nothing
        else:
            token.text = meanings.get(token.text, token.text)
    while True:
        kept = set(needed_tokens(tokens, used, every_kernel=True, namespaces=_CUDAS_NAMESPACES))
        written = used.union(files[token.file][token.span] for token in kept)
        if not (expanded := {word for name in macros.keys() & written for word in macros[name]} - used):
            break
        used |= expanded
    letters = {file: list(text) for file, text in files.items()}
    for token in tokens:
        if token not in kept:
            letters[token.file][token.span] = re.sub(".", " ", files[token.file][token.span])
    return {file: "".join(each) for file, each in letters.items()}


def _leading_to(words: set[str], macros: Mapping[str, set[str]]) -> set[str]:
    """The macros that may expand to one of the words."""
    found: set[str] = set()
    while more := {name for name, body in macros.items() if name not in found and (body & words or body & found)}:
        found |= more
    return found
