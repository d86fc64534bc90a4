"""Splits C++ into declarations, and finds the names that each declares. It needs no knowledge of types."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from fulltilt.compute.kernels.tokens import Token

CLASS_KEYS = {"struct", "class", "union", "enum"}
ATTRIBUTES = {"__attribute__", "__align__", "alignas", "__launch_bounds__", "__maxnreg__", "__declspec"}
ATTRIBUTES |= {"__cluster_dims__", "_Pragma"}
_NOT_DECLARED = {*ATTRIBUTES, *CLASS_KEYS, "decltype", "template", "noexcept", "final", "const", "public", "private"}
_AFTER_A_NAME = {";", ",", "=", "[", "(", "{", ":", "final"}
_OPENING, _CLOSING = {"(", "[", "{"}, {")", "]", "}"}


def after_group(tokens: Sequence[Token], opening: int) -> int:
    """The position after the bracket that closes this one."""
    depth = 0
    for position in range(opening, len(tokens)):
        depth += (tokens[position].text in _OPENING) - (tokens[position].text in _CLOSING)
        if depth == 0:
            return position + 1
    return len(tokens)


def outermost(tokens: Sequence[Token], start: int = 0) -> Iterator[int]:
    """The positions outside brackets, template arguments and attributes. An opening bracket stands for its group."""
    position, angles, in_value = start, 0, False
    while position < len(tokens):
        text, previous = tokens[position].text, tokens[position - 1] if position > start else None
        following = after_group(tokens, position) if text in _OPENING else position + 1
        if text in ATTRIBUTES:
            following = after_group(tokens, position + 1)
        elif text == "<" and not in_value and previous and previous.is_name and previous.text != "operator":
            angles += 1
        elif text == ">" and angles:
            angles -= 1
        elif not angles or text in ("{", ";"):
            angles = 0  # if there were any, one was a comparison
            in_value = text == "=" or (in_value and text != ",")
            yield position
        position = following


@dataclass(frozen=True)
class Declaration:
    tokens: Sequence[Token]

    @cached_property
    def head(self) -> list[Token]:
        return [self.tokens[position] for position in outermost(self.tokens)]

    @cached_property
    def words(self) -> set[str]:
        return {token.text for token in self.head}

    @cached_property
    def is_function(self) -> bool:
        return _declares_function(self.tokens, list(outermost(self.tokens)))

    @cached_property
    def names(self) -> list[Token]:
        """A member that is defined outside its class gives the name of the class too."""
        found: list[Token] = []
        in_value = False
        for token, following in pairwise(self.head):
            in_value = token.text == "=" or (in_value and token.text != ",")
            if in_value:
                continue
            if token.text == "(":
                inner = self.tokens[(opening := self.tokens.index(token)) + 1 : opening + 3]
                if len(inner) == 2 and inner[0].text in ("*", "&") and inner[1].is_name:
                    found = [*found[:-1], inner[1]]  # a pointer to a function or an array
                elif self.is_function and found:
                    break
            elif token.is_name and token.text not in _NOT_DECLARED and following.text in _AFTER_A_NAME:
                found.append(token)
        return found

    @property
    def body(self) -> Sequence[Token]:
        """What is between its first braces."""
        opening = next((i for i in outermost(self.tokens) if self.tokens[i].text == "{"), len(self.tokens))
        return self.tokens[opening + 1 : after_group(self.tokens, opening) - 1]


def split(tokens: Sequence[Token]) -> Iterator[Declaration]:
    """The start of a namespace or of `extern "C" {`, its closing brace and `public:` each count as one."""
    start = 0
    while start < len(tokens):
        end = _end_of_declaration(tokens, start)
        yield Declaration(tokens[start:end])
        start = end


def _end_of_declaration(tokens: Sequence[Token], start: int) -> int:
    seen: list[int] = []
    for position in outermost(tokens, start):
        text, before = tokens[position].text, [tokens[i].text for i in seen[:2]]
        if text in (";", "}") or (text == ":" and before in (["public"], ["private"], ["protected"])):
            return position + 1
        if text == "{":
            if "namespace" in before or (len(seen) == 2 and before[0] == "extern" and before[1].startswith('"')):
                return position + 1
            end = after_group(tokens, position)
            initialises_member = end < len(tokens) and tokens[end].text in (",", "{")
            if _declares_function(tokens, seen) and not initialises_member:
                return end
        seen.append(position)
    return len(tokens)


def _declares_function(tokens: Sequence[Token], head: Sequence[int]) -> bool:
    for position in head:
        text = tokens[position].text
        if text == "operator":
            return True
        if text in ("=", "{", "typedef", "using", "static_assert"):
            return False
        if text == "(" and tokens[position - 1].text != "decltype":
            first = tokens[min(position + 1, len(tokens) - 1)].text
            return first not in ("*", "&", "-") and not first[0].isdigit()
    return False
