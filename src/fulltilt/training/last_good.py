"""A copy of the latest weights known to be good, to fall back on when training diverges."""

import cmath

import torch
from torch import Tensor, nn

# Copying a large model takes about a tenth as long as a step, so it is not done at every step.
_ALWAYS_COPY_BYTES = 1 << 20
_MAX_GAP = 25


class LastGoodWeights:
    """Holds parameters and buffers that were finite and gave a finite loss.

    For a large model the copy lags by at most 25 steps, and by at most a tenth of the steps taken.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies = {name: tensor.clone() for name, tensor in self._tensors().items()}
        # A buffer such as an attention mask is infinite on purpose.
        self._exempt = {name for name, buffer in model.named_buffers() if not _is_finite(buffer)}
        self._is_small = sum(copy.nbytes for copy in self._copies.values()) <= _ALWAYS_COPY_BYTES
        self.updates = 0  # how many optimizer updates the copy has had

    def is_due(self, updates: int) -> bool:
        return self._is_small or updates - self.updates >= min(_MAX_GAP, updates // 10)

    def model_is_finite(self) -> bool:
        return all(_is_finite(tensor) for name, tensor in self._tensors().items() if name not in self._exempt)

    def remember(self, updates: int) -> None:
        for name, tensor in self._tensors().items():
            if name in self._copies and self._copies[name].shape == tensor.shape:
                self._copies[name].copy_(tensor)
            else:  # a buffer that the model makes or grows as it runs
                self._copies[name] = tensor.clone()
        self.updates = updates

    def restore(self) -> None:
        for name, tensor in self._tensors().items():
            if name in self._copies and self._copies[name].shape == tensor.shape:
                tensor.copy_(self._copies[name])

    def _tensors(self) -> dict[str, Tensor]:
        named = [*self._model.named_parameters(), *self._model.named_buffers()]
        return {name: tensor.detach() for name, tensor in named}


def _is_finite(tensor: Tensor) -> bool:
    # The sum is the quick test; it can overflow, so the exact one has the last word.
    return cmath.isfinite(tensor.sum().item()) or bool(torch.isfinite(tensor).all())
