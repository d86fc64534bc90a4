"""One training step: forward, loss, backward and update."""

from collections.abc import Callable
from operator import methodcaller
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from fulltilt.engine import extension
from fulltilt.engine.accelerate import CapturedModel

Loss = Callable[[Any, Any], Tensor]


class SplitStep:
    """A step in two halves, for a loop that looks at the loss before it changes the weights."""

    def __init__(self, model: nn.Module, loss_fn: Loss, optimizer: Optimizer) -> None:
        self.forward = CapturedModel(model)
        self.loss_fn, self.optimizer = loss_fn, optimizer
        self._update: Callable[[Optimizer], object] = methodcaller("step")
        if extension.load() is None:
            from fulltilt.engine.update import update

            self._update = update

    def compute_gradients(self, x: Any, y: Any) -> Tensor:
        _clear_gradients(self.optimizer)
        loss = self.loss_fn(self.forward(x), y)
        loss.backward()
        return loss.detach()

    def update(self) -> None:
        self._update(self.optimizer)


def _clear_gradients(optimizer: Optimizer) -> None:
    if type(optimizer).zero_grad is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    # The same, without its profiler and compiler wrappers, which take longer than a small layer.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


class TrainStep:
    """The fastest way to take a training step with a plain or accelerated model and any torch optimizer.

    `step(x, y)` clears the gradients, computes `loss_fn(model(x), y)`, runs the backward pass, updates the weights and
    returns the loss. The optimizer keeps its parameter groups, its state and its schedulers.
    """

    def __init__(self, model: nn.Module, loss_fn: Loss, optimizer: Optimizer) -> None:
        if not isinstance(model, nn.Module) or not callable(loss_fn) or not hasattr(optimizer, "param_groups"):
            given = ", ".join(type(value).__name__ for value in (model, loss_fn, optimizer))
            raise TypeError(f"TrainStep needs a model, a loss function and an optimizer, in that order, not {given}.")
        self._step = SplitStep(model, loss_fn, optimizer)

    def __call__(self, x: Any, y: Any) -> Tensor:
        step = self._step
        if isinstance(step.optimizer, LBFGS):  # it evaluates the loss as often as it needs
            first_loss: Tensor = step.optimizer.step(lambda: step.compute_gradients(x, y))
            return first_loss
        loss = step.compute_gradients(x, y)
        step.update()
        return loss
