"""Compares the engine with float64 PyTorch."""

import copy
import itertools
from contextlib import contextmanager

import torch
from torch import nn

import fulltilt as ft
from fulltilt.engine import arithmetic, timings
from fulltilt.engine.accelerate import on_engine
from fulltilt.engine.graph.symbols import Scope
from fulltilt.engine.graph.values import Graph, Value
from fulltilt.engine.lazy.attaching import Run, attach
from fulltilt.engine.lazy.calls import name_of
from fulltilt.engine.lazy.observing import observer
from fulltilt.engine.lazy.pieces import Piece
from fulltilt.engine.nested import tensors_in
from fulltilt.engine.ops import probing
from fulltilt.engine.ops.base import Layer
from fulltilt.engine.ops.methods import Goal
from fulltilt.engine.ops.views import View

TOLERANCE = 2e-5


def assert_close(found, exact, tolerance=TOLERANCE, scale=0.0):
    """The largest error must be within `tolerance` of the largest exact value, or of `scale` if that is more."""
    assert (found is None) == (exact is None)
    if found is not None:
        assert found.shape == exact.shape
        error = (found.detach().double() - exact.detach()).abs().max()
        assert error <= tolerance * max(exact.detach().abs().max(), scale)


class Call(nn.Module):
    """A model whose forward pass is `function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Log:
    """What a model's calls turned into: the layers' kernels, the steps of the plans, and the calls that PyTorch ran."""

    def __init__(self):
        self.kernels, self.steps, self.fallbacks, self.copies, self.flushes = [], [], [], 0, 0
        self.ops = []  # the layers, and every other node but the views

    def label(self, func):
        return [func if isinstance(func, str) else name_of(func).strip("_")]  # a list, so that each call's is its own

    def note_nodes(self, nodes):
        self.flushes += 1
        self.kernels += [_joined(node.labels) for node in nodes if isinstance(node.op, Layer)]
        self.ops += [_joined(node.labels) for node in nodes if not isinstance(node.op, View)]

    def note_step(self, labels, seconds):
        self.steps.append(_joined(labels))
        self.copies += not labels

    def run_fallback(self, labels, reason, work, inputs):
        self.fallbacks.append((_joined(labels), reason))
        return work()


def _joined(labels):
    return "+".join(name for (name,) in {id(label): label for label in labels}.values())


@contextmanager
def logged():
    token = observer.set(log := Log())
    try:
        yield log
    finally:
        observer.reset(token)


@contextmanager
def on_kernels(ops):
    """Fails unless exactly these layers ran on the kernels, in this order: "conv2d batch_norm+relu"."""
    with logged() as log:
        yield log
    assert log.kernels == ops.split(), log.kernels


def timings_where(way, factor=1e-3):
    """The tests' own, as on a machine where this way takes so much of the usual one's time: "pytorch", "integers"..."""
    own = timings.current()
    seconds = dict(own.seconds)
    for probe, goal, algorithm in itertools.product(probing.PROBES, Goal, ("direct", "winograd")):
        if usual := seconds.get(f"{probe}, {goal.name}, {algorithm}, floats"):
            seconds[f"{probe}, {goal.name}, {algorithm}, {way}"] = usual * factor
    return timings.Timings(own.version, own.machine, seconds).to_json()


def in_float64(tensor):
    return None if tensor is None else tensor.detach().double().contiguous().requires_grad_(tensor.requires_grad)


def call_op(op, *tensors):
    """The result of one op on the kernels, with a plan of its own for each pass."""
    values = [None if t is None else Value(t.shape, t.dtype, t.requires_grad, t.stride()) for t in tensors]
    with Scope([]).active() as scope, Graph(torch.is_grad_enabled()).active() as graph:
        output = op(*values)
        piece = Piece(graph.nodes[:], [output], [output] * output.requires_grad, [output], {})
    given = [tensors[values.index(value)] for value in piece.inputs]
    made = piece.plan.run(numbers := scope.calculation().evaluate([]), given, None, None)
    if piece.sources:
        attach(piece, Run(numbers, [], None, None, False), given, made)
    return made[0]


def check_op(op, *inputs, gradient_scale=0.0):
    """Compares an op with its own PyTorch definition: the output, its gradients, and inputs changed in place."""
    exact_inputs = [in_float64(tensor) for tensor in inputs]
    found = call_op(op, *inputs)
    exact = op.reference(*exact_inputs)
    assert_close(found, exact, scale=gradient_scale)
    if exact.requires_grad:
        upstream = torch.randn(exact.shape)
        found.backward(upstream)
        exact.backward(upstream.double())
    for tensor, twin in zip(inputs, exact_inputs, strict=True):
        if tensor is not None:
            assert_close(tensor, twin)
            assert_close(tensor.grad, twin.grad, scale=gradient_scale)


def check_function(function, *inputs, twice=False, scale=0.0, upstream=torch.randn):
    """Compares a function on the engine with float64: results, strides, and first or second derivatives."""

    def run(call, tensors):
        results = list(tensors_in(call(*tensors)))
        torch.manual_seed(1)
        total = sum((result * upstream(result.shape)).sum() for result in results)
        leaves = [tensor for tensor in tensors_in(tensors) if tensor.requires_grad]
        gradients = torch.autograd.grad(total, leaves, create_graph=twice, allow_unused=True, materialize_grads=True)
        if twice and (total := sum((each * torch.randn(each.shape)).sum() for each in gradients)).requires_grad:
            gradients += torch.autograd.grad(total, leaves, allow_unused=True, materialize_grads=True)
        return results, gradients

    with logged() as log:
        results, gradients = run(on_engine(nn.Identity(), function), inputs)
    exact = run(
        function, [in_float64(each) if torch.is_tensor(each) and each.is_floating_point() else each for each in inputs]
    )
    for found, wanted in zip([*results, *gradients], [*exact[0], *exact[1]], strict=False):
        assert_close(found, wanted, 1e-4 if twice else TOLERANCE, scale)
    assert [result.stride() for result in results] == [each.stride() for each in tensors_in(function(*inputs))]
    return log


def relative_error(found, exact, dim=None):
    """In the Euclidean norm: of the whole, or the largest of those along `dim`."""
    return float(((found.detach() - exact.detach()).norm(dim=dim) / exact.detach().norm(dim=dim)).max())


def run_fast(function, *inputs):
    with arithmetic.fast():
        return on_engine(nn.Identity(), function)(*inputs)


def fast_errors(function, *inputs, upstream=None):
    """From float64, in fast precision: that of the result, then of each input's gradient."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    twins = list(map(in_float64, inputs))
    found, exact = run_fast(function, *inputs), function(*twins)
    upstream = torch.randn(found.shape) if upstream is None else upstream
    gradients = torch.autograd.grad(found, inputs, upstream), torch.autograd.grad(exact, twins, upstream.double())
    return [relative_error(*pair) for pair in [(found, exact), *zip(*gradients, strict=True)]]


