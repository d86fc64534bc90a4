"""The calls that have been deferred, and the running of them."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from fulltilt.engine import arithmetic, context, internals
from fulltilt.engine.fallback import notice
from fulltilt.engine.lazy import fusion, values
from fulltilt.engine.lazy.nodes import Fused, Node, may_change, writes
from fulltilt.engine.lazy.values import Value
from fulltilt.engine.lazy.views import View
from fulltilt.engine.ops.pointwise import Chain
from fulltilt.engine.sharding import shard
from fulltilt.errors import describe


class Observer(Protocol):
    """Sees all the work that a model's calls turn into."""

    def label(self, func: object) -> object:
        """Called as the model makes a call, which may run later."""

    def run_kernel(self, labels: Sequence[Any], kernel: str, work: Callable[[], Any], inputs: object) -> Any: ...

    def run_fallback(self, labels: Sequence[Any], reason: str, work: Callable[[], Any], inputs: object) -> Any: ...


observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


class Choices:
    """What fusion went by. A checkpoint's second run goes by the same, so that it saves the same tensors.

    Only calls with a gradient are counted, since the first run may also fill a cache.
    """

    def __init__(self, earlier: "Choices | None" = None) -> None:
        self.is_replay = earlier is not None
        self.flushes: set[int] = earlier.flushes if earlier else set()
        self._held: dict[int, bool] = earlier._held if earlier else {}

    def is_held(self, value: Value) -> bool:
        return self._held.setdefault(value.serial, value.is_held()) if value.serial else value.is_held()


