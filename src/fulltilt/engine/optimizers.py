"""Which optimizers may have their step taken for them, on either device."""

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from fulltilt.engine import internals


def is_plain(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (Adam, AdamW, SGD):
        return False
    # Schedulers wrap `step`, only to note that it was called.
    wrapper_source = getattr(getattr(optimizer.step, "__code__", None), "co_filename", None)
    is_wrapped = "step" in vars(optimizer) and wrapper_source != torch.optim.lr_scheduler.__file__
    return not (is_wrapped or internals.may_have_step_hooks(optimizer))


def clear_gradients(optimizer: Optimizer) -> None:
    """`zero_grad` without its profiler and compiler wrappers, which take longer than a small layer."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
