"""The declarations that stand outside any function, as words, and the tools to take one apart."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fulltilt.compute.kernels import splitting
from fulltilt.compute.kernels.preprocessing import Tokens
from fulltilt.compute.kernels.tokens import Token

Scope = tuple[str, ...]

_CLOSING = {"(": ")", "[": "]", "{": "}"}
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Mod: operator.mod,
    ast.Div: operator.floordiv,
    ast.RShift: operator.rshift,
    ast.LShift: lambda a, b: a << min(b, 64),
}


@dataclass(frozen=True)
class Declaration:
    scope: Scope  # its namespaces
    tokens: Tokens  # without attributes, and without a function's body
    has_body: bool = False


def declarations(tokens: Sequence[Token]) -> Iterator[Declaration]:
    scopes: list[Scope] = [()]
    for each in splitting.split(tokens):
        *head, last = (token.text for token in each.tokens)
        if last == "{":
            names = head[head.index("namespace") + 1 :] if "namespace" in head else []
            scopes.append(scopes[-1] + tuple(name for name in names if name != "::"))
        elif last == "}" and not each.is_function:
            scopes = scopes[:-1] or scopes
        elif head := _without_attributes(head if last == ";" else head[: len(head) - len(each.body) - 1]):
            yield Declaration(scopes[-1], head, last != ";")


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
            case ast.Name() | ast.Attribute() if (known := value_of(ast.unparse(node).replace(".", "::"))) is not None:
                return known
            case ast.BinOp(left, op, right):
                return _OPERATORS[type(op)](evaluate(left), evaluate(right))
        raise ValueError

    text = "".join(re.sub(r"^(\d\w*?)[uUlL]+$", r"\1", token) for token in tokens)
    try:
        return evaluate(ast.parse(text.replace("::", "."), mode="eval").body)
    except (SyntaxError, ValueError, LookupError, ArithmeticError, RecursionError, MemoryError):
        return None


def _without_attributes(tokens: Tokens) -> Tokens:
    kept, at = [], 0
    while at < len(tokens):
        if tokens[at] in splitting.ATTRIBUTES or tokens[at : at + 2] == ["[", "["]:
            at = closing_of(tokens, at + (tokens[at] in splitting.ATTRIBUTES))
        else:
            kept.append(tokens[at])
        at += 1
    return kept
