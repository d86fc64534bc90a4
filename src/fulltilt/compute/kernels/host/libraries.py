"""Which of our headers stand in for the ones that a kernel includes. Each takes time to compile, so few are chosen."""

import re
from collections.abc import Set

GROUPS = "cooperative_groups"
# The standard headers that device code has a use for.
STANDARD = {
    *("algorithm", "array", "cstddef", "cstdint", "cstdio", "cstring", "functional", "initializer_list", "limits"),
    "tuple",
}
_COLLECTIVES = {f"{GROUPS}/reduce.h", f"{GROUPS}/scan.h"}
_BRINGS_HALF = re.compile(rf"(cuda_(fp|bf)\d+|mma|cublas\w*|cudnn\w*|{GROUPS}.*)\.h(pp)?|(cub|torch|ATen|c10)/.*")
# A file that includes none of those may use these names for something else.
_SHORT_HALF = re.compile(
    r"half2?|make_half2|h2?(ceil|floor|rint|trunc|r?sqrt|rcp|exp(2|10)?|log(2|10)?|sin|cos|tanh(_approx)?)"
)
_HALF = re.compile(r"__\w*half\w*|nv_half2?|CUDART_\w+_FP16")
_BFLOAT16 = re.compile(r"(__|nv_|make_)\w*bfloat16\w*|CUDART_\w+_BF16")
_WAITS = re.compile(r"__syncthreads\w*|__syncwarp|__\w+_sync|__activemask")
_GROUP_WAITS = re.compile(
    r"sync|shfl\w*|any|all|ballot|match_(any|all)|reduce|(in|ex)clusive_scan|coalesced_threads|(labeled|binary)_partition"
)


def headers_to_include(words: Set[str], included: Set[str]) -> list[str]:
    """`words` are those of the kernel and of what it uses, and `included` are the system's headers that it names."""
    may_mean_half = any(map(_BRINGS_HALF.fullmatch, included)) and _has(words, _SHORT_HALF)
    is_needed = {
        **dict.fromkeys(sorted(STANDARD & included), "std" in words),
        "cuda/prelude.h": True,
        "cuda/half.h": may_mean_half or _has(words, _HALF),
        "cuda/bfloat16.h": _has(words, _BFLOAT16),
        "cuda/groups.h": GROUPS in words,
        "cuda/collectives.h": GROUPS in words and not _COLLECTIVES.isdisjoint(included),
    }
    return [name for name in is_needed if is_needed[name]]


def threads_may_wait(words: Set[str]) -> bool:
    return _has(words, _WAITS) or (GROUPS in words and _has(words, _GROUP_WAITS))


def _has(words: Set[str], pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, words))
