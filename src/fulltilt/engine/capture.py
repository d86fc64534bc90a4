"""Runs a model's forward pass through Dynamo and our backend, whenever that is safe and gains something."""

import itertools
import logging
import threading
import types
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any

from torch import Tensor, nn

from fulltilt.engine import extension
from fulltilt.engine.obstacles import HookWatch, find_obstacle
from fulltilt.engine.rewrite import backend

Forward = Callable[..., Any]

MOST_REMEMBERED_SHAPES = 1024
DYNAMO_SETTINGS: dict[str, Any] = {
    "suppress_errors": True,  # what cannot be captured runs in PyTorch
    "skip_nnmodule_hook_guards": False,
    "specialize_float": True,  # keeps epsilon and the like as constants that we can read
    "optimize_ddp": False,  # gradients appear layer by layer anyway, so there is no need to cut the graph
    "recompile_limit": 16,  # modes, times with or without gradients, times fixed, varying or single batches
}

_serial_numbers = itertools.count()
_this_thread = threading.local()


class Way(IntEnum):
    """How a call runs. One that reaches no kernel moves down a way, since each costs tens of microseconds."""

    CAPTURED = 0
    LAYERWISE = 1
    PLAIN = 2


class Capture:
    """The captured graphs of one model. It holds no reference to the model."""

    def __init__(self, backend: Callable[..., Forward] = backend) -> None:
        self._backend = backend
        self._compiled: Forward | None = None
        self._hooks = HookWatch()
        self._ways: dict[tuple[object, ...], Way] = {}

    def run(self, forward: Forward, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return forward(model, *args, **kwargs)."""
        inputs = (*args, *kwargs.values()) if kwargs else args
        hooked = self._hooks.find(model) is not None
        shapes = [value.shape for value in inputs if type(value) is Tensor and not value.is_nested]
        signature = (hooked, model.training, *shapes)
        way = self._ways.get(signature, Way.LAYERWISE if hooked else Way.CAPTURED)
        if way is Way.PLAIN or find_obstacle(inputs):
            return forward(model, *args, **kwargs)
        calls_before = extension.forward_calls
        try:
            output = (self._run_captured if way is Way.CAPTURED else _run_layerwise)(forward, model, args, kwargs)
        except Exception:
            if extension.forward_calls == calls_before:
                self._compiled = None  # Dynamo gives up for good on a function whose first capture fails
            raise
        if extension.forward_calls == calls_before:
            if len(self._ways) == MOST_REMEMBERED_SHAPES:
                self._ways.clear()
            self._ways[signature] = Way(way + 1)
        return output

    def _run_captured(self, forward: Forward, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._compiled is None:
            self._compiled = _compile(self._backend)
        return self._compiled(forward, model, args, kwargs)


def _run_layerwise(forward: Forward, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from fulltilt.engine.layerwise import Layerwise

    with Layerwise():
        return forward(model, *args, **kwargs)


def _call(forward: Forward, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(model, *args, **kwargs)


def _compile(backend: Callable[..., Forward]) -> Forward:
    import torch._dynamo  # takes over a second, so only once it is needed

    _quieten_dynamo()
    # Dynamo keeps graphs, counts captures and learns which sizes vary by function, so each model gets its own.
    name = f"captured_model_{next(_serial_numbers)}"
    function = types.FunctionType(_call.__code__.replace(co_name=name), _call.__globals__, name)
    compiled = torch.compile(function, backend=backend)
    apply_settings = torch._dynamo.config._make_closure_patcher(**DYNAMO_SETTINGS)

    def call(*arguments: Any) -> Any:
        was_capturing, _this_thread.capturing = getattr(_this_thread, "capturing", False), True
        restore_settings = apply_settings()
        try:
            return compiled(*arguments)
        finally:
            restore_settings()
            _this_thread.capturing = was_capturing

    return call


@cache
def _quieten_dynamo() -> None:
    """Its warnings advise on `torch.compile`, which our users did not call."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or not getattr(_this_thread, "capturing", False)

    for handler in logging.getLogger("torch._dynamo").handlers:
        handler.addFilter(is_wanted)
