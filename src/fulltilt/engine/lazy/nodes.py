"""Deferred calls, and the groups in which they run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fulltilt._native import Norm
from fulltilt.engine.lazy.values import Value
from fulltilt.engine.ops.norms import Normalisation

IsHeld = Callable[[Value], bool]


@dataclass(slots=True, eq=False)
class Node:
    """A deferred call. Each input is a `Value`, a real tensor, a seed or None."""

    does: Any  # an op, a part of an epilogue, a formula or a view
    inputs: tuple[Any, ...]
    outputs: tuple[Value, ...]
    copied: tuple[int, ...] = ()
    label: object = None  # for an observer

    @property
    def output(self) -> Value:
        return self.outputs[0]


class Fused(NamedTuple):
    """PyTorch lets a model change any tensor that its own backward pass does not need, so ours must not rely on one."""

    op: Any
    inputs: tuple[Any, ...]
    nodes: list[Node]
    copied: tuple[int, ...] = ()  # the inputs that the op saves, though PyTorch may not
    keeps_output: bool = False  # likewise
    first_result: Value | None = None  # if the op has two. The last node's output is always its last.


def may_change(operand: object, is_held: IsHeld) -> bool:
    """Whether the model could still write to this operand's memory."""
    if type(operand) is not Value:
        return True
    return any(is_held(member) or member.is_materialized for member in operand.family())


def writes(node: Node) -> bool:
    return type(node.does) is Normalisation and node.does.kind == Norm.batch
