"""The mode through which the engine sees a model's calls, and all that happens when the record is not enough.

Its base class, in csrc/python/matcher.cpp, defers each call that the record has, and calls the methods here otherwise.
"""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from fulltilt import _native
from fulltilt._native import Request
from fulltilt.engine import arithmetic, context, extension, internals, timings
from fulltilt.engine.fallback import NO_KERNEL, report_fault
from fulltilt.engine.graph.symbols import Scope
from fulltilt.engine.lazy import calls, opened, placeholders, programs, readers
from fulltilt.engine.lazy.attaching import Run
from fulltilt.engine.lazy.calls import Arguments, Function, Keywords
from fulltilt.engine.lazy.observing import observer
from fulltilt.engine.lazy.programs import Program
from fulltilt.engine.lazy.recording import History, Recorder
from fulltilt.engine.nested import tensors_in
from fulltilt.engine.sharding import shard

Result = TypeVar("Result")

LARGEST_RECORD = 60_000  # in nodes and steps, of a few kilobytes each. Then the record starts anew.

_AT_EACH_CALL = (*context.PROBES, arithmetic.is_fast.get)
_AT_THE_START = (
    torch.is_inference_mode_enabled,
    partial(getattr, shard, "current"),
    partial(getattr, extension, "kernels"),
    timings.adopted.get,
    internals.function_mode_count,
)
_TRAITS = calls.traits()
_TRAITS |= {func: _TRAITS.get(func, 0) | _native.Trait.is_opened.value for func in opened.CALLS}
for _number, (_func, _) in enumerate(readers.READERS[1:], 1):
    _TRAITS[_func] = _TRAITS.get(_func, calls.default_traits(_func)) | _number << _native.TRAIT_BITS
_HELPERS = placeholders.prototype, torch.is_grad_enabled, internals.set_grad_enabled, internals.increment_versions
_native.use_calls(_TRAITS, _AT_EACH_CALL + _AT_THE_START, len(_AT_EACH_CALL), *_HELPERS)
_native.use_mode_stack(internals.function_mode_count, internals.pop_function_mode, internals.push_function_mode)
_native.use_sharing_check(internals.may_share_memory)


class Choices:
    """Where a checkpoint's first run flushed, and what it held. The second does the same, so that it saves the same."""

    def __init__(self, first: "Choices | None" = None) -> None:
        self.is_replay = first is not None
        self.held: dict[int, tuple[int, ...]] = first.held if first else {}  # by the count of calls so far
        self.start = 0


