"""Running a model for a while in another mode, and leaving it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fulltilt.engine.saved_tensors import preserving_buffers

Modes = list[tuple[nn.Module, bool]]


def modes_of(model: nn.Module) -> Modes:
    return [(module, module.training) for module in model.modules()]


def restore_modes(modes: Modes) -> None:
    model, was_training = modes[0]
    model.train(was_training)  # a layer may do more than set its flag, as LoRA does when it merges its weights
    for module, was_training in modes:
        module.training = was_training


def is_wholly_in_eval(model: nn.Module) -> bool:
    """As a pretrained model comes. A mere container around it, such as a new Sequential, does not count."""

    def is_layer(module: nn.Module) -> bool:
        return next(module.children(), None) is None or next(module.parameters(recurse=False), None) is not None

    return not any(module.training and is_layer(module) for module in model.modules())


def layers_kept_in_eval(model: nn.Module) -> dict[str, nn.Module]:
    """Not those of a Hugging Face model that is being fine-tuned, since `from_pretrained` puts them in `eval()`."""
    named = {} if is_wholly_in_eval(model) else dict(model.named_modules())
    kept = {name: module for name, module in named.items() if not module.training}
    pretrained = [module for module in kept.values() if hasattr(module, "save_pretrained") and _is_fine_tuned(module)]
    adapted = [m for m in named.values() if hasattr(m, "peft_config") and any(p.requires_grad for p in m.parameters())]
    as_loaded = {id(layer) for module in pretrained + adapted for layer in module.modules()}
    return {name: module for name, module in kept.items() if id(module) not in as_loaded}


def _is_fine_tuned(model: nn.Module) -> bool:
    """Beyond a new head, which is in training mode."""
    return any(p.requires_grad for layer in model.modules() if not layer.training for p in layer.parameters(False))


@contextmanager
def model_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """In training, layers that the user has put in `eval()` stay so."""
    before, kept = modes_of(model), layers_kept_in_eval(model)
    model.train(training)
    for module in kept.values():
        module.training = False
    try:
        yield
    finally:
        restore_modes(before)


@contextmanager
def giving_losses(model: nn.Module) -> Iterator[None]:
    """For a detector in `eval()`, which computes its losses only in training mode. Its layers stay as they are."""
    before = modes_of(model)
    for module, _ in before:
        module.training = module is model or next(module.children(), None) is not None
    try:
        with preserving_buffers(model):
            yield
    finally:
        for module, was_training in before:
            module.training = was_training
