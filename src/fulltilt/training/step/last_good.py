"""A copy of the latest weights known to be good, to fall back on when training diverges."""

import cmath

import torch
from torch import Tensor, nn

from fulltilt.engine import internals
from fulltilt.engine.saved_tensors import SavedTensors

_MAX_GAP = 50  # checking and copying a small model takes longer than its step


class LastGoodWeights:
    """Holds parameters and buffers that were finite and gave a finite loss, at most a tenth of the steps ago."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies = SavedTensors(lambda: self._tensors().items())
        # A buffer such as an attention mask is infinite on purpose.
        self._exempt = {name for name, buffer in model.named_buffers() if not _is_finite(buffer)}
        self._is_on_cpu = all(tensor.is_cpu for tensor in self._tensors().values())
        self._copies.save()
        self.updates = 0  # how many optimizer updates the copy has had

    def is_due(self, updates: int) -> bool:
        return updates - self.updates >= min(_MAX_GAP, updates // 10)

    def model_is_finite(self) -> bool:
        return self._are_finite(self._tensors())

    def remember(self, updates: int) -> bool:
        """Only if the model is finite. Returns whether it is."""
        if is_finite := self._are_finite(tensors := self._tensors()):
            self._copies.save(tensors.items())
            self.updates = updates
        return is_finite

    def restore(self) -> None:
        self._copies.restore()

    def _are_finite(self, named: dict[str, Tensor]) -> bool:
        tensors = [tensor for name, tensor in named.items() if name not in self._exempt]
        return (not self._is_on_cpu and _have_finite_norms(tensors)) or all(map(_is_finite, tensors))

    def _tensors(self) -> dict[str, Tensor]:
        named = [*self._model.named_parameters(), *self._model.named_buffers()]
        return {name: tensor.detach() for name, tensor in named}


def _have_finite_norms(tensors: list[Tensor]) -> bool:
    """A quick test of them all, which waits for the device once. Like the sum, it can overflow."""
    inexact = [tensor for tensor in tensors if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex())]
    norms = internals.foreach_norm(inexact) if inexact else []
    return not norms or bool(torch.stack([norm.to(norms[0].device) for norm in norms]).isfinite().all())


def _is_finite(tensor: Tensor) -> bool:
    # The sum is the quick test; it can overflow, so the exact one has the last word.
    return cmath.isfinite(tensor.sum().item()) or bool(torch.isfinite(tensor).all())
