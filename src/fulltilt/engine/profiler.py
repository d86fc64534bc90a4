"""Times each piece of work in a model's forward and backward pass, and notes its layer and what ran it."""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from fulltilt import _native
from fulltilt.engine import internals
from fulltilt.engine.fallback import NO_KERNEL
from fulltilt.engine.functions import KernelFunction
from fulltilt.engine.graph import values
from fulltilt.engine.lazy.calls import name_of
from fulltilt.engine.lazy.observing import observer
from fulltilt.engine.nested import tensors_in
from fulltilt.engine.ops.views import View

FUSED_PASS = "one fused pass"


@dataclass(eq=False)
class Call:
    """The label of one call of the model's."""

    layer: str  # as `named_modules` has it
    family: str  # the same for this layer in each of the repeated blocks
    name: str
    number: int = 0  # later calls have higher ones
    kernels: list[str] = field(default_factory=list)  # those of its nodes
    output: tuple[int, ...] | None = None


@dataclass(eq=False)
class Work:
    calls: Sequence[Call]
    kernel: str | None
    reason: str | None  # why PyTorch ran it
    output: tuple[int, ...] | None = None
    computes: bool = True  # as a view or a question does not
    seconds: float = 0.0


class Profiler:
    """An observer of one runner. A later pass replays the first, with its labels, and so gives the better times."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): (name, _family(name, module)) for name, module in model.named_modules()}
        self._layers = [("", "")]
        self._numbers = itertools.count()
        self._latest = Call("", "", "")
        self._copying = Call("", "", "change of layout", kernels=["copy"])
        # Their time is that of their plans' steps, and Python between the calls.
        self._own_nodes = {"AsStridedBackward0"} | {
            f"{each.__name__}Backward" for each in KernelFunction.__subclasses__()
        }
        self._events: list[Work | tuple[list[Call], float, bool]] = []  # a step has whether it is in the backward pass
        self._owners: dict[Node, Work | None] = {}
        self._accounted = 0.0  # seconds, so that work within other work counts once
        self._is_in_fallback = self._is_in_backward = False

    @contextmanager
    def observing(self) -> Iterator[None]:
        """For one pass."""

        def enter(module: nn.Module, *_: object) -> None:
            self._layers.append(self._names.get(id(module), self._layers[-1]))

        def leave(*_: object) -> None:
            self._layers.pop()

        self._events, self._is_in_backward = [], False
        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            token = observer.set(self)
            try:
                yield
            finally:
                observer.reset(token)
                self._owners.clear()

    @contextmanager
    def timing_backward(self, outputs: list[Tensor]) -> Iterator[None]:
        """Adds the time of each of PyTorch's nodes to the call that made it."""
        self._claim(outputs, None)
        self._is_in_backward = True

        def add(work: Work, sign: int, *_: object) -> None:
            work.seconds += sign * (time.perf_counter() - self._accounted)

        with ExitStack() as hooks:
            for node, work in self._owners.items():
                if work is not None:
                    hooks.enter_context(node.register_prehook(partial(add, work, -1)))
                    hooks.enter_context(node.register_hook(partial(add, work, 1)))
            yield

    def work(self) -> list[Work]:
        """That of the last pass, in order. Calls that share a step of the forward pass are one piece of work."""
        groups: dict[Call, set[Call]] = {}
        for event in self._events:
            if not isinstance(event, Work) and not event[2]:
                group = set(event[0]).union(*(groups.get(call, ()) for call in event[0]))
                groups.update(dict.fromkeys(group, group))
        fused: dict[Call, Work] = {}
        found: dict[Work, None] = {}
        for event in self._events:
            if isinstance(event, Work):
                found[event] = None
                continue
            calls, seconds, _ = event
            for call in calls:
                if call not in fused:
                    work = _on_kernels(groups.get(call, {call}))
                    fused.update(dict.fromkeys(work.calls, work))
                    found[work] = None
                fused[call].seconds += seconds / len(calls)
        return list(found)

    def label(self, func: object) -> Call:
        self._latest = Call(*self._layers[-1], func if isinstance(func, str) else name_of(func), next(self._numbers))
        return self._latest

    def note_nodes(self, nodes: Sequence[values.Node]) -> None:
        for node in nodes:
            calls: Sequence[Any] = node.labels
            for call in calls:
                call.output = tuple(map(int, node.output.shape))
                if not isinstance(node.op, View):
                    call.kernels.append(node.op.describe(*node.inputs))

    def note_step(self, labels: Sequence[Call], seconds: float) -> None:
        self._events.append(([*dict.fromkeys(labels)] or [self._copying], seconds, self._is_in_backward))
        self._accounted += seconds

    def run_fallback(self, labels: Sequence[Call], reason: str, work: Callable[[], Any], inputs: object) -> Any:
        if self._is_in_fallback:
            return work()
        self._is_in_fallback = True
        try:
            return self._run(Work(labels, None, reason), work, inputs)
        finally:
            self._is_in_fallback = False

    def _run(self, work: Work, run: Callable[[], Any], inputs: object) -> Any:
        with internals.without_function_modes():
            given = [each for each in tensors_in(inputs) if _is_real(each)]
            self._claim(given, None)
            bases = {id(storage): storage for storage in map(_storage_of, given)}
        start = time.perf_counter() - self._accounted
        result = run()
        work.seconds = time.perf_counter() - self._accounted - start
        self._accounted += work.seconds
        with internals.without_function_modes():
            results = [each for each in tensors_in(result) if _is_real(each)]
            self._claim([*results, *given], work)
            work.output = tuple(results[0].shape) if results and not results[0].is_nested else None
            changes = work.calls[0].name.endswith("_") and not work.calls[0].name.startswith("__get")
            in_place = changes or (len(results) == 1 and result is next(iter(given), None) and _is_in_place(inputs))
            work.computes = in_place or any(id(_storage_of(each)) not in bases for each in results)
        self._events.append(work)
        return result

    def _claim(self, tensors: list[Tensor], work: Work | None) -> None:
        """The nodes that no call has made are the engine's, or those of the model's own autograd functions."""
        waiting = [] if self._is_in_backward else [tensor.grad_fn for tensor in tensors]
        while waiting:
            node = waiting.pop()
            if node is None or node in self._owners or not node.next_functions:
                continue
            waiting += [following for following, _ in node.next_functions]
            if work is None and node.name() not in self._own_nodes:
                call = Call(self._latest.layer, self._latest.family, node.name())
                reason = "it is an autograd.Function" if isinstance(node, FunctionCtx) else NO_KERNEL
                self._events.append(own := Work([call], None, reason))
                self._owners[node] = own
            else:
                self._owners[node] = work


def _on_kernels(group: set[Call]) -> Work:
    calls = sorted(group, key=lambda call: call.number)
    kernels = dict.fromkeys(kernel for call in calls for kernel in call.kernels)
    kernel = ", ".join(each for each in kernels if each != FUSED_PASS) or (FUSED_PASS if kernels else "copy")
    return Work(calls, kernel, None, calls[-1].output)


def _is_real(tensor: Tensor) -> bool:
    return _native.trace_of(tensor) is None and not nn.parameter.is_lazy(tensor)


def _family(name: str, module: nn.Module) -> str:
    """The blocks in `layer3.1.conv1` repeat. The `conv2` beside it is another layer."""
    is_block = next(module.children(), None) is not None
    return re.sub(r"\d+" if is_block else r"\d+(?=.*\.)|(?<=\.)\d+$", "#", name)


def _storage_of(tensor: Tensor) -> object:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    try:
        return tensor.untyped_storage() if is_plain else tensor
    except NotImplementedError:  # inside a function transform
        return tensor


def _is_in_place(inputs: Any) -> bool:
    return isinstance(inputs, tuple) and isinstance(inputs[-1], dict) and bool(inputs[-1].get("inplace"))
