"""Compares the engine with float64 PyTorch."""

import copy
from contextlib import contextmanager

import torch

import fulltilt as ft
from fulltilt.engine import extension

TOLERANCE = 2e-5


def assert_close(found, exact, tolerance=TOLERANCE, scale=0.0):
    """The largest error must be within `tolerance` of the largest exact value, or of `scale` if that is more."""
    assert (found is None) == (exact is None)
    if found is not None:
        assert found.shape == exact.shape
        error = (found.detach().double() - exact.detach()).abs().max()
        assert error <= tolerance * max(exact.detach().abs().max(), scale)


@contextmanager
def on_kernels():
    """Fails if PyTorch did all the work, since the comparison would then prove nothing."""
    before = extension.forward_calls
    yield
    assert extension.forward_calls > before


def in_float64(tensor):
    return None if tensor is None else tensor.detach().double().contiguous().requires_grad_(tensor.requires_grad)


def check_op(op, *inputs, gradient_scale=0.0):
    """Compares an op with its own PyTorch definition: the output, its gradients, and inputs changed in place."""
    exact_inputs = [in_float64(tensor) for tensor in inputs]
    with on_kernels():
        found = op(*inputs)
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


def warm_up(model, x):
    """A model that cannot be captured reaches the kernels from its second call on."""
    state = copy.deepcopy(model.state_dict())
    model(x)
    model.load_state_dict(state)


def check_pass(model, exact, x, expectation=on_kernels):
    """One forward and backward pass of each model, with a random upstream gradient."""
    x = x.detach().requires_grad_()
    exact_x = in_float64(x)
    with expectation():
        found = model(x)
    wanted = exact(exact_x)
    assert_close(found, wanted, 1e-4)
    assert found.stride() == wanted.stride()
    upstream = torch.randn(wanted.shape)
    found.backward(upstream)
    wanted.backward(upstream.double())
    assert_close(x.grad, exact_x.grad, 1e-4)
    assert_same_state(model, exact)