class Trace(_native.Matcher):
    """The calls that have been deferred, and the record of earlier ones.

    Nothing that could change a deferred call's inputs, or read its results, may run before `flush`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hooks: object = None  # those on saved tensors under which it was entered
        self.must_save_alike = False  # as another run of these calls does, for a checkpoint
        self.choices: Choices | None = None
        self.reason: str | None = None  # why PyTorch has to run whatever is called now
        self.is_usual = False  # whether a session needs to do nothing but start listening
        self.forwarders: list[Tensor] = []
        self._recorder, self._roots = Recorder(), dict[object, _native.Entry]()
        self._is_fast, self._is_inference, self._shard = False, False, shard.current

    def change_context(self) -> None:
        self.flush()
        self.made_in, self._is_fast, self._shard = context.snapshot(), arithmetic.is_fast.get(), shard.current
        self.all_reduce = None if (shared := shard.with_peers()) is None else shared.all_reduce_bytes
        self.reason = context.fallback_reason()
        # A checkpoint that we do not know would run these calls again without us, and expect the same.
        if context.is_inside_autograd_function():
            self.reason = "inside an autograd.Function"
        elif internals.saved_tensor_hooks() != self.hooks:
            self.reason = "under hooks on saved tensors"
        elif not all(type(mode) is _native.Mode for mode in context.function_modes()):
            self.reason = "PyTorch's calls are being traced"
        self.is_usual = not (self.reason or self.hooks or self._shard or self.is_observed)
        self._is_inference = torch.is_inference_mode_enabled()
        self.copy_of = placeholders.copy_under_dispatch_modes if internals.dispatch_mode_count() else attrgetter("data")
        kernels, rows = extension.kernels, (shard.current_rows(), shared is None)
        key = kernels, self._is_fast, timings.adopted.get(), rows, self.must_save_alike
        # An entry has the label of its first call, so repeated blocks must not share entries under an observer.
        place = key, self.deferred * self.is_observed
        if place not in self._roots:
            self._roots[place] = self.new_root()
        self.use_root(None if self.reason else self._roots[place])

    def enter_context(self, is_in_function: bool) -> None:
        """For the calls from here on. Within an autograd function nothing is saved, whatever hooks there are."""
        self.hooks = internals.saved_tensor_hooks()
        self.must_save_alike = self.hooks is not None and not is_in_function
        self.forget_context()

    def leave_context(self) -> None:
        """Lets go of the hooks and the peers that it was last used with."""
        self.hooks = self._shard = self.all_reduce = None
        self.made_in, self.must_save_alike = (), False
        self.forget_context()

    def record(self, tokens: list[int], numbers: list[float]) -> None:
        _unwatched(self._recorder.record, self, tokens, numbers)
        self.is_untidy = True

    def open(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        return opened.CALLS[func](self, *args, **kwargs)

    def run_in_pytorch(self, func: Function, args: Arguments, kwargs: Keywords, reason: str | None) -> Any:
        work = partial(func, *args, **kwargs)
        if (watcher := observer.get()) is None:
            return work()
        # The context is only checked for calls that have a reader.
        of_context = self.reason if context.snapshot() == self.made_in else context.fallback_reason()
        reason = reason or of_context or calls.why_unreadable(args) or NO_KERNEL
        return watcher.run_fallback([watcher.label(func)], reason, work, (args, kwargs))

    def settle(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        """For a call on placeholders that is not deferred. Returns its result, or NotImplemented once they are real."""
        slot = self.slot_of(args[0]) if args else -1
        if slot >= 0 and func in calls.TAKE_NO_VALUES and not any(map(self._is_own, tensors_in([args[1:], kwargs]))):
            like = args[0]
            layout = (like.shape, like.stride()) if calls.TAKE_NO_VALUES[func] else ((0,), (1,))
            return self.run_in_pytorch(
                func, (torch.empty_strided(*layout, dtype=like.dtype, device="cpu"), *args[1:]), kwargs, None
            )
        if func is torch.cat and args and "out" not in kwargs and (parts := calls.without_empty_vectors(args[0])):
            joined = self.mode(func, (), (parts, *args[1:]), kwargs)
            return self.mode(Tensor.contiguous, (), (joined,), None)  # as the vector's own layout has it
        given = [each for each in tensors_in([args, kwargs]) if self._is_own(each)]
        slots = tuple(map(self.slot_of, given))
        if (
            any(each.requires_grad for each in given)
            or self.run((Request.materialize.value, slots, self.held()), -1) is None
        ):
            self.flush()
        return NotImplemented

    def _is_own(self, tensor: Tensor) -> bool:
        return self.slot_of(tensor) >= 0

    def backward(self, slot: int) -> Tensor | None:
        """A flush and `backward()` in one plan. Returns the loss, or does nothing if autograd has to do it."""
        return None if self.hooks or torch.is_anomaly_enabled() else self.step(slot)

    def tidy(self) -> None:
        """After a flush, if the record has grown. Under an observer after each one, which is followed by a new root."""
        self.is_untidy = self.is_observed
        if self.is_observed:
            self.forget_context()
        if self._recorder.size > LARGEST_RECORD:
            self._recorder, self._roots = Recorder(), {}
            self.forget_record()

    def choose(self, choices: Choices | None) -> None:
        """From now on, which must be just after a flush."""
        self.choices, self.has_choices, self.flush_after = choices, choices is not None, -1
        if choices is not None and choices.is_replay:
            so_far = self.deferred - choices.start
            self.flush_after = choices.start + min((count for count in choices.held if count > so_far), default=-1)

    def also_held(self, held: tuple[int, ...]) -> tuple[int, ...]:
        assert self.choices is not None
        earlier = self.choices.held.setdefault(self.deferred - self.choices.start, held)
        self.choose(self.choices)
        return earlier if earlier != held else ()

    def run_in_own_context(self, request: tuple[Any, ...], slot: int) -> Any:
        if context.snapshot() == self.made_in:
            with internals.without_function_modes():
                return self.run_here(request, slot)
        if request[0] == Request.step:
            return None
        # The model has since entered some context. Whichever it is, a new thread is outside it.
        with ThreadPoolExecutor(1) as thread:
            work = torch.inference_mode(self._is_inference)(partial(self.run_here, request, slot))
            return thread.submit(copy_context().run, work).result()

    def compile(self, request: int, *slots: Any) -> tuple[_native.Program, tuple[int, int, int]]:
        """The program, and for the tally the line of its cost, its size and a digest."""
        history, make = self._recorder.history(self.position), _COMPILERS[request]
        with Scope(self.variables).active() as scope, arithmetic.fast(self._is_fast), shard.working_on(self._shard):
            try:
                program = _unwatched(make, history, *slots)
            except Exception as error:
                report_fault(error)
                program = _flushing(history, slots[0], slots[1], in_pytorch=True) if make is _flushing else None
        self._recorder.size += 1 if program is None else program.size
        self.is_untidy = True
        if program is None:
            return _native.Program(scope.calculation(), False, 0, [], [], False), (0, 0, 0)
        digest = hash((self.position.path, program.fixed_sizes))
        return program.native(scope.calculation()), (program.cost, program.size, digest)

    def new_run(self, numbers: _native.Numbers) -> Run:
        return Run(numbers, self.variables, self._shard, self.all_reduce, self.hooks is not None)

    def materialize(self, placeholder: Tensor, tensor: Tensor) -> None:
        placeholders.materialize(placeholder, tensor, self.forwarders)

    @staticmethod
    @torch.no_grad()
    def accumulate(leaf: Tensor, gradient: Tensor) -> None:
        earlier: Any = leaf.grad
        leaf.grad = gradient + earlier if earlier.is_sparse else earlier.add_(gradient)


def _flushing(history: History, held: Sequence[int], also: Sequence[int], in_pytorch: bool = False) -> Program:
    values = history.values
    extra = [values[slot] for slot in also if slot < len(values) and values[slot].node is not None]
    return programs.flushing(history.nodes, history.slots, [values[slot] for slot in held], extra, in_pytorch)


def _stepping(history: History, held: Sequence[int], loss: int) -> Program | None:
    return programs.stepping(
        history.nodes, history.slots, [history.values[slot] for slot in held], history.values[loss]
    )


def _peeking(history: History, slot: int) -> Program | None:
    return programs.peeking(history.nodes, history.slots, [history.values[slot]], ())


def _materializing(history: History, slots: Sequence[int], held: Sequence[int]) -> Program | None:
    """Along with all that shares their memory."""
    roots = {history.values[slot].root for slot in slots}
    family = [value for slot in held if (value := history.values[slot]).root in roots]
    if any(value.requires_grad for value in family):
        return None
    return programs.peeking(history.nodes, history.slots, family, family)


_COMPILERS: list[Callable[..., Program | None]] = [_flushing, _stepping, _peeking, _materializing]  # by `Request`


def _unwatched(function: Callable[..., Result], *arguments: Any) -> Result:
    """Without the hook that looks out for C++ extensions, or any other that would slow our own Python down."""
    if (hook := sys.getprofile()) is None or not getattr(hook, "watches_foreign_calls", False):
        return function(*arguments)
    sys.setprofile(None)
    try:
        return function(*arguments)
    finally:
        sys.setprofile(hook)
