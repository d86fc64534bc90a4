"""What of CUDA does not run on the CPU."""

import re
from collections.abc import Sequence, Set

from fulltilt.compute.kernels.host.libraries import GROUPS
from fulltilt.compute.kernels.tokens import Token

# A C++ compiler would take these for something else, so they are refused before it sees them.
_MISLEADING = {
    "inline PTX": r"asm|__asm|__asm__",
    "dynamic parallelism": r"<<<",
    "clusters of blocks": r"__cluster_dims__",
}
_MISLEADING_CALLS = {
    "allocation in a kernel": r"malloc|calloc|free|alloca",
    "the GPU's clock": r"clock",
}
# These are unknown to it, so they explain its errors. A variable may still be called `texture`.
_UNKNOWN = {
    "textures and surfaces": r"texture|surface|cuda(Texture|Surface)Object_t|(tex|surf)([123]D|Cubemap)\w*",
    "clusters of blocks": r"this_cluster|cluster_group",
    "groups that span several GPUs": r"this_multi_grid|multi_grid_group",
    "split barriers (use `sync`)": r"barrier_(arrive|wait)|arrival_token",
    "collectives that update an atomic": r"reduce_(update|store)_async|(in|ex)clusive_scan_update",
    "invoke_one (test thread_rank() instead)": r"invoke_one(_broadcast)?",
    "tensor cores (wmma)": r"wmma|nvcuda",
    "floats of 8 bits or fewer": r"(__)?nv_(cvt_\w*)?fp[468]\w*",
    "Thrust": r"thrust",
    "CUB": r"cub",
    "libcu++": r"cuda",
    "cuRAND": r"curand\w*",
    "cuComplex": r"(make_)?cu(Float|Double)?Complex",
    "the CUDA runtime in a kernel": r"cuda[A-Z]\w+",
    "warp functions without a mask (use the `_sync` ones)": r"__(shfl(_up|_down|_xor)?|ballot|any|all)",
    "warp reductions (use shuffles)": r"__reduce_\w+_sync|__match_all_sync",
    "asynchronous copies": r"__pipeline_\w+|memcpy_async|wait_prior",
    "arithmetic with directed rounding": r"__[fd](add|sub|mul|div|rcp|sqrt|maf?)_r[zud]",
    "the GPU's clock": r"clock64|__nanosleep",
    "this maths function": r"(erfc?inv|erfcx|normcdfinv|cyl_bessel_i[01])f?",
}
_DECLARED_IN = {
    "cuda_fp16.h": r"half2?|make_half2",
    "cooperative_groups/reduce.h": r"reduce|plus|less|greater|bit_(and|or|xor)",
    "cooperative_groups/scan.h": r"(in|ex)clusive_scan",
}
_UNDECLARED = re.compile(r"declared|does not name|unknown type|no (member|template|type) named|not a member|namespace")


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
    named = undeclared_names(complaint)
    for token in tokens:
        is_blamed = (token.file, token.line) == (file, line) and token.text in named
        if is_blamed and (feature := _feature(token.text, _UNKNOWN)):
            return _refusal(feature, token)
    return None


def undeclared_names(complaint: str) -> set[str]:
    """The names in a complaint about something that the compiler does not know. Any other complaint has none."""
    quoted = re.findall(r"'([^']*)'", complaint.partition("did you mean")[0]) if _UNDECLARED.search(complaint) else []
    return set(re.findall(r"\w+", " ".join(quoted)))


def header_that_declares(name: str, words: Set[str]) -> str | None:
    """`words` are the kernel's."""
    header = _feature(name, _DECLARED_IN)
    return header if header and (GROUPS in words or not header.startswith(GROUPS)) else None


def _feature(word: str, table: dict[str, str]) -> str | None:
    return next((feature for feature, pattern in table.items() if re.fullmatch(pattern, word)), None)


def _refusal(feature: str, token: Token) -> str:
    return f"the CPU does not run {feature}, here `{token.text}`. Do without it, or choose a CUDA device."


def _relies_on_lockstep(tokens: Sequence[Token]) -> tuple[Token, str] | None:
    words = {token.text for token in tokens}
    is_ordered = not words.isdisjoint(("__syncwarp", "__threadfence"))
    if "__shared__" in words and "volatile" in words and not is_ordered and not _syncs_a_tile(tokens):
        return next(token for token in tokens if token.text == "volatile"), (
            "`volatile` with shared memory and no __syncwarp() relies on the threads of a warp running in lockstep, "
            "which neither the CPU nor a GPU since Volta promises. "
            "Put __syncwarp() between the reads and the writes, or remove `volatile`."
        )
    return None


def _syncs_a_tile(tokens: Sequence[Token]) -> bool:
    """Syncing the block does not count, since code that relies on lockstep does that in its earlier steps."""
    code = " ".join(token.text for token in tokens)
    if not re.search(r"\b(\w+_partition|coalesced_threads)\b", code):
        return False
    blocks = re.findall(r"\bthread_block (?:const )?(?:& )?(\w+)|(\w+) = (?:\w+ :: )*(?=this_thread_block\b)", code)
    synced = re.findall(r"(\w+) \. sync \(|\bsync \( (\w+) \)", code)
    return bool(set(map("".join, synced)) - set(map("".join, blocks)))
