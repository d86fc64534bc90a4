"""Norm, residual, activation and pooling against float64, in every combination that is fused."""

from functools import partial

import pytest
import torch
from compare import assert_close, call_op, check_op, in_float64
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fulltilt._native import ActivationKind, Norm, Pool
from fulltilt.engine.ops.activations import RELU, Activation
from fulltilt.engine.ops.epilogue import Epilogue
from fulltilt.engine.ops.formulas import activating
from fulltilt.engine.ops.norms import Normalisation
from fulltilt.engine.ops.pools import AdaptivePool, WindowPool

pytestmark = pytest.mark.usefixtures("any_size", "each_instruction_set")

ACTIVATIONS = [
    RELU,
    Activation(ActivationKind.clamp, 0.0, 1.5),
    *(Activation(ActivationKind.leaky_relu, 0.1, keeps_output=keeps) for keeps in (False, True)),
    Activation(ActivationKind.leaky_relu, -0.5),
    *(Activation(ActivationKind.elu, 0.7, keeps_output=keeps) for keeps in (False, True)),
    *(Activation(kind, keeps_output=True) for kind in (ActivationKind.tanh, ActivationKind.sigmoid)),
    *(
        Activation(kind)
        for kind in (ActivationKind.silu, ActivationKind.gelu, ActivationKind.gelu_tanh, ActivationKind.hardswish)
    ),
]
NO_PARAMETERS = (None,) * 5
MAX_POOL = WindowPool(Pool.max, (2, 2), (2, 2), (0, 0), (1, 1), False)
EACH_PIXEL = WindowPool(Pool.average, (1, 1), (1, 1), (0, 0), (1, 1), False)  # leaves an activation as it is


