"""Reports what runs each layer of a model."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node
from torch.nn.parallel import DistributedDataParallel

from fulltilt.engine import extension
from fulltilt.engine.accelerate import is_compiled, plain_class
from fulltilt.engine.capture import Capture
from fulltilt.engine.obstacles import find_obstacle
from fulltilt.engine.rewrite import rewrite, run_checkpointed

Row = tuple[str, str, str, str]
HEADINGS: Row = ("Layer", "Does", "Output", "Runs on")
LAYERWISE = "Large convolutions run on the kernels one by one, and PyTorch runs the rest."


def explain(model: nn.Module, *inputs: Any, **named_inputs: Any) -> str:
    """A table of the kernel that runs each layer on these inputs, and of what PyTorch runs instead, and why.

    The model runs once, in the mode that it is in. Its buffers and the random generator are left as they were.
    """
    if isinstance(model, DistributedDataParallel):
        model = model.module
    rows: list[Row] = []
    graphs: list[GraphModule] = []

    def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        graphs.append(rewrite(module))
        return _Recorder(module, rows).run

    if obstacle := "it is compiled already" if is_compiled(model) else find_obstacle((*inputs, *named_inputs.values())):
        return f"PyTorch runs the whole model: {obstacle}."
    capture = Capture(backend)
    with _undone_afterwards(model):
        if not capture.refusal(model):
            capture.run(plain_class(model).forward, model, inputs, named_inputs)
    if refusal := capture.refusal(model):
        return f"The model is not captured: {refusal}. {LAYERWISE}"
    for name, layer in model.named_modules():
        if isinstance(layer, nn.RNNBase):
            rows.append((name, type(layer).__name__, "", "PyTorch: recurrent layers are not captured"))
    lines = [f"Kernels: {extension.kernels.name}, on {torch.get_num_threads()} threads", *_table([HEADINGS, *rows])]
    if not graphs:
        lines.append(f"Nothing could be captured; TORCH_LOGS=graph_breaks shows why. {LAYERWISE}")
    elif len(graphs) > 1:
        lines.append(f"Captured in {len(graphs)} pieces. PyTorch runs the rest; TORCH_LOGS=graph_breaks shows where.")
    return "\n".join(lines)


@contextmanager
def _undone_afterwards(model: nn.Module) -> Iterator[None]:
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for buffer, before in saved:
            buffer.data.copy_(before)


class _Recorder(Interpreter):
    def __init__(self, module: GraphModule, rows: list[Row]) -> None:
        super().__init__(module)
        self._rows = rows

    def run_node(self, n: Node) -> Any:
        from fulltilt.engine.graph.calls import is_bookkeeping, is_call
        from fulltilt.engine.graph.fusion import REASON, REPLACED
        from fulltilt.engine.ops.base import Op, in_pytorch
        from fulltilt.engine.ops.layout import Restore

        arguments, _ = self.fetch_args_kwargs_from_env(n)
        if arguments and isinstance(arguments[0], GraphModule) and n.target is run_checkpointed:
            return _Recorder(arguments[0], self._rows).run(*arguments[1:])
        result = super().run_node(n)
        if not is_call(n) or is_bookkeeping(n) or not isinstance(result, Tensor):
            return result
        runner = n.target.describe(*arguments) if isinstance(n.target, Op) else in_pytorch(n.meta[REASON])
        calls = [] if isinstance(n.target, Restore) else n.meta.get(REPLACED, [(n.target, n.meta)])
        layers = ", ".join(dict.fromkeys(filter(None, (_layer_name(meta) for _, meta in calls))))
        does = " + ".join(getattr(target, "__name__", target) for target, _ in calls)
        if runner:
            self._rows.append((layers, does, "x".join(map(str, result.shape)), runner))
        return result


def _layer_name(meta: dict[str, Any]) -> str:
    """From a path like L['model']._modules['body'][0], as Dynamo spells it."""
    path, _ = next(reversed(meta.get("nn_module_stack", {}).values()), ("", None))
    return ".".join(word for word in re.findall(r"\w+", path)[2:] if word != "_modules")


def _table(rows: list[Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
