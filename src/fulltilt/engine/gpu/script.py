"""Guards a graph as a plan is guarded: the model's Python runs at every step, and has to make the recorded calls.

It gets placeholders for their results. If it makes another call, or keeps a placeholder, PyTorch catches up with the
calls so far, and the step goes on as an ordinary one. So the Python runs exactly once in each step, whatever happens.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fulltilt.engine import internals
from fulltilt.engine.fallback import FallbackError
from fulltilt.engine.gpu import calls
from fulltilt.engine.gpu.calls import Call, frozen, thawed
from fulltilt.engine.gpu.hearing import Function, Hearer
from fulltilt.engine.lazy import placeholders
from fulltilt.engine.lazy.foreign_calls import Watch

Forward = Callable[[Any, Any], Tensor]

_DIFFERS = "the model or the loss keeps changing between steps"


class Script:
    """Tensors go by number. The batch's two come first."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls: list[Call] = []
        self.loss = -1
        self.given: dict[int, Tensor] = {}  # what the calls take and did not make, such as weights and buffers
        self.facts: list[object] = []  # about those, which a graph holds fixed
        self.placeholders: dict[int, Tensor] = {}

    @classmethod
    def heard_in(cls, forward: Forward, x: Tensor, y: Tensor) -> tuple["Script | str", Tensor]:
        """Runs an ordinary forward pass. Returns its script, or why it has none, and the loss."""
        writer, watch = _Writer(script := cls(x.device), x, y), Watch()
        loss = writer.over(watch.over(forward) if sys.getprofile() is None else forward, x, y)
        if watch.has_seen_one:
            writer.stop("the step calls a C++ extension")
        writer.finish(loss)
        return writer.reason or script, loss

    def holds(self) -> bool:
        return list(map(_facts_of, self.given.values())) == self.facts

    def follow(self, forward: Forward, x: Tensor, y: Tensor) -> tuple[str, Tensor] | None:
        """None if the pass made the script's calls, which are then still to be computed.

        Otherwise it returns how the pass differed, and its loss. The script is then used up.
        """
        follower, references = _Follower(self, x, y), self._references()
        try:
            loss = follower.over(forward, x, y)
        except BaseException:
            follower.stop("it failed")
            raise
        if follower.done < len(self.calls) or loss is not self.placeholders[self.loss]:
            follower.stop(_DIFFERS)
        if follower.reason is None:
            del loss
            if self._references() == references:
                return None
            loss = self.placeholders[self.loss]
            follower.stop("the model or a hook keeps a tensor that the step computed")
        return follower.reason or _DIFFERS, loss

    def run(self, x: Tensor, y: Tensor) -> Tensor:
        """The loss, by PyTorch alone."""
        tensors = {0: x, 1: y} | self.given

        def keep(call: Call, result: Any) -> None:
            tensors.update(calls.tensors_by_number(call.result, result))
            for number in call.last_uses:
                del tensors[number]

        self.make(self.calls, tensors, keep)
        return tensors[self.loss]

    def make(self, some: Sequence[Call], tensors: dict[int, Tensor], keep: Callable[[Call, Any], None]) -> None:
        for settings, alike in groupby((each for each in some if not each.changes_nothing), attrgetter("settings")):
            with calls.under(settings, self.device.type):
                for call in alike:
                    args, kwargs = thawed(call.arguments, tensors)
                    keep(call, call.function(*args, **kwargs))

    def _references(self) -> list[int]:
        return list(map(sys.getrefcount, self.placeholders.values()))


def _facts_of(tensor: Tensor) -> object:
    has_hooks = any(internals.tensor_hooks(tensor))
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, has_hooks


