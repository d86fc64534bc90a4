"""A model's graph for TensorBoard, recorded from a forward pass of its copy.

Watching the torch calls as they happen works for any Python that the model runs, where tracing would not.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensorboard.compat.proto.graph_pb2 import GraphDef
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fulltilt.engine.copying import frozen_copy
from fulltilt.engine.nested import tensors_in
from fulltilt.engine.step import Call, call_with

_GRAPH_VERSION = 22  # TensorBoard assumes an ancient format where none is stated


def model_graph(model: nn.Module, inputs: Any, call: Call = call_with) -> GraphDef:
    """A node per torch call and per weight, grouped by the module it belongs to."""
    with frozen_copy(model) as twin:
        recorder = _Recorder(twin)
        recorder.add_node("input", "Input", [], list(tensors_in(inputs)))
        for name, module in twin.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(partial(recorder.enter_module, name))
                module.register_forward_hook(recorder.leave_module)
        with recorder:
            output = call(twin, inputs)
    recorder.add_node("output", "Output", list(tensors_in(output)), [])
    return recorder.graph


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.graph = GraphDef()
        self.graph.versions.producer = _GRAPH_VERSION
        self._root = type(model).__name__
        self._scopes = [self._root]
        self._uses: Counter[str] = Counter()
        # The tensor is kept beside its producer's name so that its id is not reused.
        self._producers: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            self.add_node(self._scope_of(name), "Parameter", [], [tensor])

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if outputs := list(tensors_in(result)):
            op = getattr(func, "__name__", "call").strip("_")
            self.add_node(f"{self._scopes[-1]}/{op}", op, list(tensors_in([args, kwargs])), outputs)
        return result

    def enter_module(self, name: str, *_: object) -> None:
        self._scopes.append(self._scope_of(name))

    def leave_module(self, *_: object) -> None:
        self._scopes.pop()

    def add_node(self, name: str, op: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name = re.sub(r"[^\w/]", "_", name)
        self._uses[name] += 1
        if self._uses[name] > 1:
            name = f"{name}-{self._uses[name]}"
        sources = [self._producers[id(tensor)][0] for tensor in inputs if id(tensor) in self._producers]
        node = self.graph.node.add(name=name, op=op, input=sources)
        for slot, tensor in enumerate(outputs):
            self._producers[id(tensor)] = (f"{name}:{slot}" if slot else name, tensor)
            shape = node.attr["_output_shapes"].list.shape.add()
            for size in () if tensor.is_nested else tensor.shape:
                shape.dim.add(size=size)

    def _scope_of(self, qualified_name: str) -> str:
        return f"{self._root}/{qualified_name.replace('.', '/')}"
