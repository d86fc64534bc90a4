"""Adds a call that the record does not have yet. This is the only time that Python of ours looks at a call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fulltilt import _native
from fulltilt._native import Token
from fulltilt.engine import extension
from fulltilt.engine.fallback import NO_KERNEL, FallbackError, report_fault, require
from fulltilt.engine.graph.shapes import strides_in
from fulltilt.engine.graph.symbols import Scope, line_of
from fulltilt.engine.graph.values import Graph, Node, Value
from fulltilt.engine.lazy import formats, readers
from fulltilt.engine.lazy.observing import observer
from fulltilt.engine.lazy.readers.arguments import Reading
from fulltilt.engine.ops.views import Reshape
from fulltilt.engine.plans.assembly import port_of

_OBJECTS: list[Any] = []  # each setting that is no number, by the number that it has in a signature
_TYPES: dict[Any, int] = {
    **dict.fromkeys((int, np.int64, np.int32), Token.integer.value),
    **dict.fromkeys((float, np.float64, np.float32), Token.real.value),
    **dict.fromkeys(
        (bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format), Token.object.value
    ),
}
_native.use_argument_types(_TYPES, _OBJECTS)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # which all of PyTorch's functions in C take too


@dataclass(eq=False)
class Call:
    """Python's part of an entry in the record."""

    previous: "Call | None"
    nodes: list[Node]
    values: list[Value]  # for the slots that it adds
    path: int  # a digest of the functions called up to here, whatever their sizes and numbers


class History:
    """The graph of the calls that lead to one entry."""

    def __init__(self, last: Call | None) -> None:
        self.last: Call | None = None
        self.nodes: list[Node] = []
        self.values: list[Value] = []
        self.slots: dict[Value, int] = {}
        self.viewed: set[Value] = set()
        calls = []
        while last is not None:
            calls.append(last)
            last = last.previous
        for call in reversed(calls):
            self.add(call)

    def add(self, call: Call) -> None:
        self.last = call
        self.nodes += call.nodes
        self.slots.update((value, slot) for slot, value in enumerate(call.values, len(self.values)))
        self.values += call.values
        self.viewed.update(value.base for value in call.values if value.base is not None)


class Recorder:
    """Numbers that have differed between two calls at one place become symbols, so that a third needs no new entry."""

    def __init__(self) -> None:
        self.size = 0
        self._history = History(None)
        self._seen: dict[tuple[int, int], list[float | None]] = {}

    def history(self, last: Call | None) -> History:
        if last is not None and last.previous is self._history.last:
            self._history.add(last)
        elif last is not self._history.last:
            self._history = History(last)
        return self._history

    def record(self, trace: Any, tokens: list[int], numbers: list[float]) -> None:
        last, (func, reader) = trace.position, readers.READERS[tokens[0]]
        history = self.history(last)
        path = hash((last.path if last else 0, tokens[0], len(history.values)))
        seen = self._seen.get(place := (path, hash(tuple(tokens))), numbers)
        self._seen[place] = known = [now if now == before else None for now, before in zip(numbers, seen, strict=True)]
        varying = [at for at, number in enumerate(known) if number is None]
        watcher, reading = observer.get(), Reading(history.nodes)
        graph = Graph(bool(tokens[1]), () if watcher is None else (watcher.label(func),))
        with Scope(trace.variables).active() as scope, graph.active(), reading.active():
            arguments = _Arguments(tokens[2:], numbers, varying, history.values, scope)
            try:
                args, kwargs = arguments.of_call()
                result = _read(reader, args, kwargs)
                stored = formats.of_results(func, [*args, *kwargs.values()], result, reading)
                formats.round_where_it_shows(func, graph.nodes, stored)
                call = Call(last, graph.nodes, arguments.new, path)
                deferral = _deferral(call, result, reading, history, stored, aliases=func in readers.ALIASING)
                # A checkpoint's second run may find in a cache what its first computed, and must still save the same.
                require(
                    not trace.must_save_alike or any(map(Node.is_differentiable, graph.nodes)),
                    "under hooks on saved tensors",
                )
                note: object = call
            except FallbackError as fallback:
                note, deferral = str(fallback), None
            except Exception as error:
                report_fault(error)
                note, deferral = "the engine failed on it", None
            trace.add_entry(note, varying, scope.calculation(), deferral)
        self.size += 1 + len(graph.nodes)


