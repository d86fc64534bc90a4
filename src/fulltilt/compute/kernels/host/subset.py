"""What of CUDA does not run on the CPU."""

import re
from collections.abc import Sequence

from fulltilt.compute.kernels.tokens import Token

# These mean something to a C++ compiler too, so they are refused before it sees them.
_MISLEADING = {
    "inline PTX": r"asm|__asm|__asm__",
    "dynamic parallelism": r"<<<",
}
_MISLEADING_CALLS = {
    "allocation in a kernel": r"malloc|calloc|free|alloca",
    "the GPU's clock": r"clock",
}
# These are unknown to it, so they explain its errors. A variable may still be called `half`.
_UNKNOWN = {
    "textures and surfaces": r"texture|surface|cuda(Texture|Surface)Object_t|(tex|surf)([123]D|Cubemap)\w*",
    "cooperative groups": r"cooperative_groups|this_(thread_block|grid|cluster)|thread_block(_tile)?|coalesced_threads",
    "tensor cores (wmma)": r"wmma|nvcuda",
    "half-precision types": r"(__)?half2?|(__)?nv_(bfloat16|fp[468])\w*|__\w*(2half|half2|bfloat16)\w*",
    "Thrust": r"thrust",
    "CUB": r"cub",
    "libcu++": r"cuda",
    "cuRAND": r"curand\w*",
    "cuComplex": r"(make_)?cu(Float|Double)?Complex",
    "the CUDA runtime in a kernel": r"cuda[A-Z]\w+",
    "warp functions without a mask (use the `_sync` ones)": r"__(shfl(_up|_down|_xor)?|ballot|any|all)",
    "warp reductions (use shuffles)": r"__reduce_\w+_sync|__match_all_sync",
    "asynchronous copies": r"__pipeline_\w+",
    "arithmetic with directed rounding": r"__[fd](add|sub|mul|div|rcp|sqrt|maf?)_r[zud]",
    "the GPU's clock": r"clock64|__nanosleep",
    "this maths function": r"(erfc?inv|erfcx|normcdfinv|cyl_bessel_i[01])f?",
}


def first_refused(tokens: Sequence[Token]) -> tuple[Token, str] | None:
    """The first token that must not reach the compiler, and why."""
    for previous, token, following in zip(tokens, tokens[1:], tokens[2:], strict=False):
        is_call = following.text == "(" and previous.text not in (".", "->", "void")
        feature = _feature(token.text, _MISLEADING) or (is_call and _feature(token.text, _MISLEADING_CALLS))
        if token.text == "new" and following.text != "(":
            feature = "allocation in a kernel"
        if feature and previous.text != "operator":
            return token, _refusal(feature, token)
    return _relies_on_lockstep(tokens)


def first_unknown(tokens: Sequence[Token], file: str, line: int, complaint: str) -> str | None:
    """Why the compiler complained about this line, if it has a part of CUDA that we lack."""
    if not re.search(r"declared|does not name|unknown type|no (member|template) named|namespace", complaint):
        return None
    named = set(re.findall(r"\w+", " ".join(re.findall(r"'([^']*)'", complaint.partition("did you mean")[0]))))
    for token in tokens:
        is_blamed = (token.file, token.line) == (file, line) and token.text in named
        if is_blamed and (feature := _feature(token.text, _UNKNOWN)):
            return _refusal(feature, token)
    return None


def _feature(word: str, table: dict[str, str]) -> str | None:
    return next((feature for feature, pattern in table.items() if re.fullmatch(pattern, word)), None)


def _refusal(feature: str, token: Token) -> str:
    return f"the CPU does not run {feature}, here `{token.text}`. Do without it, or choose a CUDA device."


def _relies_on_lockstep(tokens: Sequence[Token]) -> tuple[Token, str] | None:
    words = {token.text for token in tokens}
    if "__shared__" in words and "volatile" in words and words.isdisjoint(("__syncwarp", "__threadfence")):
        return next(token for token in tokens if token.text == "volatile"), (
            "`volatile` with shared memory and no __syncwarp() relies on the threads of a warp running in lockstep, "
            "which neither the CPU nor a GPU since Volta promises. "
            "Put __syncwarp() between the reads and the writes, or remove `volatile`."
        )
    return None
