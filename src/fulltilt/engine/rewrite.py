"""The `torch.compile` backend. It swaps calls in Dynamo's graph for our ops, and compiles nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from fulltilt.engine import extension


def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    return rewrite(module).forward


def rewrite(module: GraphModule) -> GraphModule:
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
            node.target = run_checkpointed
            rewrite(getattr(module, node.args[0].target))
    if extension.load() is None:
        from fulltilt.engine.graph.fusion import fuse
        from fulltilt.engine.graph.layouts import restore_layouts

        fuse(module.graph)
        restore_layouts(module.graph)
    module.recompile()
    return module


def run_checkpointed(body: GraphModule, *inputs: Any, use_reentrant: bool | None = None, **options: Any) -> Any:
    """Dynamo leaves checkpointing to AOTAutograd, which we skip.

    It lists parameters and buffers as inputs. They must not be saved as such, since batch norm changes its buffers.
    """
    options.pop("determinism_check", None)
    if use_reentrant is not False:
        options["early_stop"] = False
    return checkpoint(lambda: body.forward(*inputs), use_reentrant=False, **options)
