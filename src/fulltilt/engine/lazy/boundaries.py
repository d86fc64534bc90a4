"""The places where PyTorch takes tensors, or runs code, without telling a torch function mode.

They are wrapped only while some session is running, and act only on a thread that is in one.
"""

import functools
import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from fulltilt._native import hand_to_mode
from fulltilt.engine import arithmetic, internals
from fulltilt.engine.lazy import session
from fulltilt.engine.lazy.calls import Function
from fulltilt.engine.lazy.observing import observer
from fulltilt.engine.lazy.readers.recurrent import packing_order
from fulltilt.engine.lazy.session import PATCHES, Session
from fulltilt.engine.lazy.trace import Choices
from fulltilt.engine.nested import tensors_in


def _look_up_on_function(cls: type, name: str) -> Any:
    """`apply` may be a C method, looked up long ago. But it asks the class for more before it reads a tensor."""
    session.flush()
    return type.__getattribute__(cls, name)


def run_as_a_whole(what: object, reason: str, function: Function, *args: Any, **kwargs: Any) -> Any:
    """On real tensors, and with no mode to slow it down. `reason` is why PyTorch runs it, unless the kernels do."""
    if (current := session.current()) is None:
        return function(*args, **kwargs)
    current.trace.flush()
    if not current.is_innermost():
        return function(*args, **kwargs)
    if (watcher := observer.get()) is None or not reason:
        return current.unheard(function, *args, **kwargs)
    work = partial(function, *args, **kwargs)
    return current.unheard(watcher.run_fallback, [watcher.label(what)], reason, work, (args, kwargs))


def _script_call(original: Function) -> Function:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run_as_a_whole(self.name, "it is TorchScript", original, self, *args, **kwargs)

    return call


def _forward_with_fast_path(original: Function) -> Function:
    """These layers skip their path for inference under any mode. With a mask it gives other values, such as zeros."""

    @functools.wraps(original)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        unmasked_inputs = 3 if isinstance(self, nn.MultiheadAttention) else 1
        if (
            self.training
            or len(list(tensors_in([args, kwargs]))) <= unmasked_inputs
            or (torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters()))
        ):
            return original(self, *args, **kwargs)
        return run_as_a_whole(type(self).__name__, "its own path for inference", original, self, *args, **kwargs)

    return forward


def _recurrent_forward(original: Function) -> Function:
    @functools.wraps(original)
    def forward(self: nn.Module, input: Any, *args: Any, **kwargs: Any) -> Any:
        token = packing_order.set(input.sorted_indices if isinstance(input, PackedSequence) else None)
        try:
            return original(self, input, *args, **kwargs)
        finally:
            packing_order.reset(token)

    return forward


def _compile(original: Function) -> Function:
    """`torch.cond` and its like compile their operands each time, and do not work otherwise."""

    @functools.wraps(original)
    def compile(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        compiled = original(model, *args, **kwargs)
        if not (session.current() and inspect.isfunction(model) and model.__module__.startswith("torch.")):
            return compiled
        with_compiler = torch.compiler.set_stance("default")(compiled)
        return functools.partial(run_as_a_whole, model.__name__, "it needs torch.compile", with_compiler)

    return compile


def _apart(function: Function, pool: list[Session], choices: Choices | None = None) -> Function:
    """A checkpointed part as it runs by itself. The second run is in the backward pass, where no session listens."""
    is_fast = arithmetic.is_fast.get()

    def listened_to(*args: Any, **kwargs: Any) -> Any:
        if (current := session.listening()) is None:
            return function(*args, **kwargs)
        with session.apart(current.trace, choices and Choices(choices)):
            return function(*args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        with arithmetic.fast(is_fast):
            if session.listening():
                return listened_to(*args, **kwargs)
            own = session.take_from(pool)
            try:
                return own.run(listened_to, args, kwargs)
            finally:
                own.pool.append(own)

    return run


def _reentrant_forward(original: "staticmethod[..., Any]") -> "staticmethod[..., Any]":
    def forward(ctx: Any, function: Function, *args: Any) -> Any:
        return original(ctx, _apart(function, current.pool) if (current := session.listening()) else function, *args)

    return staticmethod(forward)


def _new_checkpoint_frame(*args: Any, **kwargs: Any) -> Any:
    session.flush()  # the inputs are about to be saved
    return internals.CheckpointFrame(*args, **kwargs)


class _CheckpointHooks(internals.CheckpointHooks):  # type: ignore[misc]
    """Runs a checkpointed part on the engine both times. If PyTorch does not call this, it runs the part itself."""

    def __init__(self, frame: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(frame, *args, **kwargs)
        self._choices, self._exits = None, ExitStack()
        if (current := session.listening()) and hasattr(frame, "recompute_fn"):
            self._choices = Choices()
            frame.recompute_fn = _apart(frame.recompute_fn, current.pool, self._choices)

    def __enter__(self) -> None:
        super().__enter__()
        self._exits.push(super().__exit__)
        if self._choices is not None and (current := session.listening()):
            self._exits.enter_context(session.apart(current.trace, self._choices))

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)


_PATCHES: tuple[tuple[Any, str, Function], ...] = (
    (torch.autograd.function.FunctionMeta, "__getattribute__", lambda _: _look_up_on_function),
    (torch, "compile", _compile),
    (torch.ScriptFunction, "__call__", _script_call),
    (torch.ScriptMethod, "__call__", _script_call),
    *(
        (layer, "forward", _forward_with_fast_path)
        for layer in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
    ),
    *((layer, "forward", _recurrent_forward) for layer in (nn.RNN, nn.GRU, nn.LSTM)),
    (torch.utils.checkpoint.CheckpointFunction, "forward", _reentrant_forward),
    (torch.utils.checkpoint, internals.CHECKPOINT_FRAME, lambda _: _new_checkpoint_frame),
    (torch.utils.checkpoint, internals.CHECKPOINT_HOOKS, lambda _: _CheckpointHooks),
    *((module, "handle_torch_function", partial(partial, hand_to_mode)) for module in internals.DISPATCHING_MODULES),
)
for _patch in _PATCHES:
    PATCHES.add(*_patch)


@functools.cache
def guard_compiled_code() -> None:
    """Once the compiler is loaded. Compiled code reads memory directly, so within a session its Python runs instead."""
    PATCHES.add(*internals.eager_stance())
