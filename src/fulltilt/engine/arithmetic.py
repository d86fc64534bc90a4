"""Whether the calls that a model makes now may trade float32's accuracy for speed, as `precision="fast"` lets them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from fulltilt.engine import extension

is_fast: ContextVar[bool] = ContextVar("is_fast", default=False)


@contextmanager
def fast(allowed: bool = True) -> Iterator[None]:
    token = is_fast.set(allowed)
    try:
        yield
    finally:
        is_fast.reset(token)


def wants_integers() -> bool:
    """Whether products that are large enough should run in 16-bit integers. The extension must be loaded."""
    return is_fast.get() and processor_gains()


def processor_gains() -> bool:
    return extension.kernels.gains_from_integers()


def wants_bfloat16() -> bool:
    """Whether large matrix products should run on the processor's bfloat16 matrix unit."""
    return is_fast.get() and has_bfloat16_unit()


def cpu_features() -> Mapping[str, Any]:
    """Empty for an older torch, which cannot tell."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


@cache
def has_bfloat16_unit() -> bool:
    """AMX's or Arm's. AVX-512's bfloat16 is no quicker than its integers, which are more accurate."""
    features = cpu_features()
    return torch.backends.mkldnn.is_available() and bool(features.get("amx_bf16") or features.get("bf16"))


@contextmanager
def multiplying_in_bfloat16() -> Iterator[None]:
    """Let oneDNN round the float32 operands of matrix products."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before
