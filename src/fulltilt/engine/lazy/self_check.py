"""Tries on this release of PyTorch what placeholders rely on. A name that still exists may have changed its ways."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt.engine import context
from fulltilt.engine.lazy import boundaries  # noqa: F401  (it adds the patches)
from fulltilt.engine.lazy.session import Session


def find_fault() -> str | None:
    with ThreadPoolExecutor(1) as thread:  # outside whatever modes the caller is in
        return thread.submit(_find_fault).result()


def _find_fault() -> str | None:
    readers: dict[str, Callable[[Tensor], Tensor]] = {
        "a call": lambda x: x.flip(0).flip(0) * 2,
        "an autograd.Function": _Double.apply,  # looked up before the session, as libraries do
        "another thread": _double_on_another_thread,
    }
    session = Session([])
    for name, double in readers.items():
        if not _keeps_the_gradient(session, double):
            return f"gives other results for {name} on the engine"
    return None if _is_marked_for_numpy() else "does not mark the memory that NumPy shares"


def _keeps_the_gradient(session: Session, double: Callable[[Tensor], Tensor]) -> bool:
    def model(x: Tensor) -> Tensor | None:
        placeholder = x + 1
        return double(placeholder) if _native.trace_of(placeholder) is session.trace else None

    x = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3).requires_grad_()
    if (result := session.run(model, (x,), {})) is None:
        return False
    found: Any = torch.autograd.grad(result.sum(), x, allow_unused=True)[0]
    return torch.equal(result, 2 * x + 2) and found is not None and bool((found == 2).all())


def _is_marked_for_numpy() -> bool:
    tensor = torch.zeros(1, device="cpu")
    tensor.numpy()
    return not tensor.untyped_storage().resizable()


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        assert context.is_inside_autograd_function()
        return 2 * x

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return 2 * upstream


def _double_on_another_thread(x: Tensor) -> Tensor:
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.mul, x, 2).result()
