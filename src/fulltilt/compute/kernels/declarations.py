"""Cuts a file's tokens into the declarations that stand outside any function."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fulltilt.compute.kernels.preprocessing import Tokens

Scope = tuple[str, ...]

_CLOSING = {"(": ")", "[": "]", "{": "}"}
_ATTRIBUTES = {"__attribute__", "__declspec", "__launch_bounds__", "__maxnreg__", "__cluster_dims__"}
_ATTRIBUTES |= {"__align__", "alignas", "_Pragma"}
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod,
    ast.Div: operator.floordiv, ast.RShift: operator.rshift, ast.LShift: lambda a, b: a << min(b, 64),
}


@dataclass(frozen=True)
class Declaration:
    scope: Scope  # its namespaces
    tokens: Tokens  # without attributes, and without a function's body
    has_body: bool = False


def declarations(tokens: Tokens) -> Iterator[Declaration]:
    scopes: list[Scope] = [()]
    head: Tokens = []
    at = 0
    while at < len(tokens):
        token, after = tokens[at], closing_of(tokens, at) + 1
        if token in _ATTRIBUTES:
            after = closing_of(tokens, at + 1) + 1
        elif token == "{" and ("namespace" in head[:2] or (len(head) == 2 and head[0] == "extern")):
            names = head[head.index("namespace") + 1 :] if "namespace" in head else []
            scopes.append(scopes[-1] + tuple(name for name in names if name != "::"))
            head, after = [], at + 1
        elif token == "}":
            scopes, head = scopes[:-1] or scopes, []
        elif token == ";" or (token == "{" and ")" in head and _is_function(head)):
            if head:
                yield Declaration(scopes[-1], head, token == "{")
            head = []
        elif tokens[at : at + 2] != ["[", "["]:
            head += _without_attributes(tokens[at:after]) if token == "(" else tokens[at:after]
        at = after


def closing_of(tokens: Tokens, at: int) -> int:
    """Where the bracket at `at` closes, or the end if it never does. For any other token, `at`."""
    if at >= len(tokens) or (opening := tokens[at]) not in _CLOSING:
        return at
    depth = 0
    for index in range(at, len(tokens)):
        depth += (tokens[index] == opening) - (tokens[index] == _CLOSING[opening])
        if not depth:
            return index
    return len(tokens)


def split(tokens: Tokens, separator: str) -> list[Tokens]:
    """At each separator outside brackets, those of templates included."""
    parts: list[Tokens] = [[]]
    at = angles = 0
    while at < len(tokens):
        token, after = tokens[at], closing_of(tokens, at) + 1
        opens = token == "<" and "=" not in parts[-1] and ">" in tokens[at:]
        angles = max(0, angles + opens - (token == ">"))
        if token == separator and not angles:
            parts.append([])
        else:
            parts[-1] += tokens[at:after]
        at = after
    return parts


def template_head(tokens: Tokens) -> tuple[list[Tokens] | None, Tokens]:
    """The parameters in a leading `template <...>`, if there is one, and the rest."""
    if tokens[:2] != ["template", "<"]:
        return None, tokens
    at = depth = 1
    while depth and (at := closing_of(tokens, at) + 1) < len(tokens):
        depth += (tokens[at] == "<") - (tokens[at] == ">")
    return [part for part in split(tokens[2:at], ",") if part], tokens[at + 1 :]


def whole_number(tokens: Tokens, value_of: Callable[[str], int | None]) -> int | None:
    """The value of an array's extent, if it is plain arithmetic on numbers and known constants."""

    def evaluate(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name) if (known := value_of(name)) is not None:
                return known
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](evaluate(left), evaluate(right))
        raise ValueError

    text = "".join(re.sub(r"^(\d\w*?)[uUlL]+$", r"\1", token) for token in tokens)
    try:
        return evaluate(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, LookupError, ArithmeticError, RecursionError, MemoryError):
        return None


def _is_function(head: Tokens) -> bool:
    _, rest = template_head(head)
    return "operator" in rest or (len(split(rest, "=")) == 1 and rest[:1] not in (["typedef"], ["enum"]))


def _without_attributes(tokens: Tokens) -> Tokens:
    kept, at = [], 0
    while at < len(tokens):
        if tokens[at] in _ATTRIBUTES or tokens[at : at + 2] == ["[", "["]:
            at = closing_of(tokens, at + (tokens[at] in _ATTRIBUTES))
        else:
            kept.append(tokens[at])
        at += 1
    return kept
