"""The places where PyTorch takes tensors, or runs code, without telling a torch function mode.

They are wrapped only while some session is running, and act only on a thread that is in one.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from fulltilt.engine import arithmetic, context, internals
from fulltilt.engine.lazy import session
from fulltilt.engine.lazy.calls import Function
from fulltilt.engine.lazy.trace import Choices
from fulltilt.engine.lazy.whole_calls import packing_order
from fulltilt.engine.nested import tensors_in


def _look_up_on_function(cls: type, name: str) -> Any:
    """`apply` may be a C method, looked up long ago. But it asks the class for more before it reads a tensor."""
    session.materialize_all()
    return type.__getattribute__(cls, name)


def _run_as_a_whole(what: object, reason: str, function: Function, *args: Any, **kwargs: Any) -> Any:
    """PyTorch runs it, on real tensors and with no mode to slow it down."""
    if (current := session.current()) is None:
        return function(*args, **kwargs)
    current.trace.materialize_all()
    if context.function_modes()[-1:] != [current]:
        return function(*args, **kwargs)
    with current.suspended():
        if (observer := current.trace.observer) is None:
            return function(*args, **kwargs)
        return observer.run_fallback([observer.label(what)], reason, lambda: function(*args, **kwargs), (args, kwargs))


def _script_call(original: Function) -> Function:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _run_as_a_whole(self.name, "it is TorchScript", original, self, *args, **kwargs)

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
        return _run_as_a_whole(type(self).__name__, "its own path for inference", original, self, *args, **kwargs)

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
        return functools.partial(_run_as_a_whole, model.__name__, "it needs torch.compile", with_compiler)

    return compile


def _in_own_trace(function: Function, choices: Choices | None = None) -> Function:
    is_fast = arithmetic.is_fast.get()  # the second run is in the backward pass

    def run(*args: Any, **kwargs: Any) -> Any:
        with PATCHES, arithmetic.fast(is_fast), session.own_trace(choices and Choices(choices)):
            return function(*args, **kwargs)

    return run


def _reentrant_forward(original: "staticmethod[..., Any]") -> "staticmethod[..., Any]":
    def forward(ctx: Any, function: Function, *args: Any) -> Any:
        return original(ctx, _in_own_trace(function) if session.listening() else function, *args)

    return staticmethod(forward)


def _new_checkpoint_frame(*args: Any, **kwargs: Any) -> Any:
    session.materialize_all()  # the inputs are about to be saved
    return internals.CheckpointFrame(*args, **kwargs)


class _CheckpointHooks(internals.CheckpointHooks):  # type: ignore[misc]
    """Runs a checkpointed part on the engine both times. If PyTorch does not call this, it runs the part itself."""

    def __init__(self, frame: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(frame, *args, **kwargs)
        self._choices, self._exits = None, ExitStack()
        if session.listening() and hasattr(frame, "recompute_fn"):
            self._choices = Choices()
            frame.recompute_fn = _in_own_trace(frame.recompute_fn, self._choices)

    def __enter__(self) -> None:
        super().__enter__()
        self._exits.push(super().__exit__)
        if self._choices is not None:
            self._exits.enter_context(session.own_trace(self._choices))

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)


class _Patches:
    """A context manager that any number of threads can be in. What Ctrl-C leaves half done, the next use finishes."""

    def __init__(self, *patches: tuple[Any, str, Callable[[Any], Any]]) -> None:
        self._patches = patches
        self._originals: dict[tuple[Any, str], Any] = {}
        self._stance: Any = None
        self._lock, self._threads = threading.Lock(), set[int]()

    def __enter__(self) -> None:
        if session.current() is None:
            with self._lock:
                self._threads.add(threading.get_ident())
                self._apply()

    def __exit__(self, *error: object) -> None:
        if session.current() is None:
            with self._lock:
                self._threads.discard(threading.get_ident())
                if not self._threads:
                    self._undo()

    def _apply(self) -> None:
        for owner, name, wrap in self._patches:
            if (owner, name) not in self._originals:
                original = self._originals[owner, name] = vars(owner).get(name)
                setattr(owner, name, wrap(original))
        # Compiled code reads memory directly. Within a session, its Python runs on the engine instead.
        if self._stance is None and internals.is_compiler_loaded():
            self._stance = torch.compiler.set_stance("force_eager")

    def _undo(self) -> None:
        if self._stance is not None:
            self._stance.__exit__(None, None, None)
            self._stance = None
        for (owner, name), original in list(self._originals.items()):
            if original is not None:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)
            del self._originals[owner, name]


PATCHES = _Patches(
    (torch.autograd.function.FunctionMeta, "__getattribute__", lambda _: _look_up_on_function),
    (torch, "compile", functools.cache(_compile)),
    (torch.ScriptFunction, "__call__", _script_call),
    (torch.ScriptMethod, "__call__", _script_call),
    *(
        (layer, "forward", functools.cache(_forward_with_fast_path))
        for layer in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
    ),
    *((layer, "forward", functools.cache(_recurrent_forward)) for layer in (nn.RNN, nn.GRU, nn.LSTM)),
    (torch.utils.checkpoint.CheckpointFunction, "forward", functools.cache(_reentrant_forward)),
    (torch.utils.checkpoint, internals.CHECKPOINT_FRAME, lambda _: _new_checkpoint_frame),
    (torch.utils.checkpoint, internals.CHECKPOINT_HOOKS, lambda _: _CheckpointHooks),
)
