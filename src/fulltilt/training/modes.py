"""Running a model for a while in another mode, and leaving it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def model_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


@contextmanager
def dry_run(model: nn.Module) -> Iterator[None]:
    """Forward passes as in training that capture no graph and leave the running statistics alone."""
    before = [(buffer, buffer.clone()) for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]
    with model_mode(model, training=True), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        try:
            yield
        finally:
            for buffer, values in before:
                buffer.copy_(values)
