"""Ops that take over the work just before them, and the copies and rotations that models spell out."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compare import assert_close, check_function, logged, on_kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from fulltilt.engine.accelerate import on_engine
from fulltilt.engine.sharding.shard import Shard, working_on

pytestmark = pytest.mark.usefixtures("any_size", "each_instruction_set")

both_orders = pytest.mark.parametrize("twice", [False, True])


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def run(function, *inputs):
    return on_engine(nn.Identity(), function)(*inputs)


@both_orders
@pytest.mark.parametrize("activation", [F.relu, F.gelu, F.silu, torch.tanh, F.hardswish, F.leaky_relu_])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(5, 7, 3), (301, 1100, 37)])
@pytest.mark.parametrize("frozen", [(), (0,), (1, 2)])
def test_a_linear_layer_with_its_activation(rows, inputs, outputs, activation, frozen, twice):
    tensors = torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)
    tensors = [each.requires_grad_(at not in frozen) for at, each in enumerate(tensors)]
    log = check_function(lambda *given: activation(F.linear(*given)), *tensors, twice=twice)
    assert log.ops == [f"linear+{activation.__name__.strip('_')}"]


@pytest.mark.parametrize(
    ("taps", "stride", "ops"), [(1, 1, "conv2d+silu"), (1, 2, "conv2d+silu"), (3, 1, "conv2d silu")]
)
def test_only_a_convolution_of_one_tap_takes_its_activation(taps, stride, ops):
    log = check_function(lambda x, w: F.silu(F.conv2d(x, w, None, stride)), leaf(3, 9, 7, 6), leaf(21, 9, taps, taps))
    assert log.ops == ops.split()


def test_a_product_that_the_model_keeps_is_not_skipped():
    def layer(x, weight):
        product = F.linear(x, weight)
        return F.gelu(product), product

    assert check_function(layer, leaf(9, 5), leaf(7, 5)).ops == ["linear", "gelu"]


def pre_norm(x, branch, weight, bias, dropout=0.0):
    total = x + F.dropout(branch, dropout)
    return F.layer_norm(total, weight.shape, weight, bias) * total


def post_norm(x, branch, weight, bias, dropout=0.0):
    return F.layer_norm(F.dropout(branch, dropout) + x, weight.shape, weight, bias)


@both_orders
@pytest.mark.parametrize("block", [pre_norm, post_norm])
@pytest.mark.parametrize("width", [3, 21, 1100])
def test_a_norm_with_the_sum_before_it(block, width, twice):
    inputs = leaf(4, 5, width), leaf(5, 4, width).transpose(0, 1), leaf(width), leaf(width)
    assert check_function(block, *inputs, twice=twice).ops[0] == "add+layer_norm"


def test_heads_that_part_at_a_sum_can_be_differentiated_one_by_one():
    def heads(x, branch, weight):
        total = x + branch
        return F.layer_norm(total, (7,), weight), total + 1

    x, weight = leaf(5, 7), torch.ones(7, requires_grad=True)
    normalised, other = run(heads, x, leaf(5, 7), weight)
    other.sum().backward()
    assert weight.grad is None
    normalised.sum().backward()
    assert_close(x.grad, torch.ones(5, 7))


def test_a_sum_that_the_model_keeps_gets_its_whole_gradient():
    def block(x, branch):
        total = x + branch
        return F.layer_norm(total, (7,)), total

    x, branch, upstream = leaf(5, 7), leaf(5, 7), torch.randn(5, 7)
    found, exact = (torch.autograd.grad(*each, upstream)[0] for each in (run(block, x, branch), block(x, branch)))
    assert_close(found, exact)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("block", [pre_norm, post_norm])
def test_a_norm_drops_what_a_chain_would(block, create_graph):
    inputs, upstream = (leaf(4, 5, 21), leaf(4, 5, 21), leaf(21), leaf(21)), torch.randn(4, 5, 21)
    torch.manual_seed(1)
    factors = run(F.dropout, torch.ones(4, 5, 21), 0.3)
    torch.manual_seed(1)
    with logged() as log:
        found = run(block, *inputs, 0.3)
    assert log.ops[0] == "dropout+add+layer_norm"
    exact = block(inputs[0], inputs[1] * factors, *inputs[2:])
    gradients = (torch.autograd.grad(each, inputs, upstream, create_graph=create_graph) for each in (found, exact))
    for pair in [(found, exact), *zip(*gradients, strict=True)]:
        assert_close(*pair)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_shard_gets_its_own_rows_of_a_norms_mask(axis):
    x, branch, weight = leaf(7, 5, 21).transpose(0, axis), leaf(7, 5, 21).transpose(0, axis), leaf(21)

    def output(first, count):
        torch.manual_seed(0)
        own = x.narrow(axis, first, count), branch.narrow(axis, first, count)
        with working_on(Shard(first, count, 7)), on_kernels("dropout+add+layer_norm"):
            return run(post_norm, *own, weight, None, 0.5)

    assert_close(torch.cat([output(0, 4), output(4, 3)], axis), output(0, 7))


@pytest.mark.parametrize("keeps", [False, True])
def test_a_concatenation_that_extends_an_earlier_one(keeps):
    def dense_block(x):
        features, kept = [x.tanh()], []
        for _ in range(4):
            joined = torch.cat(features, 1)
            features.append(joined.sigmoid()[:, -3:])
            kept += [joined] * keeps
        del joined
        total = torch.cat(features, 1).square().sum()
        return [each.contiguous() for each in torch.autograd.grad(total, [x, features[1], *kept], create_graph=True)]

    check_function(dense_block, leaf(2, 5, 3, 3))


@both_orders
@pytest.mark.parametrize("indices", [(0, 1, 2), (0, 2, 2), (2, 1, 0), (0, 1, -1)])
def test_selections_that_take_a_tensor_apart(indices, twice):
    def combine(x):
        x = x.tanh()
        a, b, c = (x[index] for index in indices)
        return a * b + c

    check_function(combine, leaf(3, 4, 5), twice=twice)


def test_a_selection_may_still_be_changed_in_place():
    def combine(x):
        x = x * 2
        a, b = x[0], x[1]
        return a.zero_() + b, x

    check_function(combine, leaf(2, 4, 5))


HALVES = {
    "slices": lambda x: (x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]),
    "chunks": lambda x: x.chunk(2, -1),
    "swapped": lambda x: x.chunk(2, -1)[::-1],
    "interleaved": lambda x: (x[..., ::2], x[..., 1::2]),
}


@both_orders
@pytest.mark.parametrize("depth", [6, 16, 42])
@pytest.mark.parametrize("halves", HALVES)
@pytest.mark.parametrize("learnt", [False, True])
def test_rotary_embedding(halves, depth, learnt, twice):
    def half_turn(x):
        first, second = HALVES[halves](x)
        return torch.cat((-second, first), -1)

    def rotate(x, cos, sin):
        x = x.tanh().transpose(1, 2)
        return x * cos + half_turn(x) * sin

    tables = torch.randn(2, 1, 7, depth), torch.randn(7, depth).requires_grad_(learnt)
    log = check_function(rotate, leaf(2, 7, 3, depth), *tables, twice=twice)
    assert (len(log.ops) == 2) == (halves in ("slices", "chunks") and not learnt)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 4), min_size=4, max_size=4).filter(any), st.data())
def test_zeros_around_an_image_join_its_convolution(pad, data):
    taps, stride, groups, twice = map(data.draw, map(st.sampled_from, ([1, 3, 5], [1, 2], [1, 16], [False, True])))
    padding = data.draw(st.sampled_from([0, 1] + ["same"] * (stride == 1)))

    def layer(x, weight):
        return F.conv2d(F.pad(x, pad), weight, None, stride, padding, 1, groups)

    log = check_function(layer, leaf(2, 16, 9, 12), leaf(16, 16 // groups, taps, taps), twice=twice)
    assert log.ops == ["pad+conv2d"]


def test_a_cache_that_is_filled_once_does_not_part_a_checkpoints_runs():
    cache = []

    def layer(x, weight):
        x = F.pad(x, (2, 1))
        if not cache:
            cache.append(torch.ones(1, 7, 1) * 2)
        x = F.conv1d(x, weight)
        return x * cache[0]

    log = check_function(partial(checkpoint, layer, use_reentrant=False), leaf(3, 5, 40), leaf(7, 5, 3))
    assert "pad+conv1d" in log.ops


def test_a_causal_convolution_survives_a_change_of_its_input():
    def layer(x, weight):
        x = x.clone()
        result = F.conv1d(F.pad(x, (4, 0)), weight, dilation=2)
        x.zero_()
        return result

    assert check_function(layer, leaf(3, 5, 40), leaf(7, 5, 3)).kernels == ["pad+conv1d"]


@both_orders
@pytest.mark.parametrize("pad", [(1, 2), (0, 0, 3, 0), (1, 0, 0, 1, 2, 2, 0, 1)])
def test_padding_alone(pad, twice):
    assert check_function(lambda x: F.pad(x, pad), leaf(2, 9, 5, 4).movedim(3, 1), twice=twice).ops == ["pad"]


@both_orders
@pytest.mark.parametrize(
    ("lengths", "factors"), [((5,), (3,)), ((3, 4), (2, 2)), ((1, 3), (4, 1)), ((2, 3, 2), (2, 2, 2))]
)
@pytest.mark.parametrize(
    ("reader", "ops"),
    [
        (lambda up, fine: up, "interpolate"),
        (lambda up, fine: fine + up, "interpolate+add"),
        (lambda up, fine: up - fine, "interpolate+sub"),
        (lambda up, fine: torch.cat([up, fine[:, :4]], 1), "interpolate+cat"),
        (lambda up, fine: torch.cat([up, fine], 2), "interpolate cat"),
        (lambda up, fine: up * fine, "interpolate mul"),
    ],
)
def test_upsampling(lengths, factors, reader, ops, twice):
    def block(coarse, fine):
        return reader(F.interpolate(coarse.tanh(), fine.shape[2:]), fine)

    fine = leaf(2, 19, *map(int.__mul__, lengths, factors))
    assert check_function(block, leaf(2, 19, *lengths), fine, twice=twice).ops == ["tanh", *ops.split()]


@pytest.mark.parametrize("options", [{"scale_factor": 1.5}, {"size": 7}, {"scale_factor": 2, "mode": "bilinear"}])
def test_other_resampling_is_left_to_pytorch(options):
    assert check_function(lambda x: F.interpolate(x.tanh(), **options), leaf(2, 3, 4, 4)).ops == ["tanh"]
