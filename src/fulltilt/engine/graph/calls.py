"""What we know about PyTorch calls that have no kernel here. Of any other call, nothing is assumed."""

import operator

import torch
import torch.nn.functional as F
from torch.fx import Node

from fulltilt.engine.graph.examples import example

# These give the same values for any memory layout, in a new tensor unless they work in place.
_LAYOUT_BLIND = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.neg),
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv),
    *(torch.add, torch.sub, torch.mul, torch.div, torch.mean, torch.sum, torch.amax, torch.clamp, torch.abs),
    *("add", "sub", "mul", "div", "mean", "sum", "amax", "clamp", "abs", "add_", "sub_", "mul_", "div_", "clamp_"),
    *(torch.relu, torch.tanh, torch.sigmoid, "relu", "tanh", "sigmoid", "relu_", "tanh_", "sigmoid_"),
    *(F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu, F.mish, F.prelu, F.softplus),
    *(F.hardsigmoid, F.hardswish, F.tanh, F.sigmoid, F.layer_norm),
    *(torch.cat, torch.concat, F.interpolate, F.pad, torch._C._nn.pad, F.dropout1d, F.dropout2d),
}
_VIEWS = {torch.permute, torch.transpose, "permute", "transpose"}
_GRAD_MODE_SWITCHES = {"_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode"}
_SIZE_METHODS = {"size", "dim", "numel"}
_SIZE_ATTRIBUTES = {"shape", "ndim", "dtype", "device"}


def is_call(node: Node) -> bool:
    return node.op in ("call_function", "call_method")


def is_layout_blind(node: Node) -> bool:
    return is_call(node) and node.target in _LAYOUT_BLIND and "out" not in node.kwargs


def is_view(node: Node) -> bool:
    return is_call(node) and node.target in _VIEWS


def returns_its_input(node: Node) -> bool:
    """Whether the call's result is the very tensor it was given, changed in place or not."""
    if not (is_call(node) and node.args) or (result := example(node)) is None:
        return False
    return result is example(node.args[0])


def asks_for_size(node: Node) -> bool:
    if node.op == "call_method":
        return node.target in _SIZE_METHODS
    return node.target is getattr and node.args[1] in _SIZE_ATTRIBUTES


def is_bookkeeping(node: Node) -> bool:
    """Whether the node can neither see nor change a float tensor's values, so that a chain may be fused across it."""
    if node.op in ("placeholder", "get_attr") or asks_for_size(node):
        return True
    if node.target is operator.getitem:
        return isinstance(source := node.args[0], Node) and asks_for_size(source)
    # Batch norm counts its batches.
    counter = example(node)
    return node.target == "add_" and counter is not None and counter.dtype == torch.int64


def readers(node: Node) -> list[Node]:
    """The users of a node that want more than its size."""
    return [user for user in node.users if not asks_for_size(user)]


def has_sole_reader(node: Node) -> bool:
    """Whether one call reads the node, in the same grad mode. If so, that call may as well work on a copy.

    Under `no_grad`, a tensor changed in place keeps its history, whereas a copy has none.
    """
    if len(only := readers(node)) != 1:
        return False
    while node is not only[0]:
        node = node.next
        if getattr(node.target, "__name__", None) in _GRAD_MODE_SWITCHES:
            return False
    return True
