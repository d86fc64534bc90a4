"""Runs the step of the user's own Adam, AdamW or SGD object in one native pass.

The settings are read from the optimizer at every step, and its state is changed in place. Anything unusual, and the
first step, which creates the state, is left to the optimizer itself.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import SGD, Optimizer

from fulltilt import _native
from fulltilt.engine import extension, internals
from fulltilt.engine.optimizers import OwnShard, PartialUpdate, is_plain

Settings = dict[str, Any]

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_SGD_STATE = (None, "momentum_buffer")


def update(optimizer: Optimizer) -> None:
    if not try_to_update(optimizer):
        optimizer.step()


def try_to_update(optimizer: Optimizer) -> bool:
    if (work := _checked_groups(optimizer)) is None:
        return False
    for checked, group, _ in work:
        _run(_kernel_of(optimizer), checked, group)
    internals.note_step(optimizer)
    return True


def partial_update(optimizers: list[Optimizer], shard: OwnShard) -> PartialUpdate | None:
    """What adds up, updates and passes on the shard, and returns each weight with its state. None if kernels cannot."""
    work = [(each, _checked_groups(each)) for each in optimizers]
    if any(groups is None for _, groups in work):
        return None

    def run() -> list[tuple[Tensor, dict[str, Tensor]]]:
        updated = []
        for optimizer, groups in work:
            for whole, group, (counter, *names) in groups or ():
                weights: list[Any] = whole.weights
                pairs = [(weight, optimizer.state.get(weight, {})) for weight in weights]
                checked = _native.checked_parameters(
                    [shard.part_of(weight, weight.detach()) for weight in weights],
                    [shard.part_of(weight, weight.grad) for weight in weights],
                    [[shard.part_of(weight, state[name]) for weight, state in pairs] for name in names],
                    [state[counter] for _, state in pairs if counter],
                )
                assert checked is not None
                checked.share([shard.places_of(weight) for weight in weights])
                _run(_kernel_of(optimizer), checked, group)
                updated += [(weight, {name: state[name] for name in names}) for weight, state in pairs]
            internals.note_step(optimizer)
        return updated

    return run


def _checked_groups(optimizer: Optimizer) -> list[tuple[_native.Parameters, Settings, tuple[Any, ...]]] | None:
    """Each with its settings, and the names of its state."""
    is_sgd, work = type(optimizer) is SGD, []
    for group in optimizer.param_groups if is_plain(optimizer) else ():
        names = _SGD_STATE[: 2 if group["momentum"] else 1] if is_sgd else _ADAM_STATE[: 4 if group["amsgrad"] else 3]
        if (checked := _native.checked_group(group["params"], optimizer.state, names)) and _is_usual(group):
            work.append((checked, group, names))
    return work if len(work) == len(optimizer.param_groups) else None


def _kernel_of(optimizer: Optimizer) -> Callable[..., None]:
    return extension.kernels.sgd if type(optimizer) is SGD else extension.kernels.adam


def clip(weights: list[Tensor], largest_norm: float) -> float | None:
    """Scales their gradients as `clip_grad_norm_` does, and returns the norm. None if it cannot, and did nothing."""
    gradients: list[Any] = [each.grad for each in weights]
    if (checked := _native.checked_parameters(gradients, gradients, [], [])) is None:
        return None
    norm = extension.kernels.clip(checked, largest_norm)
    internals.increment_versions(gradients)
    return norm


def adam(weights: Any, gradients: Any, means: Any, squares: Any, largest: Any, steps: Any, **settings: Any) -> bool:
    """With the arguments of `torch.optim.adam.adam`. Returns whether it took the step."""
    state = [means, squares, largest][: 3 if settings["amsgrad"] else 2]
    settings["betas"] = settings["beta1"], settings["beta2"]
    return _try(extension.kernels.adam, _native.checked_parameters(weights, gradients, state, steps), settings)


def sgd(weights: Any, gradients: Any, momenta: Any, **settings: Any) -> bool:
    """Likewise for `torch.optim.sgd.sgd`."""
    state = [momenta] if settings["momentum"] else []
    return _try(extension.kernels.sgd, _native.checked_parameters(weights, gradients, state, []), settings)


def _try(kernel: Callable[..., None], checked: _native.Parameters | None, settings: Settings) -> bool:
    is_scaled = settings.get("grad_scale") is not None or settings.get("found_inf") is not None
    if checked is None or is_scaled or not _is_usual(settings):
        return False
    _run(kernel, checked, settings)
    return True


def _is_usual(settings: Settings) -> bool:
    return not (settings.get("differentiable") or settings.get("capturable"))


def _run(kernel: Callable[..., None], checked: _native.Parameters, settings: Settings) -> None:
    kernel(checked, settings)
    internals.increment_versions(checked.weights)
