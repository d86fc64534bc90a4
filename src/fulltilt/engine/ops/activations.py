"""The activation functions that the kernels have."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt._native import ActivationKind
from fulltilt.engine.graph.symbols import fixed


@dataclass(frozen=True, eq=False)
class Activation:
    kind: ActivationKind
    # The bounds of a clamp, if it has them. `first` is also the slope of leaky ReLU and the alpha of ELU.
    first: float | None = None
    second: float | None = None
    # Whether the backward pass works from the output. It does so only where PyTorch's does, because the output then
    # takes no more memory, and a model cannot be changing it in place.
    keeps_output: bool = False

    @property
    def never_falls(self) -> bool:
        """If so, the maximum of its outputs is its output at the maximum."""
        if self.kind in (ActivationKind.leaky_relu, ActivationKind.elu):
            return self._parameter > 0
        return self.kind in (ActivationKind.clamp, ActivationKind.tanh, ActivationKind.sigmoid)

    @property
    def _parameter(self) -> float:
        return self.first or 0.0

    @property
    def bounds(self) -> tuple[float, float]:
        """As the kernels take them."""
        return math.nan if self.first is None else self.first, math.nan if self.second is None else self.second

    def fields(self) -> tuple[ActivationKind, float, float]:
        """Those of the kernels' `Activation`."""
        return self.kind, *self.bounds

    def reference(self, x: Tensor) -> Tensor:
        first, second = fixed((self._parameter, self.second))
        match self.kind:
            case ActivationKind.clamp:
                return torch.relu(x) if second is None else F.hardtanh(x, first, second)
            case ActivationKind.leaky_relu:
                return F.leaky_relu(x, first)
            case ActivationKind.elu:
                return F.elu(x, first)
            case ActivationKind.tanh:
                return torch.tanh(x)
            case ActivationKind.sigmoid:
                return torch.sigmoid(x)
            case ActivationKind.silu:
                return F.silu(x)
            case ActivationKind.gelu:
                return F.gelu(x)
            case ActivationKind.gelu_tanh:
                return F.gelu(x, approximate="tanh")
            case ActivationKind.hardswish:
                return F.hardswish(x)


IDENTITY = Activation(ActivationKind.clamp)
RELU = Activation(ActivationKind.clamp, 0.0, keeps_output=True)
TANH = Activation(ActivationKind.tanh, keeps_output=True)
SIGMOID = Activation(ActivationKind.sigmoid, keeps_output=True)