@st.composite
def pools(draw, lengths):
    if draw(st.booleans()):
        size = tuple(draw(st.sampled_from([d for d in (1, 2, 3) if length % d == 0])) for length in lengths)
        return AdaptivePool(draw(st.sampled_from([Pool.max, Pool.average])), size)
    kind = draw(st.sampled_from([Pool.max, Pool.max, Pool.average, Pool.average_without_padding]))
    size = tuple(draw(st.integers(1, 4)) for _ in lengths)
    stride = tuple(draw(st.integers(1, 3)) for _ in lengths)
    padding = tuple(draw(st.integers(0, taps // 2)) for taps in size)
    dilation = tuple(draw(st.integers(1, 2 if kind == Pool.max else 1)) for _ in lengths)
    assume(all(length > (taps - 1) * gap for length, taps, gap in zip(lengths, size, dilation, strict=True)))
    return WindowPool(kind, size, stride, padding, dilation, draw(st.booleans()))


@st.composite
def epilogues(draw):
    lengths = draw(st.lists(st.integers(3, 13), max_size=2))
    channels = draw(st.sampled_from([1, 3, 6, 16, 20, 48, 70]))
    shape = (draw(st.integers(1, 4) if len(lengths) == 2 else st.integers(5, 9)), channels, *lengths)
    torch.manual_seed(draw(st.integers(0, 1000)))
    kind = draw(st.sampled_from([None, Norm.batch, Norm.batch, Norm.running, *[Norm.group] * bool(lengths)]))
    groups = draw(st.sampled_from([None, *(g for g in (1, 2, 3) if channels % g == 0)])) if kind == Norm.group else None
    tracked = kind == Norm.running or (kind == Norm.batch and draw(st.booleans()))
    norm = kind and Normalisation(kind, 1e-3, 0.3 if tracked else None, groups)
    activation = draw(st.sampled_from([None, *ACTIVATIONS]))
    adds = bool(norm) and (not activation or activation.keeps_output) and draw(st.booleans())
    pool = draw(st.none() | pools(lengths)) if lengths and not adds else None
    assume(norm or pool)
    pool_first = bool(activation and pool and pool.kind == Pool.max) and draw(st.booleans())

    def leaf(*size):
        return torch.randn(size).requires_grad_(draw(st.integers(0, 4)) < 4)

    affine = (leaf(channels), leaf(channels)) if norm and draw(st.integers(0, 3)) < 3 else (None, None)
    running = (torch.randn(channels), torch.rand(channels) + 0.5) if tracked else (None, None)
    return (
        Epilogue(norm, adds, activation, pool, pool_first),
        leaf(*shape),
        *affine,
        *running,
        leaf(*shape) if adds else None,
    )


@settings(max_examples=400)
@given(epilogues())
def test_values_and_gradients(case):
    check_op(*case, gradient_scale=1.0)


@given(epilogues())
def test_second_derivatives(case):
    epilogue, *inputs = case
    assume(inputs[0].requires_grad)
    exact_inputs = [in_float64(tensor) for tensor in inputs]
    for run, given_inputs in ((partial(call_op, epilogue), inputs), (epilogue.reference, exact_inputs)):
        output = run(*given_inputs)
        torch.manual_seed(1)
        (slope,) = torch.autograd.grad(
            (output * torch.randn(output.shape)).square().sum(), given_inputs[0], create_graph=True
        )
        (slope * torch.randn(slope.shape)).sum().backward()
    for tensor, twin in zip(inputs, exact_inputs, strict=True):
        if tensor is not None:
            assert_close(tensor, twin)
            assert_close(tensor.grad, twin.grad, 1e-3, scale=1.0)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind.name)
def test_activations_are_accurate_over_their_whole_range(activation):
    for scale in (1e-6, 1e-2, 1, 6, 200):
        x = torch.randn(3, 1001, 1, 1) * scale
        check_op(activating(activation), x.clone().requires_grad_())
        check_op(Epilogue(activation=activation, pool=EACH_PIXEL), x.requires_grad_(), *NO_PARAMETERS)


def activated(activation, pool, x):
    """The op and its inputs."""
    return (Epilogue(activation=activation, pool=pool), x, *NO_PARAMETERS) if pool else (activating(activation), x)


@pytest.mark.parametrize("pool", [None, EACH_PIXEL, MAX_POOL], ids=["alone", "averaged", "picked"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind.name)
def test_nan_is_never_hidden(activation, pool):
    x = torch.randn(2, 5, 4, 4)
    x[0, 1, 0, 0] = x[1, 2, 3, 3] = float("nan")
    op, *inputs = activated(activation, pool, x)
    assert torch.equal(call_op(op, *inputs).isnan(), op.reference(*inputs).isnan())


@pytest.mark.parametrize("pool", [None, EACH_PIXEL], ids=["alone", "averaged"])
def test_infinity_passes_through_relu_with_its_gradient(pool):
    x = torch.tensor([[float("inf"), float("-inf")]], requires_grad=True)
    output = call_op(*activated(RELU, pool, x.view(1, 2, 1, 1))).view(1, 2)
    output.backward(torch.ones(1, 2))
    assert (output.tolist(), x.grad.tolist()) == ([[float("inf"), 0]], [[1, 0]])


def test_the_first_of_equal_maxima_gets_the_gradient():
    check_op(Epilogue(pool=MAX_POOL), torch.randint(2, (3, 20, 6, 6)).float().requires_grad_(), *NO_PARAMETERS)


@pytest.mark.parametrize("norm", [Normalisation(Norm.batch, 1e-5), Normalisation(Norm.group, 1e-5, groups=2)])
def test_a_large_mean_does_not_swamp_the_variance(norm):
    check_op(Epilogue(norm), (torch.randn(16, 20, 40, 40) + 300).requires_grad_(), *NO_PARAMETERS)


def test_the_mean_of_a_long_signal():
    check_op(
        Epilogue(pool=AdaptivePool(Pool.average, (1,))), torch.rand(1, 40, 200_000).requires_grad_(), *NO_PARAMETERS
    )
