"""Runs the step of the user's own Adam, AdamW or SGD object in one native pass.

The settings are read from the optimizer at every step, and its state is changed in place. Anything unusual, and the
first step, which creates the state, is left to the optimizer itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fulltilt import _native
from fulltilt.engine import extension
from fulltilt.engine.ops import layout
from fulltilt.engine.ops.base import is_float_array

Group = dict[str, Any]


class Update:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __call__(self) -> None:
        optimizer = self._optimizer
        launches = [self._prepare(group) for group in optimizer.param_groups] if self._is_plain() else [None]
        if None in launches:
            optimizer.step()
            return
        for launch in filter(None, launches):
            launch()
        optimizer._opt_called = True  # type: ignore[attr-defined]  # schedulers look for it

    def _is_plain(self) -> bool:
        optimizer = self._optimizer
        if type(optimizer) not in (Adam, AdamW, SGD):
            return False
        # Schedulers wrap `step`, only to note that it was called.
        wrapper_source = getattr(getattr(optimizer.step, "__code__", None), "co_filename", None)
        return not (
            ("step" in vars(optimizer) and wrapper_source != torch.optim.lr_scheduler.__file__)
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        )

    def _prepare(self, group: Group) -> Callable[[], None] | None:
        if group["differentiable"] or group.get("capturable"):
            return None
        is_sgd = isinstance(self._optimizer, SGD)
        if is_sgd:
            names = ["momentum_buffer"] if group["momentum"] else []
        else:
            names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        rows = [self._addresses(parameter, names, counts_steps=not is_sgd) for parameter in parameters]
        if not all(rows) or len({row[1] for row in rows}) < len(rows):  # a parameter listed twice steps twice
            return None
        rate, decay, maximize = float(group["lr"]), float(group["weight_decay"]), bool(group["maximize"])
        if is_sgd:
            sgd = _native.Sgd(rate, group["momentum"], group["dampening"], decay, bool(group["nesterov"]), maximize)
            run = partial(extension.kernels.sgd, sgd, rows)
        else:
            beta1, beta2 = map(float, group["betas"])
            adam = _native.Adam(
                rate, beta1, beta2, group["eps"], decay, bool(group["decoupled_weight_decay"]), maximize
            )
            run = partial(extension.kernels.adam, adam, rows)

        def launch() -> None:
            run()
            torch.autograd.graph.increment_version(parameters)

        return launch

    def _addresses(self, parameter: Tensor, names: list[str], counts_steps: bool) -> list[int]:
        """A `Parameter` of csrc/api.h, or nothing if the kernels cannot update this one."""
        if not is_float_array(parameter):
            return []
        shape, strides = parameter.shape, parameter.stride()
        if not parameter.is_contiguous() and not layout.is_in(parameter, layout.order_of(shape, strides)):
            return []
        state = self._optimizer.state.get(parameter, {})
        row = [parameter.numel()]
        for tensor in (parameter, parameter.grad, *map(state.get, names)):
            if tensor is None or not is_float_array(tensor) or tensor.shape != shape:
                return []
            if tensor.stride() != strides and not layout.is_in(tensor, layout.order_of(shape, strides)):
                return []
            row.append(tensor.data_ptr())
        row += [0] * (3 - len(names))
        if not counts_steps:
            return [*row, 0]
        steps = state.get("step")
        return [*row, steps.data_ptr()] if is_float_array(steps) else []