def _read(reader: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return reader(*args, **{_NUMPY_NAMES.get(name, name): each for name, each in kwargs.items()})
    except (TypeError, AttributeError, ValueError, IndexError, ZeroDivisionError):
        raise FallbackError("no kernel for these arguments") from None


class _Arguments:
    """Reads a `Signature` of csrc/python/signature.h, with a value for each tensor."""

    def __init__(
        self, tokens: list[int], numbers: list[float], varying: list[int], values: list[Value], scope: Scope
    ) -> None:
        self.new: list[Value] = []
        self._tokens, self._numbers = iter(tokens), iter(enumerate(numbers))
        self._varying, self._values, self._scope = set(varying), values, scope

    def of_call(self) -> tuple[Sequence[Any], dict[str, Any]]:
        args = self._next()
        return args, {self._next(): self._next() for _ in range(next(self._tokens))}

    def _next(self) -> Any:
        tokens: Iterator[int] = self._tokens
        match token := next(tokens):
            case Token.slot:
                slot = next(tokens)
                return self._values[slot] if slot < len(self._values) else self.new[slot - len(self._values)]
            case Token.new_tensor:
                element, requires_grad, is_parameter, rank = (next(tokens) for _ in range(4))
                shape, strides = (tuple(self._number(int) for _ in range(rank)) for _ in range(2))
                self.new.append(value := Value(shape, extension.DTYPES[element], bool(requires_grad), strides))
                value.is_parameter = bool(is_parameter)
                return value
            case Token.integer | Token.real:
                return self._number(int if token == Token.integer else float)
            case Token.object:
                return _OBJECTS[next(tokens)]
            case Token.slice:
                return slice(self._next(), self._next(), self._next())
        return (tuple if token == Token.tuple else list)([self._next() for _ in range(next(tokens))])

    def _number(self, kind: type) -> Any:
        at, number = next(self._numbers)
        return self._scope.variable(kind(number)) if at in self._varying else kind(number)


def _deferral(
    call: Call, result: Any, reading: Reading, history: History, stored: torch.dtype, aliases: bool
) -> _native.Deferral:
    """Completes `call` with the values for the errands' results and for the placeholders."""
    results = list(result) if isinstance(result, tuple | list) else [result]
    made = {output for node in call.nodes for output in node.outputs}
    if not aliases:
        results = [_as_own_tensor(value, made) for value in results]
    outputs = [value for value in dict.fromkeys(results) if value.node is not None and value not in history.slots]
    require(all(size > 0 for value in outputs for size in value.shape), "it has no values")
    roots = {value.root for value in outputs}
    for value in (*made, *outputs):
        if value.root in roots and value.dtype is torch.float32:
            value.stored = stored
    # No draw is made for a call that a check then leaves to PyTorch.
    errands = sorted(reading.errands, key=lambda errand: errand.result is not None)
    call.values += [errand.result for errand in errands if errand.result is not None] + outputs
    own_slots = {value: slot for slot, value in enumerate(call.values, len(history.values))}

    def slot_of(value: Value) -> int:
        return own_slots[value] if value in own_slots else history.slots[value]

    overwritten = -1
    if reading.overwritten is not None:
        (target, _), (output,) = reading.overwritten, outputs
        is_own = target.node is not None and target.base is None and target not in history.viewed
        require(is_own, "it changes a tensor that may be shared")
        # Such a tensor keeps its history, whereas a new one would have none.
        require(output.requires_grad or not target.requires_grad, "it changes a tensor behind autograd's back")
        overwritten, output.strides = slot_of(target), target.strides
    written = [node.inputs[place] for node in call.nodes for place in node.op.changes if node.inputs[place] is not None]
    require(all(value.node is None for value in written), NO_KERNEL)
    return _native.Deferral(
        [
            (each.function, list(map(slot_of, each.tensors)), list(map(line_of, each.numbers)), each.result is not None)
            for each in errands
        ],
        list(map(slot_of, written)),
        [(port_of(value), value.requires_grad) for value in outputs],
        overwritten,
        list(map(slot_of, results)),
        type(result) if isinstance(result, tuple | list) else None,
    )


def _as_own_tensor(value: Value, made: set[Value]) -> Value:
    """To the model it shares no memory, even if it is a view of something in the graph."""
    if value not in made:
        value = Reshape(value.shape)(value)
    if value.base is not None and not value.is_in(value.order()):
        value.strides = strides_in(value.shape)
    value.base, value.offset = None, 0
    return value
