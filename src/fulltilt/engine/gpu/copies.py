"""Copies of a model's tensors that are cheap to refresh: a few kernels for all, and not one for each."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Copies:
    """Goes by name, since a model may replace, make or grow a buffer as it runs."""

    def __init__(self) -> None:
        self._copies: dict[str, Tensor] = {}

    def save(self, named: Iterable[tuple[str, Tensor]]) -> None:
        pairs = []
        for name, tensor in named:
            if self._fits(name, tensor):
                pairs.append((self._copies[name], tensor))
            elif not nn.parameter.is_lazy(tensor):
                self._copies[name] = tensor.detach().clone()
        _copy(pairs)

    def restore(self, named: Iterable[tuple[str, Tensor]]) -> None:
        # An expanded tensor cannot be written to, so it has not changed.
        _copy([(t, self._copies[name]) for name, t in named if self._fits(name, t) and not _is_expanded(t)])

    def _fits(self, name: str, tensor: Tensor) -> bool:
        return name in self._copies and self._copies[name].shape == tensor.shape


def _is_expanded(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and (0, True) in zip(
        tensor.stride(), (n > 1 for n in tensor.shape), strict=True
    )


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    by_type = defaultdict(list)
    for target, source in pairs:
        by_type[target.dtype].append((target, source))
    with torch.no_grad():
        for group in by_type.values():
            torch._foreach_copy_([target for target, _ in group], [source for _, source in group])
