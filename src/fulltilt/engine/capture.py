"""Runs a model's forward pass through Dynamo and our backend, whenever that is safe and gains something."""

import itertools
import logging
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution
from torch.fx import GraphModule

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
        self._refusals: set[str] = set()
        self._ways: dict[tuple[object, ...], Way] = {}
        self._latest_gainless: tuple[object, ...] = ()

    def run(self, forward: Forward, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return forward(model, *args, **kwargs)."""
        inputs = (*args, *kwargs.values()) if kwargs else args
        call: tuple[object, ...] = (model.training,)
        for value in inputs:
            if type(value) is Tensor and not value.is_nested:
                call += (value.shape, value.dtype)
        if call == self._latest_gainless:  # first and cheap, since a tiny model notices every microsecond
            return forward(model, *args, **kwargs)
        uncapturable = self.refusal(model) is not None
        signature = (uncapturable, call)
        way = self._ways.get(signature, Way.LAYERWISE if uncapturable else Way.CAPTURED)
        if way is Way.PLAIN and not uncapturable:
            self._latest_gainless = call
        if way is Way.PLAIN or find_obstacle(inputs):
            return forward(model, *args, **kwargs)
        calls_before = extension.forward_calls
        try:
            with nullcontext() if signature in self._ways else _without_dynamo_warnings():
                output = (self._run_captured if way is Way.CAPTURED else _run_layerwise)(forward, model, args, kwargs)
        except Exception:
            if extension.forward_calls == calls_before:
                self._compiled = None  # Dynamo gives up for good on a function whose first capture fails
            raise
        if len(self._ways) == MOST_REMEMBERED_SHAPES:
            self._ways.clear()
        self._ways[signature] = way if extension.forward_calls > calls_before else Way(way + 1)
        return output

    def refusal(self, model: nn.Module) -> str | None:
        """Why the model has to run layer by layer."""
        return self._hooks.find(model) or next(iter(self._refusals), None)

    def _run_captured(self, forward: Forward, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._compiled is None:
            self._compiled = _compile(partial(_checked_backend, self._backend, self._refusals))
        return self._compiled(forward, model, args, kwargs)


def _checked_backend(backend: Forward, refusals: set[str], module: GraphModule, example_inputs: list[Any]) -> Any:
    parts = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    if any(
        getattr(node.target, "__name__", None) == "autograd_function_apply" for part in parts for node in part.nodes
    ):
        # Dynamo's copy of its backward pass silently gives wrong second derivatives. Failing here makes it run as is.
        refusals.add("it uses an autograd.Function of its own")
        raise NotImplementedError(*refusals)
    return backend(module, example_inputs)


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
    validating = Distribution._validate_args
    compiled = torch.compile(function, backend=backend)
    Distribution.set_default_validate_args(validating)  # which torch.compile turns off for the whole process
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


@contextmanager
def _without_dynamo_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\._dynamo")
        yield


@cache
def _quieten_dynamo() -> None:
    """Its warnings advise on `torch.compile`, which our users did not call."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING or not getattr(_this_thread, "capturing", False)

    for handler in logging.getLogger("torch._dynamo").handlers:
        handler.addFilter(is_wanted)
