"""Chains of pointwise calls, dropout among them, and the copies that keep the kernels' layout."""

import pytest
import torch
import torch.nn.functional as F
from compare import Call, accelerated_and_exact, check_function, check_pass, logged
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fulltilt as ft
from fulltilt.engine.sharding.shard import Shard, working_on

pytestmark = pytest.mark.usefixtures("any_size", "each_instruction_set")

STEPS = {
    "add": lambda x, y, mask: x + y,
    "sub": lambda x, y, mask: y - x,
    "mul": lambda x, y, mask: x * y,
    "div": lambda x, y, mask: x / (y * y + 1),
    "numbers": lambda x, y, mask: (3 - x) * 0.5 / 3 - 1,
    "neg": lambda x, y, mask: -x,
    "in place": lambda x, y, mask: (x * 1).mul_(2).add_(1),
    "used twice": lambda x, y, mask: x * x.sigmoid() + x,
    "cube": lambda x, y, mask: x.tanh() ** 3,
    "roots": lambda x, y, mask: (x.square() + 1).sqrt() * (y.pow(2) + 1).rsqrt(),
    "fill": lambda x, y, mask: x.masked_fill(mask, 0.5),
    "where": lambda x, y, mask: torch.where(mask, x, y) + torch.where(mask, 2.0, x),
    "masked": lambda x, y, mask: x * mask,
    **{name: lambda x, y, mask, name=name: getattr(F, name)(x) for name in ("silu", "gelu", "elu", "hardsigmoid")},
}


