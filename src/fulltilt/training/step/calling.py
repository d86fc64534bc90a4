"""How a model is given its inputs, and how a loss of its own is read from its output."""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fulltilt.engine.internals import is_compiled
from fulltilt.engine.memory import is_out_of_memory
from fulltilt.engine.step import Call, call_with
from fulltilt.errors import FulltiltError, InputError, describe
from fulltilt.training.batches.batch import describe_shapes


def choose_call(model: nn.Module, inputs: Any) -> Call:
    """A tuple becomes the arguments and a dict the keywords, unless `forward` can only take it in one piece."""
    if isinstance(inputs, Mapping):
        signature = _signature_of(model)
        names_a_parameter = any(_binds(signature.bind_partial, **{str(key): None}) for key in inputs)
        return _call_with_keywords if names_a_parameter or not _binds(signature.bind, inputs) else call_with
    if isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence):
        bind = _signature_of(model).bind
        return _call_with_arguments if _binds(bind, *inputs) or not _binds(bind, inputs) else call_with
    return call_with


@contextmanager
def blaming_the_inputs(inputs: Any, name: str = "The model") -> Iterator[None]:
    """For a model's first call."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FulltiltError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"{name} cannot take a batch of {describe_shapes(inputs)} ({describe(error)}). "
            "Change the inputs or the model, so that they fit each other."
        ) from error


def loss_in(output: Any) -> Tensor | None:
    """A dict of nothing but numbers, as a detector's is, holds the losses to add up."""
    found = output[0] if type(output) in (tuple, list) and output else _part_of(output, "loss")
    parts = list(found.values()) if isinstance(found, Mapping) else [found]
    if not (parts and all(isinstance(part, Tensor) and part.numel() == 1 for part in parts)):
        return None
    total: Tensor = reduce(operator.add, (part.reshape(()) if part.dim() else part for part in parts))
    return total


def own_loss(output: Any, targets: Any = None) -> Tensor:
    """What `loss=None` stands for."""
    if (loss := loss_in(output)) is None:
        is_tensor = isinstance(output, Tensor)
        found = f"shape {tuple(output.shape)}" if is_tensor else f"a {type(output).__name__} without one"
        raise InputError(
            f"With loss=None the model must return its loss as one number, alone, as `.loss` or as a dict of losses, "
            f'but it gave {found}. Put the labels into each batch (Hugging Face\'s models want "labels"), or pass a '
            "`loss`."
        )
    return loss


def logits_of(output: Any) -> Any:
    """The whole output, if it names none."""
    return _part_of(output, "logits")


def _part_of(output: Any, name: str) -> Any:
    part = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return output if part is None else part


def _call_with_arguments(model: Callable[..., Any], inputs: Any) -> Any:
    return model(*inputs)


def _call_with_keywords(model: Callable[..., Any], inputs: Any) -> Any:
    return model(**inputs)


def _signature_of(model: nn.Module) -> inspect.Signature:
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    while isinstance(model, wrappers) or (is_compiled(model) and not isinstance(model, torch.jit.ScriptModule)):
        (model,) = model.children()
    try:
        return inspect.signature(model.forward)
    except ValueError:  # TorchScript shows none
        return inspect.signature(lambda *args, **kwargs: None)


def _binds(bind: Callable[..., object], /, *args: Any, **kwargs: Any) -> bool:
    try:
        bind(*args, **kwargs)
    except TypeError:
        return False
    return True
