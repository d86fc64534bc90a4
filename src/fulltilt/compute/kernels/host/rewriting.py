"""Turns CUDA's qualifiers and shared variables into plain C++."""

from collections.abc import Sequence

from fulltilt.compute.kernels.splitting import Declaration, after_group, outermost
from fulltilt.compute.kernels.tokens import Token

_REPLACEMENTS = {
    **dict.fromkeys(("__global__", "__device__", "__host__", "__constant__", "__managed__", "__grid_constant__"), ""),
    **dict.fromkeys(("__noinline__", "register"), ""),
    # Another thread writes through the same pointer during a barrier, which C++ would take it to rule out.
    **dict.fromkeys(("__restrict__", "__restrict"), ""),
    "__forceinline__": "inline",
}


def rewrite(tokens: Sequence[Token], *, check: bool) -> None:
    """Sets the tokens' replacements."""
    for position, token in enumerate(tokens):
        if token.text in _REPLACEMENTS:
            token.replacement = _REPLACEMENTS[token.text]
            if token.text == "__forceinline__" and "inline" in _statement_at(tokens, position).words:
                token.replacement = ""
        elif token.text in ("__launch_bounds__", "__maxnreg__"):
            attribute = tokens[position : after_group(tokens, position + 1)]
            for each in attribute:
                each.replacement = ""
            body = next((tokens[i] for i in outermost(tokens, position) if tokens[i].text in ("{", ";")), token)
            if token.text == "__launch_bounds__" and body.text == "{":
                bounds = "".join(each.space + each.text for each in attribute[2:])
                body.replacement = f"{{ fulltilt::require_bounds(__FILE__, {token.line}, {bounds};"
        elif token.text == "__align__":
            token.replacement = "__attribute__((aligned"
            tokens[after_group(tokens, position + 1) - 1].replacement = ")))"
        elif token.text == "__shared__":
            _rewrite_shared(_statement_at(tokens, position), token, check)


def _statement_at(tokens: Sequence[Token], position: int) -> Declaration:
    start = position
    while start > 0 and tokens[start - 1].text not in (";", "{", "}", ":"):
        start -= 1
    end = next((i for i in outermost(tokens, start) if tokens[i].text == ";"), len(tokens))
    return Declaration(tokens[start : end + 1])


def _rewrite_shared(declaration: Declaration, qualifier: Token, check: bool) -> None:
    """A core runs one block at a time, so what belongs to a block can belong to the core's thread."""
    is_dynamic = "extern" in declaration.words
    for token in declaration.head:
        if token.text in ("static", "extern"):
            token.replacement = ""
    if not (is_dynamic or check):
        qualifier.replacement = "static thread_local"
        return
    # The declaration becomes that of a type, and the variable follows it.
    qualifier.replacement, variables = "typedef", ";"
    head = declaration.head
    for name in declaration.names:
        if head[head.index(name) + 1].text == "{":  # a struct's tag
            continue
        name.replacement = kind = f"fulltilt_type_of_{name.text}"
        if is_dynamic:
            memory = f"static_cast<std::decay_t<{kind}>>(fulltilt::dynamic_shared())"
            variables += f" FULLTILT_PER_CORE auto* const {name.text} = {memory};"
        else:
            variables += f" static fulltilt::CheckedShared<{kind}> fulltilt_room_for_{name.text};"
            variables += f' static auto& {name.text} = fulltilt_room_for_{name.text}.declare("{name.text}");'
    declaration.tokens[-1].replacement = variables
