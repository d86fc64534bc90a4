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
from fulltilt.engine import arithmetic, context, extension, internals
from fulltilt.engine.fallback import NO_KERNEL, report_fault
from fulltilt.engine.graph.symbols import Scope
from fulltilt.engine.lazy import calls, opened, placeholders, programs, readers
from fulltilt.engine.lazy.calls import Arguments, Function, Keywords
from fulltilt.engine.lazy.observing import observer
from fulltilt.engine.lazy.pacing import Tally
from fulltilt.engine.lazy.pieces import Run
from fulltilt.engine.lazy.programs import Program
from fulltilt.engine.lazy.recording import History, Recorder
from fulltilt.engine.nested import tensors_in
from fulltilt.engine.sharding import shard

Result = TypeVar("Result")

LARGEST_RECORD = 60_000  # in nodes and steps, of a few kilobytes each. Then the record starts anew.

_OWN_PROBES = (
    arithmetic.is_fast.get,
    partial(getattr, shard, "current"),
    partial(getattr, extension, "kernels"),
    internals.function_mode_count,
)
_TRAITS = calls.traits() | dict.fromkeys(opened.CALLS, _native.Trait.is_opened.value)
for _number, (_func, _) in enumerate(readers.READERS[1:], 1):
    _TRAITS[_func] = _TRAITS.get(_func, calls.default_traits(_func)) | _number << _native.TRAIT_BITS
_native.use_calls(_TRAITS, context.PROBES + _OWN_PROBES, torch.is_grad_enabled, placeholders.prototype)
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
        self.sets_no_defaults = True
        self.forwarders: list[Tensor] = []
        self.tally = Tally()
        self._recorder, self._roots = Recorder(), dict[object, _native.Entry]()
        self._context: tuple[Any, ...] = ()
        self._is_running = False  # a program, which may lead back here through a hook or a patch
        self._is_fast, self._shard, self._all_reduce = False, shard.current, None

    def change_context(self) -> None:
        self.flush()
        self._context, self._is_fast, self._shard = context.snapshot(), arithmetic.is_fast.get(), shard.current
        self._all_reduce = (shared := shard.with_peers()) and shared.all_reduce_bytes  # type: ignore[assignment]
        self.reason = context.fallback_reason()
        # A checkpoint that we do not know would run these calls again without us, and expect the same.
        if context.is_inside_autograd_function():
            self.reason = "inside an autograd.Function"
        elif internals.saved_tensor_hooks() != self.hooks:
            self.reason = "under hooks on saved tensors"
        elif not all(isinstance(mode, Trace) for mode in context.function_modes()):
            self.reason = "PyTorch's calls are being traced"
        self.sets_no_defaults = not internals.function_mode_count() and torch.get_default_dtype() is torch.float32
        self.copy_of = placeholders.copy_under_dispatch_modes if internals.dispatch_mode_count() else attrgetter("data")
        kernels, rows = extension.kernels, (shard.current_rows(), shared is None)
        key = kernels, self._is_fast, arithmetic.wants_integers(), rows, self.must_save_alike, self.sets_no_defaults
        # An entry has the label of its first call, so repeated blocks must not share entries under an observer.
        place = key, self.deferred * self.is_observed
        if place not in self._roots:
            self._roots[place] = self.new_root()
        self.use_root(None if self.reason else self._roots[place])

    def enter_context(self, is_in_function: bool) -> None:
        """For the calls from here on. Within an autograd function nothing is saved, whatever hooks there are."""
        if (hooks := internals.saved_tensor_hooks()) or self.hooks:
            self.hooks, self.must_save_alike = hooks, hooks is not None and not is_in_function
            self.forget_context()

    def leave_context(self) -> None:
        """Lets go of the hooks and the peers that it was last used with."""
        if self.hooks or self._shard or self.is_observed:
            self.hooks = self._shard = self._all_reduce = None
            self._context, self.must_save_alike = (), False
            self.forget_context()

    def record(self, tokens: list[int], numbers: list[float]) -> None:
        _unwatched(self._recorder.record, self, tokens, numbers)

    def open(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        return opened.CALLS[func](self, *args, **kwargs)

    def run_in_pytorch(self, func: Function, args: Arguments, kwargs: Keywords, reason: str | None) -> Any:
        work = partial(func, *args, **kwargs)
        if (watcher := observer.get()) is None:
            return work()
        # The context is only checked for calls that have a reader.
        of_context = self.reason if context.snapshot() == self._context else context.fallback_reason()
        reason = reason or of_context or calls.why_unreadable(args) or NO_KERNEL
        return watcher.run_fallback([watcher.label(func)], reason, work, (args, kwargs))

    def settle(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        """For a call on placeholders that is not deferred. Returns its result, or NotImplemented once they are real."""
        slot = self.slot_of(args[0]) if args else -1
        if slot >= 0 and func in calls.TAKE_NO_VALUES and not any(map(self._is_own, tensors_in([args[1:], kwargs]))):
            like = args[0]
            layout = (like.shape, like.stride()) if calls.TAKE_NO_VALUES[func] else ((0,), (1,))
            return self.run_in_pytorch(func, (torch.empty_strided(*layout, dtype=like.dtype, device="cpu"), *args[1:]), kwargs, None)
        if slot >= 0 and func in calls.ONLY_LOOK and (found := self._run((_peeking, slot))) is not None:
            return func(found[slot], *args[1:], **kwargs)
        given = [each for each in tensors_in([args, kwargs]) if self._is_own(each)]
        slots = tuple(map(self.slot_of, given))
        if any(each.requires_grad for each in given) or self._run((_materializing, slots, self.held())) is None:
            self.flush()
        return NotImplemented

    def _is_own(self, tensor: Tensor) -> bool:
        return self.slot_of(tensor) >= 0

    def flush(self) -> None:
        """Runs the deferred calls, and materializes every placeholder that the model still has."""
        with self:
            if self.position is not None and not self._is_running:
                try:
                    self._run((_flushing, held := self.held(), self._also_held(held) if self.choices else ()))
                finally:
                    self._start_again()

    def backward(self, slot: int) -> Tensor | None:
        """A flush and `backward()` in one plan. Returns the loss, or None if autograd has to do it and nothing is done."""
        with self:
            if self.hooks or torch.is_anomaly_enabled() or context.snapshot() != self._context:
                return None
            found: Any = ()
            try:
                found = self._run((_stepping, self.held(), slot))
            finally:
                if found is not None:
                    self._start_again()
            return None if found is None else found[slot]

    def _start_again(self) -> None:
        self.restart()
        if self.is_observed:
            self.forget_context()
        if self._recorder.size > LARGEST_RECORD:
            self._recorder, self._roots = Recorder(), {}
            self.forget_record()

    def choose(self, choices: Choices | None) -> None:
        """From now on, which must be just after a flush."""
        self.choices, self.flush_after = choices, -1
        if choices is not None and choices.is_replay:
            so_far = self.deferred - choices.start
            self.flush_after = choices.start + min((count for count in choices.held if count > so_far), default=-1)

    def _also_held(self, held: tuple[int, ...]) -> tuple[int, ...]:
        assert self.choices is not None
        earlier = self.choices.held.setdefault(self.deferred - self.choices.start, held)
        self.choose(self.choices)
        return earlier if earlier != held else ()

    def _run(self, key: tuple[Any, ...]) -> list[Any] | None:
        """Runs the program that `key` describes, unless there is none. Returns the tensors in the slots."""
        self._is_running = True
        try:
            if context.snapshot() == self._context:
                with internals.without_function_modes():
                    return self._run_here(key)
            # The model has since entered some context. Whichever it is, a new thread is outside it.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(copy_context().run, torch.inference_mode(self._context[0])(self._run_here), key).result()
        finally:
            self._is_running = False

    def _run_here(self, key: tuple[Any, ...]) -> list[Any] | None:
        call = self.position
        for calculation, program in call.programs.get(key, ()):  # noqa: B007
            if (numbers := self.evaluate(calculation)) is not None:
                break
        else:
            calculation, program = compiled = _unwatched(self._compile, *key)
            call.programs.setdefault(key, []).insert(0, compiled)
            numbers = self.evaluate(calculation)
        tensors = self.tensors()
        if program is None or not all(internals.is_plain_leaf(tensors[slot]) for slot in program.leaves):
            return None
        self.tally.add(program, numbers, call.path)
        run = Run(numbers, self.variables, self._shard, self._all_reduce, self.hooks is not None)
        if program.needs_grad_mode and not torch.is_grad_enabled():
            with torch.enable_grad():
                return program.run(self, run, tensors)  # type: ignore[no-any-return]
        return program.run(self, run, tensors)  # type: ignore[no-any-return]

    def _compile(self, make: Callable[..., Program | None], *slots: Any) -> tuple[_native.Calculation, Program | None]:
        history = self._recorder.history(self.position)
        with Scope(self.variables).active() as scope, arithmetic.fast(self._is_fast), shard.working_on(self._shard):
            try:
                program = make(history, *slots)
            except Exception as error:
                report_fault(error)
                program = _flushing(history, *slots, in_pytorch=True) if make is _flushing else None
        self._recorder.size += 1 if program is None else program.size
        return scope.calculation(), program


def _flushing(history: History, held: Sequence[int], also: Sequence[int], in_pytorch: bool = False) -> Program:
    values = history.values
    extra = [values[slot] for slot in also if slot < len(values) and values[slot].node is not None]
    return programs.flushing(history.nodes, history.slots, [values[slot] for slot in held], extra, in_pytorch)


def _stepping(history: History, held: Sequence[int], loss: int) -> Program | None:
    return programs.stepping(history.nodes, history.slots, [history.values[slot] for slot in held], history.values[loss])


def _peeking(history: History, slot: int) -> Program | None:
    return programs.peeking(history.nodes, history.slots, [history.values[slot]], ())


def _materializing(history: History, slots: Sequence[int], held: Sequence[int]) -> Program | None:
    """Along with all that shares their memory."""
    roots = {history.values[slot].root for slot in slots}
    family = [value for slot in held if (value := history.values[slot]).root in roots]
    if any(value.requires_grad for value in family):
        return None
    return programs.peeking(history.nodes, history.slots, family, family)


def _unwatched(function: Callable[..., Result], *arguments: Any) -> Result:
    """Without the hook that looks out for C++ extensions, or any other that would slow our own Python down."""
    if (hook := sys.getprofile()) is None or not getattr(hook, "watches_foreign_calls", False):
        return function(*arguments)
    sys.setprofile(None)
    try:
        return function(*arguments)
    finally:
        sys.setprofile(hook)
