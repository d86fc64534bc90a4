"""One training step: forward, loss, backward and update."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from fulltilt.engine import entry, extension, internals
from fulltilt.engine.accelerate import can_run_on_engine, on_engine
from fulltilt.engine.gpu.gradients import GradientGraph
from fulltilt.engine.gpu.layout import ChannelsLast
from fulltilt.engine.gpu.recorder import recorder_for
from fulltilt.engine.gpu.updates import FusedUpdate
from fulltilt.engine.optimizers import clear_gradients
from fulltilt.engine.precision import Precision
from fulltilt.engine.saved_tensors import SavedTensors
from fulltilt.errors import InputError

Loss = Callable[[Any, Any], Tensor]
Call = Callable[[Callable[..., Any], Any], Any]  # gives a model its inputs


def call_with(model: Callable[..., Any], x: Any) -> Any:
    return model(x)


def _loss_of(forward: Callable[[Any], Any], loss_fn: Loss, x: Any, y: Any) -> Tensor:
    return loss_fn(forward(x), y)


def _clip_and(update: Callable[[Optimizer], object], clip: Any, most: float, optimizer: Optimizer) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if clip is None or clip(parameters, most) is None:
        values = [p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in parameters]
        nn.utils.clip_grads_with_norm_(parameters, most, nn.utils.get_total_norm(values))
    update(optimizer)


class _Done(NamedTuple):
    """A loss whose backward pass has run."""

    loss: Tensor


def _backward_on_a_plan(trace: Any, slot: int) -> Tensor | _Done:
    if (loss := trace.backward(slot)) is None:
        return trace.tensor(slot)  # type: ignore[no-any-return]
    return _Done(loss.detach() if loss.requires_grad else loss)


class SplitStep:
    """A step in two halves, for a loop that looks at the loss before it changes the weights.

    A loop may also make the gradients itself, at any step: `clear_gradients`, `forward`, its own loss under
    `precision.autocast()`, `precision.backward(loss)`, then `update`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Loss,
        optimizer: Optimizer,
        precision: str = "float32",
        call: Call = call_with,
        clip_norm: float | None = None,
    ) -> None:
        self.loss_fn, self.optimizer, self._call, self._clip_norm = loss_fn, optimizer, call, clip_norm
        self._weight: Tensor = next((p for group in optimizer.param_groups for p in group["params"]), torch.empty(0))
        self.precision = Precision(precision, self._weight)
        if self.precision.may_overflow and isinstance(optimizer, LBFGS):
            raise InputError("LBFGS cannot work with the scaled losses of float16. Use bfloat16 or float32.")
        self._model = model
        self._suit_device()

    def _suit_device(self) -> None:
        self._device = self._weight.device
        plain = self._model if self._call is call_with else partial(self._call, self._model)
        self._forward: Callable[[Any], Any] = on_engine(self._model, plain)
        self._loss: Loss = on_engine(self._model, partial(_loss_of, plain, self.loss_fn))
        self._graph: GradientGraph | None = None
        self._update: Callable[[Optimizer], object] = methodcaller("step")
        self._clip: Any = None
        self._runner: Any = None  # for steps whose backward pass is on a plan too
        recorder = recorder_for(self._device)
        if (recorder or extension.load() is None) and internals.fallback_reason():
            return
        if recorder is not None:
            self._forward = ChannelsLast(self._model, recorder.generator) if self._call is call_with else plain
            self._loss = partial(_loss_of, self._forward, self.loss_fn)
            self._graph = GradientGraph([self._model, self.loss_fn], self.optimizer, recorder, self.precision.is_mixed)
            self._update = FusedUpdate(recorder, self._graph.holds_the_gradients)
        elif extension.load() is None:
            from fulltilt.engine.update import clip, update

            self._update, self._clip = update, clip
            if self._weight.is_cpu and not self.precision.is_mixed and can_run_on_engine(self._model):
                self._runner, self._plain = entry.new_runner(is_sole=True), plain

    def forward(self, x: Any) -> Any:
        """The model's output, never from a CUDA graph."""
        if self._weight.device != self._device:
            self._suit_device()
        with self.precision.autocast():
            if self._runner is None:
                return self._forward(x)
            return self._runner.run(self._plain, (x,), {}, self._model.training)

    def compute_gradients(self, x: Any, y: Any) -> Tensor:
        """Replace the gradients, which in float16 stay scaled until `update`, and return the loss."""
        if self._weight.device != self._device:
            self._suit_device()
        return self._eager_gradients(x, y) if self._graph is None else self._graph(self._eager_gradients, x, y)

    def _eager_gradients(self, x: Any, y: Any) -> Tensor:
        self.clear_gradients()
        if self.precision.name == "float32":  # without a context that a tiny model would notice
            loss = self._loss_or_done(x, y)
        else:
            with self.precision.autocast():
                loss = self._loss_or_done(x, y)
        if isinstance(loss, _Done):
            return loss.loss
        self.precision.backward(loss)
        return loss.detach()

    def _loss_or_done(self, x: Any, y: Any) -> "Tensor | _Done":
        if self._runner is None or torch.compiler.is_compiling():
            return self._loss(x, y)
        return self._runner.run(self._plain_loss, (x, y), {}, self._model.training, _backward_on_a_plan)  # type: ignore[no-any-return]

    def _plain_loss(self, x: Any, y: Any) -> Tensor:
        return self.loss_fn(self._plain(x), y)

    def state_dict(self) -> dict[str, Any]:
        """For which calls the engine steps aside. PyTorch rounds differently, so an exact resume needs that."""
        return {} if self._runner is None else self._runner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._runner is not None:
            self._runner.load_state_dict(state)

    def clear_gradients(self) -> None:
        if type(self.optimizer).zero_grad is not Optimizer.zero_grad:
            self.optimizer.zero_grad()
        else:
            clear_gradients(self.optimizer)

    def update(self) -> bool:
        """False if the gradients overflowed in float16, so that the weights and the optimizer were left alone."""
        update = (
            self._update if self._clip_norm is None else partial(_clip_and, self._update, self._clip, self._clip_norm)
        )
        if self.precision.may_overflow:
            return self.precision.update(self.optimizer, update)
        update(self.optimizer)
        return True


