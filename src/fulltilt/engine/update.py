"""Runs the step of the user's own Adam, AdamW or SGD object in one native pass.

The settings are read from the optimizer at every step, and its state is changed in place. Anything unusual, and the
first step, which creates the state, is left to the optimizer itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import SGD, Optimizer

from fulltilt import _native
from fulltilt.engine import extension, internals
from fulltilt.engine.optimizers import is_plain

Settings = dict[str, Any]
Update = Callable[[], None]

_ADAM_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def update(optimizer: Optimizer) -> None:
    updates = [_of_group(optimizer, group) for group in optimizer.param_groups] if is_plain(optimizer) else [None]
    if None in updates:
        optimizer.step()
        return
    for each in updates:
        each()  # type: ignore[misc]
    internals.note_step(optimizer)


def clip(parameters: list[Tensor], largest_norm: float) -> bool:
    """Scales their gradients as `clip_grad_norm_` does, or returns False."""
    if (checked := _native.checked_parameters(parameters, [each.grad for each in parameters], [], [])) is not None:
        extension.kernels.clip(checked, largest_norm)
    return checked is not None


def adam(weights: Any, gradients: Any, means: Any, squares: Any, largest: Any, steps: Any, **settings: Any) -> bool:
    """With the arguments of `torch.optim.adam.adam`. Returns whether it took the step."""
    state = [means, squares, largest][: 3 if settings["amsgrad"] else 2]
    return _take(_adam(weights, gradients, state, steps, settings | {"betas": (settings["beta1"], settings["beta2"])}))


def sgd(weights: Any, gradients: Any, momenta: Any, **settings: Any) -> bool:
    """Likewise for `torch.optim.sgd.sgd`."""
    return _take(_sgd(weights, gradients, [momenta] if settings["momentum"] else [], settings))


def _take(step: Update | None) -> bool:
    if step is not None:
        step()
    return step is not None


def _of_group(optimizer: Optimizer, group: Settings) -> Update | None:
    weights = [weight for weight in group["params"] if weight.grad is not None]
    gradients, states = [weight.grad for weight in weights], list(map(optimizer.state.get, weights))

    def column(name: str) -> list[Any]:
        return [state and state.get(name) for state in states]

    if type(optimizer) is SGD:
        return _sgd(weights, gradients, [column("momentum_buffer")] if group["momentum"] else [], group)
    return _adam(weights, gradients, list(map(column, _ADAM_STATE[: 3 if group["amsgrad"] else 2])), column("step"), group)


def _adam(weights: list[Tensor], gradients: Any, state: Any, steps: Any, settings: Settings) -> Update | None:
    if _is_unusual(settings) or (checked := _native.checked_parameters(weights, gradients, state, steps)) is None:
        return None
    numbers = map(float, (settings["lr"], *settings["betas"], settings["eps"], settings["weight_decay"]))
    flags = bool(settings["decoupled_weight_decay"]), bool(settings["maximize"])
    return partial(_run, extension.kernels.adam, weights, checked, *numbers, *flags)


def _sgd(weights: list[Tensor], gradients: Any, state: Any, settings: Settings) -> Update | None:
    if _is_unusual(settings) or (checked := _native.checked_parameters(weights, gradients, state, [])) is None:
        return None
    numbers = map(float, (settings["lr"], settings["momentum"], settings["dampening"], settings["weight_decay"]))
    flags = bool(settings["nesterov"]), bool(settings["maximize"])
    return partial(_run, extension.kernels.sgd, weights, checked, *numbers, *flags)


def _is_unusual(settings: Settings) -> bool:
    is_scaled = settings.get("grad_scale") is not None or settings.get("found_inf") is not None
    return bool(is_scaled or settings.get("differentiable") or settings.get("capturable"))


def _run(kernel: Callable[..., None], weights: list[Tensor], *arguments: Any) -> None:
    kernel(*arguments)
    increment_version(weights)
