"""Runs a model's forward pass through Dynamo and our backend, whenever that is safe and gains something."""

import itertools
import logging
import threading
import types
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor, nn

from fulltilt.engine import extension
from fulltilt.engine.obstacles import HookWatch, obstacle_in_context, obstacle_in_inputs
from fulltilt.engine.rewrite import backend

Forward = Callable[..., Any]

MOST_REMEMBERED_SHAPES = 1024
DYNAMO_SETTINGS = {
    "suppress_errors": True,  # what cannot be captured runs in PyTorch
    "skip_nnmodule_hook_guards": False,
    "specialize_float": True,  # keeps epsilon and the like as constants that we can read
    "optimize_ddp": False,  # gradients appear layer by layer anyway, so there is no need to cut the graph
    "recompile_limit": 16,  # modes, times with or without gradients, times fixed, varying or single batches
}

_serial_numbers = itertools.count()
_this_thread = threading.local()


class Capture:
    """The captured graphs of one model. It holds no reference to the model."""

    def __init__(self, backend: Callable[..., Forward] = backend) -> None:
        self._backend = backend
        self._compiled: Forward | None = None
        self._hooks = HookWatch()
        self._gainless: set[tuple[object, ...]] = set()

    def obstacle(self, model: nn.Module, inputs: tuple[Any, ...]) -> str | None:
        return obstacle_in_inputs(inputs) or obstacle_in_context() or self._hooks.obstacle(model) or extension.load()

    def run(self, forward: Forward, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return forward(model, *args, **kwargs)."""
        inputs = (*args, *kwargs.values()) if kwargs else args
        signature = (
            model.training,
            *[value.shape for value in inputs if type(value) is Tensor and not value.is_nested],
        )
        if signature in self._gainless or self.obstacle(model, inputs):
            return forward(model, *args, **kwargs)
        calls_before = extension.forward_calls
        output = self._run_captured(forward, model, args, kwargs)
        # Going through Dynamo takes tens of microseconds, which a tiny model would notice.
        if extension.forward_calls == calls_before and _dynamo_is_on():
            if len(self._gainless) == MOST_REMEMBERED_SHAPES:
                self._gainless.clear()
            self._gainless.add(signature)
        return output

    def _run_captured(self, forward: Forward, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _dynamo_is_on():
            return forward(model, *args, **kwargs)
        if self._compiled is None:
            self._compiled = _compile(self._backend)
        was_capturing, _this_thread.capturing = getattr(_this_thread, "capturing", False), True
        try:
            return self._compiled(forward, model, args, kwargs)
        finally:
            _this_thread.capturing = was_capturing


def _call(forward: Forward, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(model, *args, **kwargs)


def _compile(backend: Callable[..., Forward]) -> Forward:
    import torch._dynamo  # takes over a second, so only once it is needed

    _quieten_dynamo()
    # Dynamo keeps graphs, counts captures and learns which sizes vary by function, so each model gets its own.
    name = f"captured_model_{next(_serial_numbers)}"
    function = types.FunctionType(_call.__code__.replace(co_name=name), _call.__globals__, name)
    compiled: Forward = torch._dynamo.config.patch(DYNAMO_SETTINGS)(torch.compile(function, backend=backend))
    return compiled


def _dynamo_is_on() -> bool:
    import torch._dynamo

    return torch._dynamo.eval_frame._stance.stance != "force_eager"


@cache
def _quieten_dynamo() -> None:
    """Its warnings advise on `torch.compile`, which our users did not call."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or not getattr(_this_thread, "capturing", False)

    for handler in logging.getLogger("torch._dynamo").handlers:
        handler.addFilter(is_wanted)
