"""Writing an ONNX graph as one would write NumPy, for the preprocessing that `export --raw` adds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from fulltilt.data.terms import Array

DOUBLE, FLOAT, INT64 = TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.INT64
_DOMAINS = {"LabelEncoder": "ai.onnx.ml"}


class Graph:
    """Any operator is a method, as in `graph.Sqrt(x)`. Python's floats become doubles, and its integers int64."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self.inputs, self.nodes = prefix, list[ValueInfoProto](), list[NodeProto]()

    def input(self, name: str, dtype: type, shape: Sequence[int | str]) -> "Value":
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return Value(self, name)

    def __getattr__(self, operator: str) -> Callable[..., "Value"]:
        return lambda *inputs, **attributes: self.several(operator, 1, *inputs, **attributes)[0]

    def several(self, operator: str, outputs: int, *inputs: Any, **attributes: Any) -> list["Value"]:
        """For an operator with several outputs. An input of None is left out."""
        names = [
            "" if each is None else (each if isinstance(each, Value) else self._constant(each)).name for each in inputs
        ]
        made = [f"{self.prefix}{len(self.nodes)}.{place}" for place in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, made, domain=_DOMAINS.get(operator), **attributes))
        return list(map(partial(Value, self), made))

    def _constant(self, value: Any) -> "Value":
        array = np.asarray(value)
        return self.Constant(
            value=numpy_helper.from_array(array.astype(np.int64) if array.dtype.kind == "i" else array)
        )


def _operator(name: str, *, is_reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda own, other: getattr(own.graph, name)(*((other, own) if is_reflected else (own, other)))


@dataclass(frozen=True)
class Value:
    graph: Graph
    name: str

    __add__, __sub__, __mul__, __truediv__, __matmul__ = map(_operator, ("Add", "Sub", "Mul", "Div", "MatMul"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (
        _operator(each, is_reflected=True) for each in ("Add", "Sub", "Mul", "Div")
    )
    __lt__, __gt__, __ge__ = map(_operator, ("Less", "Greater", "GreaterOrEqual"))
    __array_ufunc__ = None  # so that an array on the left leaves the operation to this

    def to(self, dtype: int) -> "Value":
        return self.graph.Cast(self, to=dtype)

    def size(self, axis: int) -> "Value":
        return self.graph.Gather(self.graph.Shape(self), axis)

    def part(self, axis: int, start: int, stop: int = np.iinfo(np.int64).max) -> "Value":
        return self.graph.Slice(self, [start], [stop], [axis])

    def with_axis(self, *axes: int) -> "Value":
        return self.graph.Unsqueeze(self, list(axes))


@dataclass(frozen=True)
class RawInputs:
    """What a kind's preprocessing gives, and made-up samples to check it on."""

    encoded: Value  # a batch, as `Encoding` would give it
    description: str
    feeds: list[dict[str, Array]]  # for the graph
    given: list[Any]  # the same, as `predict` takes them