class Trace:
    """Nothing that could change a deferred call's inputs, or read its results, may run before `flush`."""

    def __init__(self, choices: Choices | None = None) -> None:
        self.observer = observer.get()
        self.lock = threading.RLock()  # another thread may be handed a placeholder
        self.has_convolved = self.has_pending_writes = False
        # If not, a result that the model holds is materialized before anything reads it.
        self.keeps_layouts = values.can_swap()
        self.hooks = internals.saved_tensor_hooks()
        self.forwarders: list[Tensor] = []
        self._is_held = choices.is_held if choices else Value.is_held
        self._choices, self._serial = choices, 0
        self._nodes: list[Node] = []
        self._values: list[weakref.ref[Value]] = []
        self._context: tuple[Any, ...] = ()
        self._reason: str | None = None
        self._is_fast = False  # as the deferred calls were made

    def fallback_reason(self) -> str | None:
        """Why PyTorch has to run whatever is called now."""
        if self._choices and self._choices.is_replay and self._serial in self._choices.flushes:
            self.flush()
        if arithmetic.is_fast.get() != self._is_fast:
            self.flush()
            self._is_fast = not self._is_fast
        if (now := context.snapshot()) != self._context:
            self.flush()
            self._context, self._reason = now, context.fallback_reason()
            # A checkpoint that we do not know would run these calls again without us, and expect the same.
            if context.is_inside_autograd_function():
                self._reason = "inside an autograd.Function"
            elif internals.saved_tensor_hooks() != self.hooks:
                self._reason = "under hooks on saved tensors"
            if self._reason:
                self.materialize_all()
        return self._reason

    def value_of(self, tensor: object) -> Value | None:
        value: Value | None = getattr(tensor, values.ATTRIBUTE, None) if isinstance(tensor, Tensor) else None
        return value if value is not None and value.owner is self and not value.is_materialized else None

    def new_value(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Value:
        value = Value(self, shape, strides)
        self._values.append(weakref.ref(value))
        return value

    def defer(self, node: Node) -> None:
        for operand in node.inputs:
            if type(operand) is Value:
                operand.uses += 1
        for output in node.outputs:
            if output.requires_grad:
                output.serial = self._serial = self._serial + 1
        self.has_pending_writes = self.has_pending_writes or writes(node)
        self._nodes.append(node)

    def flush(self) -> None:
        if self._nodes:
            if self._choices:
                self._choices.flushes.add(self._serial)
            self._in_own_context(self._run_nodes)

    def materialize(self, value: Value) -> None:
        with self.lock:
            self.flush()
            if value.is_materialized:
                return
            if not value.is_computed():
                raise RuntimeError("This tensor was never computed, because the forward pass failed before it was.")
            self._in_own_context(partial(self._materialize, value))

    def materialize_all(self) -> None:
        with self.lock:
            try:
                self.flush()
            finally:
                held = [value for reference in self._values if (value := reference()) and value.is_held()]
                self._values = [weakref.ref(value) for value in held if not value.is_computed()]
                for value in held:
                    if value.is_held() and value.is_computed():
                        self.materialize(value)

    def _in_own_context(self, work: Callable[[], None]) -> None:
        if context.snapshot()[1:] == self._context[1:] and not self._reason:
            with internals.without_function_modes():
                if torch.is_grad_enabled() == self._context[0]:
                    return work()
                with torch.set_grad_enabled(self._context[0]):
                    return work()

        def with_own_modes() -> None:
            with torch.inference_mode(self._context[1]), torch.set_grad_enabled(self._context[0]):
                work()

        # The model has since entered some context. Whichever it is, a new thread is outside it.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(with_own_modes).result()

    def _materialize(self, value: Value) -> None:
        if self.observer is None or not value.needs_copy():
            value.materialize()
        else:
            labels, kernel = [self.observer.label("copy")], "change to PyTorch's layout"
            self.observer.run_kernel(labels, kernel, value.materialize, value.tensor)

    def can_recover_from(self, error: Exception) -> bool:
        """Hooks and other workers raise errors of their own, and have already seen the op that failed."""
        return not (isinstance(error, MemoryError) or self.hooks or shard.with_peers())

    def _run_nodes(self) -> None:
        nodes, self._nodes, self.has_pending_writes = self._nodes, [], False  # after an error, the rest are dropped
        groups = fusion.fuse(nodes, self._is_held)[::-1]
        del nodes  # so that each result is freed as soon as its last reader has run
        with arithmetic.fast(self._is_fast):
            while groups:
                self._run(groups.pop())

    def _run(self, fused: Fused) -> None:
        op, inputs, nodes, copied, keeps_output, first_result = fused
        outputs = nodes[-1].outputs
        if type(op) is View:
            results = self._observed(nodes, None, "a view", partial(op.take, inputs[0], outputs), inputs[0].tensor)
            for output, result in zip(outputs, results, strict=True):
                output.tensor = result
            return
        tensors = [operand.tensor if type(operand) is Value else operand for operand in inputs]
        (output,) = outputs
        if output.requires_grad:
            for place in op.recomputes_from(tensors) if type(op) is Chain else copied:
                if tensors[place] is not None and may_change(inputs[place], self._is_held):
                    tensors[place] = tensors[place].clone()
        try:
            if self.observer is None:
                result = op(*tensors)
            else:
                reason = op.fallback_reason(*tensors)
                result = self._observed(nodes, op.describe(*tensors), reason, partial(op, *tensors), tensors)
        except Exception as error:
            if not self.can_recover_from(error):
                raise
            result = op.reference(*tensors)
            report_fault(error)
        if first_result is not None:
            first_result.tensor, result = result
        is_exposed = keeps_output and output.requires_grad and may_change(output, self._is_held)
        output.tensor = result.clone() if is_exposed else result
        if not self.keeps_layouts and output.is_held():
            output.materialize()

    def _observed(
        self, nodes: list[Node], kernel: Any, reason: str | None, work: Callable[[], Any], inputs: Any
    ) -> Any:
        if self.observer is None:
            return work()
        labels = [node.label for node in nodes]
        if reason:
            return self.observer.run_fallback(labels, reason, work, inputs)
        return self.observer.run_kernel(labels, kernel, work, inputs)


def report_fault(error: Exception) -> None:
    notice("fault", f"the engine failed on a layer ({describe(error)}), so PyTorch runs it. Please report this.")
