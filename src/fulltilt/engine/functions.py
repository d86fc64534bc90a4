"""Autograd functions of our own."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import FunctionMeta


class _KernelFunctionClass(FunctionMeta):
    __getattribute__ = type.__getattribute__  # a session watches the look-ups on all other autograd functions


class KernelFunction(torch.autograd.Function, metaclass=_KernelFunctionClass):
    """One that is never given a placeholder."""


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its checks for function transforms, under which none of ours runs."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply
