"""Keeps what the engine has learned of one model or function, and decides how each of its calls runs."""

import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from fulltilt._native import Ticket
from fulltilt.engine import context, internals
from fulltilt.engine.lazy import boundaries, pacing, session, updating
from fulltilt.engine.lazy.foreign_calls import Watch
from fulltilt.engine.lazy.observing import observer, sole_runner
from fulltilt.engine.lazy.session import Session
from fulltilt.engine.sharding import shard

# While these answer alike, a call has the same grad mode, and is no part of a checkpoint.
_CHOICE_PROBES = (
    *(torch.is_grad_enabled, internals.saved_tensor_hooks),
    *(internals.is_forward_ad_enabled, internals.backward_pass_number),
)


class Runner:
    def __init__(self, is_sole: bool = False) -> None:
        """While one that `is_sole` steps aside, so do the accelerated parts of what it runs."""
        self._is_sole = is_sole
        self.accounts: dict[int, pacing.Account] = {}
        # For each of a model's methods, some calls that its account has already counted as aside.
        self.tickets: dict[object, Ticket] = {}
        self._payers: dict[object, pacing.Account] = {}
        self._pool: list[Session] = []
        self._cleared: set[bool] = set()  # the modes in which it has called no C++ extension

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, is_training: bool, finish: Any = None) -> Any:
        """`finish` is as for `Session.run`."""
        if (session.current() and _is_running()) or internals.is_tracing() or sole_runner.get() not in (None, self):
            return function(*args, **kwargs)
        first, has_gradient = _first_tensor(args or kwargs.values()), torch.is_grad_enabled()
        # Calls are of one kind if they agree in the modes, and in their first tensor's type and rough size.
        size = 0 if first is None else first.itemsize + first.numel().bit_length() // 2 * 32
        kind = has_gradient + 2 * is_training + 4 * size
        account = self.accounts.get(kind) or self.accounts.setdefault(kind, pacing.Account())
        if account.calls_aside and _may_choose():
            account.calls_aside -= 1
            if len(args) > 1 and args[1] is first and isinstance(args[0], nn.Module):
                self._issue_ticket(function, account, first, is_training)
            return self._alone(function, args, kwargs) if self._is_sole else function(*args, **kwargs)
        if (first is not None and not first.is_cpu) or internals.compiler_callback():
            return function(*args, **kwargs)
        if internals.is_compiler_loaded():
            boundaries.guard_compiled_code()
        watch = None if is_training in self._cleared or sys.getprofile() is not None else Watch()
        own = session.take_from(self._pool)
        try:
            result = own.run(function if watch is None else watch.over(function), args, kwargs, finish)
        finally:
            tally = own.trace.take_tally()
            own.pool.append(own)
        if watch is not None and tally[0] and not watch.has_seen_one:
            self._cleared.add(is_training)
        if (tally != account.latest or account.debt or account.losses) and (tally[0] or tally[1]) and _may_choose():
            account.weigh(pacing.Tally(*tally), has_gradient)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self._is_sole,)  # a copy starts with no record

    def state_dict(self) -> dict[str, Any]:
        return {str(kind): asdict(account) | {"latest": []} for kind, account in self.accounts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.accounts = {int(kind): pacing.Account(**fields) for kind, fields in state.items()}

    def run_update(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For a function that may step optimizers."""
        with updating.PATCHES:
            return self.run(function, args, kwargs, True)

    def _issue_ticket(self, method: object, account: pacing.Account, first: Any, is_training: bool) -> None:
        if method in self.tickets:
            self._payers[method].calls_aside += self.tickets[method].cancel()
        count = account.calls_aside // 2  # the rest are for other shapes of this kind
        self.tickets[method], self._payers[method] = Ticket(_CHOICE_PROBES, first, is_training, count), account
        account.calls_aside -= count

    def _alone(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        token = sole_runner.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            sole_runner.reset(token)


def _is_running() -> bool:
    """Whether a call made now is already on the engine, as a part of an accelerated model is."""
    current = session.listening()
    if current is None or context.is_inside_autograd_function():
        return False
    return bool(internals.saved_tensor_hooks() == current.trace.hooks)


def _may_choose() -> bool:
    """Not where another run has to draw the same dropout masks: a checkpoint's, or another worker's."""
    is_checkpointed = internals.saved_tensor_hooks() or context.is_inside_autograd_function()
    return not (is_checkpointed or internals.backward_pass_number() >= 0 or shard.current or observer.get())


def _first_tensor(values: Any) -> Tensor | None:
    """The first item of a container stands for all, since it may be long."""
    for value in values:
        if isinstance(value, dict | list | tuple):
            value = next(iter(value.values() if isinstance(value, dict) else value), None)
        if type(value) is Tensor:
            return value
    return None