@st.composite
def operands(draw):
    """A whole tensor, and one or two that may be repeated, sliced and in any order."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8, 19, 40]), min_size=1, max_size=4) | st.just([3, 1300]))
    torch.manual_seed(draw(st.integers(0, 1000)))

    def tensor(whole):
        own = [size if whole or draw(st.booleans()) else 1 for size in shape][
            0 if whole else draw(st.integers(0, len(shape))) :
        ]
        step = draw(st.sampled_from([1, 1, 2]))
        memory = torch.empty_permuted([step * size for size in own], draw(st.permutations(range(len(own))))).normal_()
        return memory[(slice(None, None, step),) * len(own)].detach()

    return tensor(True).requires_grad_(), tensor(False).requires_grad_(draw(st.booleans())), tensor(False) > 0


def chain(names):
    def run(x, y, mask):
        for name in names:
            x = STEPS[name](x, y, mask)
        return x

    return run


@settings(max_examples=150)
@given(operands(), st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=4), st.booleans())
def test_random_chains(tensors, names, twice):
    log = check_function(chain(names), *tensors, twice=twice and "hardsigmoid" not in names, scale=1.0)
    assert log.ops
    assert not log.fallbacks


def gelu_as_gpt2_has_it(x):
    return 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * torch.pow(x, 3.0))))


@pytest.mark.parametrize(
    ("function", "shapes", "ops"),
    [
        (gelu_as_gpt2_has_it, [(3, 50, 33)], "mul+pow+mul+add+mul+tanh+add+mul"),
        (lambda gate, up: F.silu(gate) * up, [(3, 50, 33)] * 2, "silu+mul"),
        (lambda x, bias, scale: x + torch.addcmul(bias, scale, x), [(3, 50, 33), (33,), (3, 1, 33)], "addcmul+add"),
        (
            lambda x, h, scale, path: x + h * scale * path,
            [(3, 9, 5, 5), (3, 9, 5, 5), (9, 1, 1), (3, 1, 1, 1)],
            "mul+mul+add",
        ),
    ],
)
def test_what_models_spell_out_takes_one_pass(function, shapes, ops):
    check_function(function, *(torch.randn(shape).requires_grad_() for shape in shapes))
    with logged() as log:
        ft.accelerate(function)(*map(torch.randn, shapes))
    assert log.steps == [ops]


@pytest.mark.parametrize("change", [{}, {"half": 0.4}, {"one": 1.1}, {"scale": 0.8}, {"cubic": 0.045}, {"other": True}])
def test_only_the_true_formula_becomes_a_gelu(change):
    def gelu(x, y, half=0.5, one=1.0, scale=0.7978845608, cubic=0.044715, other=False):
        x, y = x.relu_(), y.relu_()
        return half * x * (one + torch.tanh(scale * (x + cubic * torch.pow(y if other else x, 3.0))))

    check_function(lambda x, y: gelu(x + 1, y + 1, **change), *(torch.randn(9, 33, requires_grad=True) for _ in "xy"))


def test_a_sum_over_many_values_keeps_its_accuracy():
    check_function(
        lambda x, scale: x * scale, torch.rand(300_000, 9), torch.ones(9, requires_grad=True), upstream=torch.rand
    )


def test_an_operand_that_pytorch_would_not_have_saved_may_be_changed():
    def run(x, y):
        x = x.clone()
        result = (x + 1).tanh() * y
        x.zero_()
        return result

    check_function(run, *(torch.randn(5, 40, requires_grad=True) for _ in range(2)))


def test_running_statistics_are_read_before_a_later_norm_moves_them():
    def run(x, mean, variance):
        mean, variance = mean.clone(), variance.clone()
        return (x * 2 - mean) * F.batch_norm(x, mean, variance, training=True)

    check_function(run, torch.randn(50, 7, requires_grad=True), torch.randn(7), torch.ones(7))


def shuffle(x, first, second):
    left, right = first(x).chunk(2, dim=1)
    x = torch.cat((left, second(right)), dim=1)
    return first(x.view(len(x), 2, 10, 5, 6).transpose(1, 2).contiguous().view(x.shape))


def test_a_channel_shuffle_keeps_the_kernels_layout():
    pair = accelerated_and_exact(Call(shuffle, nn.Conv2d(20, 20, 1), nn.Conv2d(10, 10, 1)))
    check_pass(*pair, x := torch.randn(3, 20, 5, 6), None)
    with logged() as log:
        pair[0](x)
    assert (log.ops, log.copies) == (["conv2d", "conv2d", "cat", "contiguous", "conv2d"], 1)


def drop(x, probability):
    with logged() as log:
        result = ft.accelerate(nn.Dropout(probability))(x)
    assert log.ops == ["dropout"]
    return result


SIZE = 400_003


@pytest.mark.parametrize("probability", [0.01, 0.5, 0.9])
def test_the_right_share_is_dropped_and_the_rest_scaled_up(probability):
    output = drop(torch.ones(SIZE), probability)
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - probability)])
    assert (output == 0).float().mean() == pytest.approx(probability, abs=0.003)


def test_masks_are_unrelated_between_neighbours_and_between_calls():
    first, second = (drop(torch.ones(SIZE), 0.5) - 1 for _ in range(2))
    others = [second, *(first.roll(shift) for shift in (1, 2, 16, 64, 1024, 65536))]
    assert max(abs(float((first * other).mean())) for other in others) < 0.007


def test_pytorchs_seed_fixes_the_mask():
    def mask(seed):
        torch.manual_seed(seed)
        return drop(torch.ones(1001), 0.5)

    assert torch.equal(mask(1), mask(1))
    assert not torch.equal(mask(1), mask(2))


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradient_has_the_same_mask_whatever_its_layout(create_graph):
    x = (torch.rand(3, 7, 5, 5) + 1).contiguous(memory_format=torch.channels_last).requires_grad_()
    output, upstream = drop(x, 0.3), torch.randn(3, 7, 5, 5)
    (gradient,) = torch.autograd.grad(output, x, upstream, create_graph=create_graph)
    torch.testing.assert_close(gradient, upstream * (output != 0) / 0.7)


def test_a_dropped_nan_still_shows():
    assert drop(torch.full((100,), float("nan")), 0.5).isnan().all()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_shard_gets_its_own_rows_of_the_mask(layout):
    def mask(rows):
        torch.manual_seed(0)
        with working_on(Shard(rows.start, len(rows), 7)):
            return drop(torch.ones(len(rows), 10, 6, 5).contiguous(memory_format=layout), 0.5)

    assert torch.equal(torch.cat([mask(range(4)), mask(range(4, 7))]), mask(range(7)))


def test_dropout_in_place_has_one_mask_for_real_tensors_and_for_placeholders():
    def mask(is_real):
        torch.manual_seed(0)
        return ft.accelerate(lambda x: F.dropout(x if is_real else x * 1, inplace=True))(torch.ones(7, 90))

    assert torch.equal(mask(True), mask(False))
