"""Convolutions and linear layers against float64, by every algorithm that a shape allows."""

import itertools
from unittest import mock

import pytest
import torch
from compare import assert_close, call_op, check_op
from hypothesis import given, reject
from hypothesis import strategies as st

from fulltilt._native import Multiplier
from fulltilt.engine import extension
from fulltilt.engine.fallback import FallbackError
from fulltilt.engine.graph.values import Value
from fulltilt.engine.ops import methods, product
from fulltilt.engine.ops.convolution import Convolve
from fulltilt.engine.ops.linear import Linear

pytestmark = [
    pytest.mark.usefixtures("any_size", "each_instruction_set"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]

CHANNELS = st.sampled_from([1, 2, 3, 7, 8, 16, 17, 33, 64, 70, 131])


def leaf(*shape, grad=True):
    return torch.randn(shape).requires_grad_(grad)


def check_each_method(settings, x, weight, bias):
    sizes = Convolve(*settings).measure(x.shape, weight.shape)
    possible = methods.possible_methods(sizes.problem, extension.kernels.lanes)
    for usual, way in itertools.product(possible, ({}, {"multiplier": Multiplier.pytorch}, {"cached_floats": 20_000})):
        method = usual._replace(**way)
        inputs = [None if t is None else t.detach().requires_grad_(t.requires_grad) for t in (x, weight, bias)]
        with mock.patch.object(product, "choose_method", return_value=method):
            # A lone sum of random terms can land near zero, so errors are judged against one term at least.
            check_op(Convolve(*settings), *inputs, gradient_scale=1.0)


@st.composite
def convolutions(draw, depthwise=False, transposed=False):
    dims = draw(st.sampled_from([1, 2]))

    def per_axis(values):
        return tuple(draw(values) for _ in range(dims))

    groups = draw(st.sampled_from([2, 3, 7, 16, 33, 70])) if depthwise else draw(st.sampled_from([1, 1, 1, 2, 3]))
    sources, targets = (
        (draw(st.sampled_from([1, 1, 1, 2, 4, 8, 16])),) * 2 if depthwise else (draw(CHANNELS), draw(CHANNELS))
    )
    taps, dilation = per_axis(st.integers(1, 12 if dims == 1 else 7)), per_axis(st.sampled_from([1, 1, 2, 3]))
    stride = per_axis(st.integers(1, 4)) if draw(st.booleans()) else (1,) * dims
    padding = per_axis(st.integers(0, 4))
    if not transposed and max(stride) == 1 and draw(st.booleans()):
        padding = "same"
    extra = tuple(draw(st.integers(0, step - 1)) for step in stride) if transposed else None
    lengths = per_axis(st.integers(1, 70 if dims == 1 else 13))
    torch.manual_seed(draw(st.integers(0, 1000)))
    x = leaf(draw(st.integers(1, 3)), groups * (targets if transposed else sources), *lengths, grad=draw(st.booleans()))
    weight = torch.randn(groups * targets, sources, *taps)
    if dims == 2 and draw(st.booleans()):
        weight = weight.contiguous(memory_format=torch.channels_last)
    bias = leaf(groups * (sources if transposed else targets)) if draw(st.booleans()) else None
    settings = stride, padding, dilation, groups, extra
    try:
        Convolve(*settings).measure(x.shape, weight.shape)
    except FallbackError:
        reject()
    return settings, x, weight.requires_grad_(draw(st.integers(0, 5)) < 5), bias


@given(convolutions())
def test_dense_and_grouped(case):
    check_each_method(*case)


@given(convolutions(depthwise=True))
def test_depthwise_and_narrow_groups(case):
    check_each_method(*case)


@given(convolutions(transposed=True) | convolutions(depthwise=True, transposed=True))
def test_transposed(case):
    check_each_method(*case)


@pytest.mark.parametrize(
    ("shape", "filters", "stride", "groups"),
    [
        ((2, 300, 7, 7), (200, 300, 3, 3), 1, 1),  # several blocks of both kinds of channel
        ((2, 300, 9, 9), (530, 300, 3, 3), 2, 1),
        ((40, 8, 64, 64), (8, 8, 3, 3), 1, 1),  # a sum over more tiles than one inverse transform takes
        ((2, 1, 9000), (20, 1, 1500), 40, 1),  # a filter longer than a patch
        ((2, 600, 40, 40), (600, 1, 5, 5), 2, 600),  # several pieces and channel blocks
        ((2, 300, 30, 30), (300, 1, 3, 3), 2, 300),
        ((2, 24, 20000), (24, 1, 7), 1, 24),
        ((2, 208, 30, 30), (208, 8, 3, 3), 2, 26),
        ((2, 24, 20000), (24, 1, 9), 1, 24),
    ],
)
def test_shapes_that_span_blocks(shape, filters, stride, groups):
    dims = len(shape) - 2
    settings = (stride,) * dims, (1,) * dims, (1,) * dims, groups
    # Positive inputs, as after a ReLU, are the harder case for long sums.
    check_each_method(settings, (torch.randn(shape) + 1).relu().requires_grad_(), leaf(*filters), leaf(filters[0]))


@given(st.lists(st.integers(1, 23), max_size=2), st.sampled_from([1, 5, 16, 100, 1100]), CHANNELS, st.booleans())
def test_linear(leading, inputs, outputs, biased):
    torch.manual_seed(inputs)
    bias = leaf(outputs) if biased else None
    check_op(Linear(), leaf(*leading, inputs), leaf(outputs, inputs), bias, gradient_scale=1.0)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        (50, 200, 301),
        (2100, 193, 197),
        (700, 800, 230),
        (100, 336, 400),  # weights that are read where they lie, in several blocks
        (300, 770, 1030),  # a weight gradient that passes through the cache in strips, more than once
        (150, 80, 512),  # rows that collide in the cache
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_large_linear_layers(rows, inputs, outputs, transposed):
    weight = leaf(inputs, outputs) if transposed else leaf(outputs, inputs)
    check_op(Linear(transposed), leaf(rows, inputs), weight, leaf(outputs))


def test_inputs_in_any_layout():
    x = torch.randn(3, 9, 20, 2, 10)[:, :, ::2, 0].requires_grad_()
    weight = torch.randn(9, 12, 3, 3).transpose(0, 1).requires_grad_()
    check_op(Convolve((1, 1), (1, 1), (1, 1), 1), x, weight, None)
    check_op(Linear(), torch.randn(1, 30).expand(7, 30).requires_grad_(), torch.randn(30, 9).t().requires_grad_(), None)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_reaches_just_the_outputs_that_it_should(poison):
    x, weight = torch.randn(2, 32, 12, 12), torch.randn(32, 32, 3, 3)
    x[1, 3, 5, 6] = poison
    convolve = Convolve((1, 1), (1, 1), (1, 1), 1)
    assert "Winograd" in convolve.describe(*(Value(each.shape, each.dtype, False) for each in (x, weight)), None)
    assert torch.equal(call_op(convolve, x, weight, None).isfinite(), convolve.reference(x, weight, None).isfinite())


@pytest.mark.parametrize("padding", [-9999.0, 1e30, 3000.0, 200.0, 0.0])
@pytest.mark.parametrize("channels", [slice(None), slice(41, 42)], ids=["all channels", "one channel"])
@pytest.mark.parametrize(
    ("shape", "transposed"), [((4, 64, 256), False), ((4, 64, 256), True), ((4, 64, 20, 40), False)]
)
def test_huge_padding_does_not_blur_the_steps_before_it(shape, transposed, channels, padding):
    dims, valid = len(shape) - 2, 29
    convolve = Convolve((1,) * dims, (0,) * dims, (1,) * dims, 1, (0,) * dims if transposed else None)
    x, weight = torch.randn(shape), leaf(64, 64, *(3,) * dims)
    x[1:, channels, ..., valid + 2 :] = padding
    assert "Winograd" in convolve.describe(*(Value(each.shape, each.dtype, False) for each in (x, weight)), None)
    exact_weight = weight.detach().double().requires_grad_()
    found = call_op(convolve, x, weight, None)[..., :valid]
    exact = convolve.reference(x.double(), exact_weight, None)[..., :valid]
    assert_close(found, exact, 1e-4)
    upstream = torch.randn(found.shape)
    found.backward(upstream), exact.backward(upstream.double())
    assert_close(weight.grad, exact_weight.grad, 1e-4)


def test_samples_of_very_different_sizes_keep_winograd():
    x = torch.randn(3, 32, 12, 12) * torch.tensor([1e-6, 1.0, 1e6]).view(3, 1, 1, 1)
    x[:, :, :5] = 0
    convolve, weight = Convolve((1, 1), (1, 1), (1, 1), 1), leaf(32, 32, 3, 3)

    def goes_direct():
        with mock.patch.object(product, "choose_method", return_value=methods.DIRECT):
            direct = call_op(convolve, x, weight, None)
        return torch.equal(call_op(convolve, x, weight, None), direct)

    assert not goes_direct()
    x[1, :, -1] = 1e30
    assert goes_direct()
