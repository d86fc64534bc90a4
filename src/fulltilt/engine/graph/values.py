"""Values, and the nodes that make them. Neither changes once its call is recorded, since many plans share them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from fulltilt.engine.graph.shapes import Shape, Strided, strides_in


class Value(Strided):
    """A tensor as the model would find it in PyTorch. A plan is free to keep it in another order, or nowhere."""

    def __init__(self, shape: Shape, dtype: torch.dtype, requires_grad: bool, strides: Shape | None = None) -> None:
        self.shape, self.requires_grad = tuple(shape), requires_grad
        # A plan computes all floats in float32. `stored` is the type of the model's tensor, if there ever is one.
        self.dtype, self.stored = torch.float32 if dtype.is_floating_point else dtype, dtype
        self.strides, self.offset = strides_in(shape) if strides is None else strides, 0
        self.node: Node | None = None  # None for a real tensor
        self.base: Value | None = None  # set if this is a view
        self.is_parameter = False

    @property
    def root(self) -> "Value":
        """The one whose memory it shares."""
        return self.base or self


@dataclass(slots=True, eq=False)
class Node:
    op: Any
    inputs: tuple[Any, ...]  # values, and None for those that are left out
    outputs: tuple[Value, ...]
    labels: tuple[object, ...] = ()  # of the calls that it stands for, if they are being observed

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def reads(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    def is_differentiable(self) -> bool:
        return any(output.requires_grad for output in self.outputs)


class Graph:
    """Takes the nodes that calling an op makes."""

    def __init__(self, is_grad_enabled: bool, labels: tuple[object, ...] = ()) -> None:
        self.nodes: list[Node] = []
        self.is_grad_enabled, self.labels = is_grad_enabled, labels

    @contextmanager
    def active(self) -> Iterator["Graph"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def add(self, op: Any, inputs: tuple[Any, ...], kinds: Sequence[tuple[Shape, torch.dtype]], tracks: bool) -> Node:
        """`kinds` has each output's shape and type. `tracks` says whether a gradient could pass through."""
        tracks = tracks and self.is_grad_enabled
        outputs = tuple(Value(shape, dtype, tracks and dtype is torch.float32) for shape, dtype in kinds)
        self.nodes.append(node := Node(op, inputs, outputs, self.labels))
        for output in outputs:
            output.node = node
        return node


_current: ContextVar[Graph] = ContextVar("graph")
current_graph = _current.get


def leading_to(nodes: Sequence[Node], wanted: Sequence[Value], with_writes: bool = False) -> list[Node]:
    """The nodes that these values depend on, in order. `with_writes` adds those that change a real tensor."""
    needed, kept = set(wanted), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or (with_writes and node.op.changes):
            needed.update(node.reads())
            kept.append(node)
    return kept[::-1]


def inputs_of(nodes: Sequence[Node]) -> list[Value]:
    """What these nodes read and do not make."""
    made = {output for node in nodes for output in node.outputs}
    return list(dict.fromkeys(value for node in nodes for value in node.reads() if value not in made))


def cost_of(nodes: Sequence[Node]) -> int:
    """Roughly, in multiplications."""
    return sum(node.op.cost(node) for node in nodes)
