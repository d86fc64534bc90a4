"""What Dynamo recorded about the value of each node."""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Node

from fulltilt.engine.ops import layout


def example(node: object) -> Tensor | None:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) else None


def objection(node: object) -> str | None:
    """Why the kernels cannot read or write this value."""
    value = example(node)
    if value is None or type(value) is not FakeTensor or value.layout != torch.strided:
        return "not an ordinary tensor"
    if value.device.type != "cpu":
        return f"on {value.device.type}"
    if value.dtype != torch.float32:
        return f"{str(value.dtype).removeprefix('torch.')}, not float32"
    return "its size depends on the data" if None in _hints(value.shape) else None


def example_shape(node: Node) -> tuple[int | None, ...]:
    return _hints(node.meta["example_value"].shape)


def eager_order(node: Node) -> layout.Order:
    """The memory order that plain PyTorch gives this value."""
    return layout.order_of(example_shape(node), _hints(node.meta["example_value"].stride()))


def _hints(sizes: tuple[int | torch.SymInt, ...]) -> tuple[int | None, ...]:
    # int() would tie the graph to this one size.
    return tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)
