"""Picks out of a file what one kernel needs, which leaves out the host code and the other kernels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fulltilt.compute.kernels.splitting import CLASS_KEYS, Declaration, split
from fulltilt.compute.kernels.tokens import Token

_MARKED = {"__global__", "__device__", "__constant__", "__shared__", "__managed__"}
FOR_THE_DEVICE = {*_MARKED, "constexpr"}
_FOR_BOTH = {*CLASS_KEYS, "typedef", "using", "namespace", "const"}
_CALLED_BY_RANGE_FOR = ("begin", "end")


def needed_tokens(
    tokens: Sequence[Token], wanted: Iterable[str], *, every_kernel: bool = False, namespaces: Iterable[str] = ()
) -> list[Token]:
    """The declarations that the wanted names lead to. They go by name alone, so every overload comes along.

    `namespaces` are those that the compiler has, apart from `std`.
    """
    declarations = list(split(tokens))
    known = {"std", *namespaces}.union(*(each.words for each in declarations if _opens_scope(each)))
    for declaration in declarations:
        match [token.text for token in declaration.head]:
            case ["namespace", alias, "=", *_, meaning, ";"] if meaning in known:
                known.add(alias)
    by_name: dict[str, list[Declaration]] = defaultdict(list)
    pending = []
    for declaration in declarations:
        if _is_always_needed(declaration, known) or (every_kernel and _is_marked(declaration)):
            pending.append(declaration)
        elif _device_may_use(declaration):
            for name in _names(declaration):
                by_name[name].append(declaration)
    pending += [declaration for name in (*wanted, *_CALLED_BY_RANGE_FOR) for declaration in by_name.pop(name, [])]
    kept: set[Token] = set()
    while pending:
        for token in _without_host_members(pending.pop()):
            kept.add(token)
            pending += by_name.pop(token.text, [])
    return [token for token in tokens if token in kept]


def _is_marked(declaration: Declaration) -> bool:
    # Braces that only balance after preprocessing can put a kernel inside what came before it.
    return bool(declaration.words & _MARKED) or any(token.text == "__global__" for token in declaration.tokens)


def _opens_scope(declaration: Declaration) -> bool:
    return declaration.tokens[-1].text == "{"


def _is_always_needed(declaration: Declaration, namespaces: set[str]) -> bool:
    texts = [token.text for token in declaration.tokens]
    if texts[:2] == ["using", "namespace"]:
        return texts[-2] in namespaces
    if "operator" in declaration.words:  # it is used without being named
        return _device_may_use(declaration) and _owner(declaration) is None
    return _opens_scope(declaration) or texts in (["}"], [";"]) or texts[0] == "static_assert"


def _device_may_use(declaration: Declaration) -> bool:
    allowed = FOR_THE_DEVICE if declaration.is_function else FOR_THE_DEVICE | _FOR_BOTH
    return not declaration.words.isdisjoint(allowed)


def _owner(declaration: Declaration) -> str | None:
    """The class or namespace before the name of a function that is defined outside it."""
    texts = [token.text for token in declaration.head]
    end = next((i for i, text in enumerate(texts) if text in ("(", "operator")), 0)
    before = [text for text in texts[: end + (texts[end : end + 1] == ["operator"])] if text != "~"]
    return before[-3] if len(before) >= 3 and before[-2] == "::" else None


def _names(declaration: Declaration) -> Iterator[str]:
    yield from (token.text for token in declaration.names)
    if declaration.is_function and (owner := _owner(declaration)):
        yield owner
    if "enum" in declaration.words:
        yield from (token.text for token in declaration.body if token.is_name)


def _without_host_members(declaration: Declaration) -> Iterator[Token]:
    if declaration.is_function or declaration.words.isdisjoint(("struct", "class", "union")):
        yield from declaration.tokens
        return
    body = declaration.body
    inside = set(body)
    yield from (token for token in declaration.tokens if token not in inside)
    for member in split(body):
        if not member.is_function or _device_may_use(member) or member.words & {"default", "delete"}:
            yield from _without_host_members(member)
