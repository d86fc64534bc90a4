"""One training step: forward, loss, backward and update."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from fulltilt.engine import entry, extension, internals
from fulltilt.engine.accelerate import can_run_on_engine, on_engine
from fulltilt.engine.gpu.layout import ChannelsLast
from fulltilt.engine.gpu.recorder import recorder_for
from fulltilt.engine.gpu.updates import FusedUpdate
from fulltilt.engine.optimizers import OwnShard, PartialUpdate, Several, clear_gradients, members_of, parameters_of
from fulltilt.engine.precision import Precision
from fulltilt.engine.saved_tensors import SavedTensors
from fulltilt.errors import InputError

if TYPE_CHECKING:
    from fulltilt.engine.gpu.gradients import GradientGraph

Loss = Callable[[Any, Any], Tensor]
Call = Callable[[Callable[..., Any], Any], Any]  # gives a model its inputs
Update = Callable[[Optimizer], object]


def call_with(model: Callable[..., Any], x: Any) -> Any:
    return model(x)


def _update_each(updates: list[Update], several: Optimizer) -> None:
    for update, member in zip(updates, members_of(several), strict=True):
        update(member)


def _clip_and(update: Update, clip: Any, most: float, optimizer: Optimizer) -> None:
    parameters: list[Any] = [each for each in parameters_of(optimizer) if each.grad is not None]
    if clip is None or clip(parameters, most) is None:
        values = [p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in parameters]
        nn.utils.clip_grads_with_norm_(parameters, most, nn.utils.get_total_norm(values))
    update(optimizer)


def _backward_on_a_plan(trace: Any, slot: int) -> Any:
    """The loss, in `_Done` if its backward pass has run."""
    if (loss := trace.backward(slot)) is None:
        return trace.tensor(slot)
    return _Done((loss.detach() if loss.requires_grad else loss,))


class _Done(tuple[Tensor]):
    pass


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
        self._weight: Tensor = next(iter(parameters_of(optimizer)), torch.empty(0))
        self.precision = Precision(precision, self._weight)
        if self.precision.may_overflow and isinstance(optimizer, LBFGS):
            raise InputError("LBFGS cannot work with the scaled losses of float16. Use bfloat16 or float32.")
        self._model = model
        self.check: Callable[[Any, Any], None] | None = None  # sees the output and the targets before the loss does
        self._suit_device()

    def _suit_device(self) -> None:
        self._device, members = self._weight.device, members_of(self.optimizer)
        self._plain: Callable[[Any], Any] = self._model if self._call is call_with else partial(self._call, self._model)
        self._forward: Callable[[Any], Any] = on_engine(self._model, self._plain)
        self._loss: Loss = on_engine(self._model, self._plain_loss)
        self._graph: GradientGraph | None = None
        self._runner: Any = None  # for steps whose backward pass is on a plan too
        updates: list[Update] = [methodcaller("step")] * len(members)
        clip: Any = None
        self._partial_update: Any = None
        recorder = recorder_for(self._device)
        if recorder is not None and not internals.fallback_reason():
            if self._call is call_with:
                self._plain = ChannelsLast(self._model, recorder.generator)
            self._forward, self._loss = self._plain, self._plain_loss
            if extension.load() is None:  # its guard needs the extension
                from fulltilt.engine.gpu import gradients

                self._graph = gradients.GradientGraph(
                    [self._model, self.loss_fn], self.optimizer, recorder, self.precision
                )
            updates = [FusedUpdate(recorder, self._graph.holds_the_gradients if self._graph else bool) for _ in members]
        elif extension.load() is None and not internals.fallback_reason():
            from fulltilt.engine.update import clip, partial_update, update

            if self._clip_norm is None and not self.precision.may_overflow:  # those look at all the gradients
                self._partial_update = partial(partial_update, members)
            updates = [update] * len(members)
            if self._weight.is_cpu and not self.precision.is_mixed and can_run_on_engine(self._model):
                self._runner = entry.new_runner(is_sole=True)
        self._update: Update = partial(_update_each, updates) if isinstance(self.optimizer, Several) else updates[0]
        if self._clip_norm is not None:
            self._update = partial(_clip_and, self._update, clip, self._clip_norm)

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
        self.clear_gradients()
        if self._graph is not None:
            return self._graph(self._loss, x, y)
        run = self._loss if self._runner is None or torch.compiler.is_compiling() else self._on_plans
        if self.precision.name == "float32":  # without a context that a tiny model would notice
            loss: Any = run(x, y)
        else:
            with self.precision.autocast():
                loss = run(x, y)
        if type(loss) is _Done:
            return loss[0]
        self.precision.backward(loss)
        return loss.detach()  # type: ignore[no-any-return]

    def _on_plans(self, x: Any, y: Any) -> Any:
        return self._runner.run(self._plain_loss, (x, y), {}, self._model.training, _backward_on_a_plan)

    def _plain_loss(self, x: Any, y: Any) -> Tensor:
        if self.check is None:
            return self.loss_fn(self._plain(x), y)
        outputs = [self._plain(x)]
        # Unheard by the engine, so that this step has the plan of any other.
        with nullcontext() if self._runner is None else internals.without_function_modes():
            self.check(outputs[0], y)
        return self.loss_fn(outputs.pop(), y)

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
        if self.precision.may_overflow:
            return self.precision.update(self.optimizer, self._update)
        self._update(self.optimizer)
        return True

    def partial_update(self, shard: OwnShard) -> PartialUpdate | None:
        """In place of `update`, for a worker that updates a shard. None unless each value's update stands alone."""
        return None if self._partial_update is None else self._partial_update(shard)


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