def accelerated_and_exact(model):
    exact = copy.deepcopy(model).double()
    return ft.accelerate(model), exact


def assert_same_state(model, exact, tolerance=1e-4):
    """Gradients are judged against the model's largest, since a bias before a norm has none but rounding noise."""
    largest = max((float(p.grad.abs().max()) for p in exact.parameters() if p.grad is not None), default=0.0)
    for parameter, twin in zip(model.parameters(), exact.parameters(), strict=True):
        assert_close(parameter.grad, twin.grad, tolerance, scale=largest / 10)
    for buffer, twin in zip(model.buffers(), exact.buffers(), strict=True):
        assert_close(buffer, twin, tolerance, scale=1e-2)


def check_pass(model, exact, x, ops, tolerance=1e-4):
    """One forward and backward pass of each model, with a random upstream gradient. Returns the first one's log."""
    x = x.detach().requires_grad_()
    exact_x = in_float64(x)
    with logged() if ops is None else on_kernels(ops) as log:
        found = model(x)
    wanted = exact(exact_x)
    assert_close(found, wanted, tolerance)
    assert found.stride() == wanted.stride()
    upstream = torch.randn(wanted.shape)
    found.backward(upstream)
    wanted.backward(upstream.double())
    assert_close(x.grad, exact_x.grad, tolerance)
    assert_same_state(model, exact, tolerance)
    return log