class TrainStep:
    """The fastest way to take a training step with a plain or accelerated model and any torch optimizer.

    `step(x, y)` clears the gradients, computes `loss_fn(model(x), y)`, runs the backward pass, updates the weights and
    returns the loss. The optimizer keeps its parameter groups, its state and its schedulers.

    `precision` is "float32", which leaves PyTorch's TF32 settings as they are; "fast", the quickest arithmetic on this
    device that is at least as accurate as bfloat16; or mixed: "bfloat16" or "float16". A float16 step whose gradients
    overflow changes neither weights nor buffers.
    """

    def __init__(self, model: nn.Module, loss_fn: Loss, optimizer: Optimizer, *, precision: str = "float32") -> None:
        if not isinstance(model, nn.Module) or not callable(loss_fn) or not hasattr(optimizer, "param_groups"):
            given = ", ".join(type(value).__name__ for value in (model, loss_fn, optimizer))
            raise TypeError(f"TrainStep needs a model, a loss function and an optimizer, in that order, not {given}.")
        self._buffers = SavedTensors(model.named_buffers)
        self._step = SplitStep(model, loss_fn, optimizer, precision)

    def __call__(self, x: Any, y: Any) -> Tensor:
        step = self._step
        if isinstance(step.optimizer, LBFGS):  # it evaluates the loss as often as it needs
            first_loss: Tensor = step.optimizer.step(lambda: step.compute_gradients(x, y))
            return first_loss
        if step.precision.may_overflow:
            self._buffers.save()
        loss = step.compute_gradients(x, y)
        if not step.update():
            self._buffers.restore()
        return loss
