"""Muon (Jordan et al., 2024): momentum whose update has all its singular values near 1."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulltilt.engine import entry

# Jordan's quintic, which is as steep at 0 as it can be while it stays near 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS = 3


class Muon(Optimizer):
    """For filters that a norm follows. Their size then means nothing, so it is held, and `lr` is a relative step.

    On the CPU, the products of all the filters run as one plan.
    """

    def __init__(self, params: Iterable[nn.Parameter], lr: float, momentum: float) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})
        self._runner = entry.new_runner()

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [each for each in group["params"] if each.grad is not None]
            directions = [self._nesterov(each, group["momentum"]).flatten(1) for each in weights]
            for weight, update in zip(weights, self._orthogonalised(directions), strict=True):
                weight.mul_(math.sqrt(len(weight)) / torch.linalg.vector_norm(weight))
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"])

    def _nesterov(self, weight: Any, momentum: float) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        mean = torch.add(weight.grad, state["momentum_buffer"], alpha=momentum, out=state["momentum_buffer"])
        return torch.add(weight.grad, mean, alpha=momentum).contiguous()

    def _orthogonalised(self, matrices: list[Tensor]) -> list[Tensor]:
        def each(*matrices: Tensor) -> list[Tensor]:
            return list(map(orthogonalised, matrices))

        if self._runner is None:
            return each(*matrices)
        self._runner.load_state_dict({})  # with no past it never steps aside, so a resumed run rounds alike
        return self._runner.run(each, matrices, {}, False)  # type: ignore[no-any-return]


def orthogonalised(matrix: Tensor) -> Tensor:
    """By Newton and Schulz's iteration, run on the small Gram matrix, so that only two products have the long side."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / (matrix.square().sum().sqrt() + 1e-12)
    gram, identity = matrix @ matrix.T, torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    whole = factor = _A * identity + _B * gram + _C * (gram @ gram)
    for _ in range(_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _A * identity + _B * gram + _C * (gram @ gram)
        whole = factor @ whole
    return whole @ matrix