class _Writer(Hearer):
    def __init__(self, script: Script, x: Tensor, y: Tensor) -> None:
        self._script, self._count = script, 2
        self._numbers = {id(x): 0, id(y): 1}
        self._alive: list[object] = []  # weak references, since the results would not all fit in memory
        self._last_uses: dict[int, Call] = {}
        self._used: list[int] = []
        self._made: dict[int, tuple[Any, ...]] = {}

    def hear(self, function: Function, args: Any, kwargs: Any) -> Any:
        settings, name, self._used = calls.current_settings(self._script.device.type), calls.name_of(function), []
        try:
            calls.require_pytorchs_own(function)
            arguments = frozen((args, kwargs), self._taken)
        except FallbackError as error:
            self.stop(str(error))
            return function(*args, **kwargs)
        result, taken = function(*args, **kwargs), len(self._used)
        try:
            outcome = frozen(result, self._given_back)
            if (is_question := len(self._used) == taken) and name not in calls.QUESTIONS:
                raise FallbackError(f"the step uses a tensor's `{name}`")
        except FallbackError as error:
            self.stop(str(error))
            return result
        self._script.calls.append(
            call := Call(function, arguments, settings, outcome, is_question and name != "__setitem__")
        )
        if not call.changes_nothing:
            self._last_uses |= dict.fromkeys(self._used, call)
        return result

    def finish(self, loss: object) -> None:
        script = self._script
        script.loss = self._numbers.get(id(loss), -1)
        if script.loss not in self._made:
            self.stop("the loss does not come from the step's calls")
        if self.reason is None:
            for number, call in self._last_uses.items():
                call.last_uses += [number] * (number != script.loss)
            script.placeholders = {number: _placeholder(*facts) for number, facts in self._made.items()}

    def _taken(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._script.given[self._number(tensor)] = tensor
            self._script.facts.append(_facts_of(tensor))
            if any(internals.tensor_hooks(tensor)):
                raise FallbackError("a parameter has a hook")
        self._used.append(number := self._numbers[id(tensor)])
        return number

    def _given_back(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._made[self._number(tensor)] = tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad
        self._used.append(number := self._numbers[id(tensor)])
        return number

    def _number(self, tensor: Tensor) -> int:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        if not is_plain or tensor.device != self._script.device:
            raise FallbackError(f"the step uses a tensor that is not a plain one on {self._script.device}")
        numbers, key = self._numbers, id(tensor)
        numbers[key], self._count = self._count, self._count + 1
        self._alive.append(weakref.ref(tensor, lambda _: numbers.pop(key)))
        return numbers[key]


def _placeholder(dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], requires_grad: bool) -> Tensor:
    hollow = internals.hollow_tensor(dtype, shape, strides)
    hollow.requires_grad = requires_grad
    return hollow


class _Follower(Hearer):
    def __init__(self, script: Script, x: Tensor, y: Tensor) -> None:
        self._script, self.done = script, 0
        self._tensors = {0: x, 1: y} | script.given | script.placeholders
        self._numbers = dict(zip(map(id, self._tensors.values()), self._tensors, strict=True))
        self._forwarders: list[Tensor] = []

    def over(self, forward: Function, *args: Any) -> Any:
        with placeholders.computed_by(lambda: self.stop("a tensor reached code that no mode hears")):
            return super().over(forward, *args)

    def hear(self, function: Function, args: Any, kwargs: Any) -> Any:
        script = self._script
        call = script.calls[self.done] if self.done < len(script.calls) else None
        try:
            if (
                call is not None
                and function == call.function
                and frozen((args, kwargs), self._number_of) == call.arguments
                and calls.current_settings(script.device.type) == call.settings
            ):
                self.done += 1
                return thawed(call.result, self._tensors)
        except FallbackError:
            pass
        self.stop(_DIFFERS)
        return function(*args, **kwargs)

    def stop(self, reason: str) -> None:
        if self.reason is None:
            self.reason, gpu = reason, torch.get_device_module(self._script.device)
            # PyTorch's modes, transforms and streams belong to a thread. A new one has none that were entered since.
            gpu.synchronize(self._script.device)
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._catch_up).result()
            gpu.synchronize(self._script.device)

    def _number_of(self, tensor: Tensor) -> int:
        return self._numbers.get(id(tensor), -1)

    def _catch_up(self) -> None:
        script, hollow = self._script, set(self._script.placeholders)

        def keep(call: Call, result: Any) -> None:
            for number, tensor in calls.tensors_by_number(call.result, result):
                if number in hollow:
                    hollow.remove(number)
                    placeholders.materialize(self._tensors[number], tensor, self._forwarders)

        with torch.cuda.device(script.device) if script.device.type == "cuda" else nullcontext():
            script.make(script.calls[: self.done], self._tensors, keep)
        self._tensors, script.placeholders = {}, dict.fromkeys(script.placeholders, torch.empty(0))
