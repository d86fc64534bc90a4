"""The activation functions that the kernels have."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt import _native
from fulltilt._native import Curve


@dataclass(frozen=True)
class Activation:
    curve: Curve
    # The bounds of a clamp, if it has them. `first` is also the slope of leaky ReLU and the alpha of ELU.
    first: float | None = None
    second: float | None = None
    # Whether the backward pass works from the output. It does so only where PyTorch's does, because the output then
    # takes no more memory, and a model cannot be changing it in place.
    keeps_output: bool = False

    @property
    def never_falls(self) -> bool:
        """If so, the maximum of its outputs is its output at the maximum."""
        if self.curve in (Curve.leaky_relu, Curve.elu):
            return self._parameter > 0
        return self.curve in (Curve.clamp, Curve.tanh, Curve.sigmoid)

    @property
    def _parameter(self) -> float:
        return self.first or 0.0

    def native(self) -> _native.Activation:
        return _native.Activation(self.curve, *(math.nan if v is None else v for v in (self.first, self.second)))

    def reference(self, x: Tensor) -> Tensor:
        match self.curve:
            case Curve.clamp:
                return torch.relu(x) if self.second is None else F.hardtanh(x, self._parameter, self.second)
            case Curve.leaky_relu:
                return F.leaky_relu(x, self._parameter)
            case Curve.elu:
                return F.elu(x, self._parameter)
            case Curve.tanh:
                return torch.tanh(x)
            case Curve.sigmoid:
                return torch.sigmoid(x)
            case Curve.silu:
                return F.silu(x)
            case Curve.gelu:
                return F.gelu(x)
            case Curve.gelu_tanh:
                return F.gelu(x, approximate="tanh")
            case Curve.hardswish:
                return F.hardswish(x)

    def reference_backward(self, output: Tensor, upstream: Tensor) -> Tensor:
        """The gradient, for an activation that keeps its output."""
        match self.curve:
            case Curve.clamp:
                return torch.where(output <= 0, 0, upstream)
            case Curve.leaky_relu:
                return torch.where(output > 0, upstream, self._parameter * upstream)
            case Curve.elu:
                return torch.where(output > 0, upstream, (output + self._parameter) * upstream)
            case Curve.tanh:
                return (1 - output * output) * upstream
            case _:
                return output * (1 - output) * upstream


IDENTITY = Activation(Curve.clamp)
RELU = Activation(Curve.clamp, 0.0, keeps_output=True)
