"""Models in bfloat16 and float16. They are computed in float32, and give PyTorch's types."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compare import Call, logged, relative_error, timings_where
from expressions import check_in_halves, table
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulltilt as ft
from fulltilt import _native
from fulltilt.engine import timings

HALVES = pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)


@table("""
    F.linear(x, w) | x @ q | F.layer_norm(x, (c,), v) | F.rms_norm(x, (c,)) | F.conv1d(h, w[..., None].transpose(0, 1))
    (x * 1).float() * y | (x * 1).to(y) | (x * 1).type_as(y) + s | (x * 1).softmax(-1, dtype=torch.float32) | x * s
    (x * 1).masked_fill(m, -1e9) | (x * 1).add_(y) | torch.cat([x, y]) | (x * 2).new_zeros(3) | F.cross_entropy(r, o)
    (x * 1).masked_fill(m, 100000) | F.layer_norm(x, (c,), None, v)
    F.scaled_dot_product_attention(x, y, z) | torch.where(m, x, s) | (x * 3).amax(1, True) == x * 3
""")
def test_layers_and_conversions(line):
    """The tables of the other calls are checked in these types too."""
    check_in_halves(line)


@HALVES
@pytest.mark.usefixtures("each_instruction_set")
def test_every_number_is_converted_as_pytorch_does_it(half):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(half)
    every = every[~(every.float().abs() < torch.finfo().tiny) | (every == 0)]  # denormal floats count as zero
    wide = every.float()
    # Also halfway between two of them, and just beside that.
    halfway = torch.cat([wide, (wide[:-1] / 2 + wide[1:] / 2), torch.tensor([65519.9, 65520, 1e5, 3.4e38, 2e-8, 3e-8])])
    floats = torch.cat([halfway, halfway * (1 + 2**-23), halfway * (1 - 2**-23)])
    floats = floats[~(floats.abs() < torch.finfo().tiny)]

    def convert(narrow, floats):
        return (narrow * 1).float(), (floats * 1).to(half), (floats * 1).to(half).float(), (floats * 1)[::3].to(half)

    with logged() as log:
        found = ft.accelerate(convert)(every, floats)
    assert not log.fallbacks
    torch.testing.assert_close(found, convert(every, floats), rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("squash", [torch.sigmoid, lambda x: (x.tanh().view(-1) + 1) / 2, lambda x: x.softmax(0)])
def test_a_result_that_is_rounded_to_one_has_no_slope(squash):
    """The loss's slope there is 1e12."""
    slopes, half = [], torch.bfloat16
    for wrap in (ft.accelerate, lambda function: function):
        weight = torch.tensor([[9.0], [-1.0]], dtype=half, requires_grad=True)
        shares = wrap(lambda weight: squash(F.linear(weight, torch.ones(1, 1, dtype=half))))(weight).float()
        F.binary_cross_entropy(shares, torch.zeros_like(shares)).backward()
        slopes.append(weight.grad)
    torch.testing.assert_close(*slopes, rtol=0.02, atol=1e-4)


@HALVES
def test_a_widened_copy_equals_its_tensor(half):
    def both(x):
        product = x @ x.T
        return product, product.float(), (x * 6e4 * 4).float().isinf()

    x = torch.randn(30, 20).to(half)
    product, copy, overflows = ft.accelerate(both)(x)
    assert torch.equal(product.float(), copy)
    assert overflows.any() == (half is torch.float16)


class Block(nn.Module):
    """With adapters in float32, as PEFT makes them."""

    def __init__(self):
        super().__init__()
        self.norm, self.project, self.out = nn.LayerNorm(48), nn.Linear(48, 144), nn.Linear(48, 48)
        self.adapter = nn.Sequential(nn.Linear(48, 4), nn.Linear(4, 144))

    def forward(self, x):
        normed = self.norm(x)
        mixed = (self.project(normed) + self.adapter(normed.to(self.adapter[0].weight.dtype))).to(x.dtype)
        query, key, value = mixed.unflatten(2, (3, 4, 12)).permute(2, 0, 3, 1, 4)
        return x + F.gelu(self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)))


def transformer(half):
    model = nn.Sequential(nn.Embedding(30, 48), Block(), Block(), nn.Linear(48, 10)).to(half)
    for block in model[1:3]:
        block.adapter.float()
    return model, torch.randint(30, (5, 19))


def convolutional(half):
    layers = nn.Conv2d(3, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 24, 1), nn.Tanh(), nn.AvgPool2d(2)
    return nn.Sequential(*layers).to(half), torch.randn(4, 3, 14, 14).to(half)


def recurrent(half):
    return Call(lambda x, layers: layers(x)[0], nn.GRU(9, 20, 2)).to(half), torch.randn(11, 3, 9).to(half)


def checkpointed(half):
    model, x = transformer(half)
    return Call(lambda x, layers: checkpoint(layers, x, use_reentrant=False), model), x


def results(model, x, whole_step=False):
    def loss(output, _=None):
        return (output.float() * torch.arange(output.numel()).view(output.shape).sin()).sum()

    x = x.to(next(model.parameters()).dtype) if x.is_floating_point() else x
    if whole_step:
        found = ft.TrainStep(model, loss, torch.optim.SGD(model.parameters(), 0))(x, None)
    else:
        loss(found := model(x)).backward()
    return [found, *(each.grad for each in model.parameters()), *model.buffers()]


def joined(tensors):
    return torch.cat([each.detach().double().flatten() for each in tensors])


@HALVES
@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("make", [transformer, convolutional, recurrent, checkpointed])
def test_a_model_is_at_least_as_close_to_float64_as_in_pytorch(make, half, whole_step):
    plain, x = make(half)
    exact = results(copy.deepcopy(plain).double(), x, whole_step)
    with logged() as log:
        found = results(ft.accelerate(copy.deepcopy(plain)), x, whole_step)
    assert log.kernels
    assert not [reason for _, reason in log.fallbacks if "16" in reason]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fulltilt.engine.lazy.runner.Runner.run", lambda _, function, args, *rest: function(*args))
        theirs = results(plain, x, whole_step)
    assert [(each.dtype, each.shape) for each in found] == [(each.dtype, each.shape) for each in theirs]
    assert relative_error(joined(found), joined(exact)) < relative_error(joined(theirs), joined(exact))


@HALVES
@pytest.mark.usefixtures("any_size", "any_size_is_timed")
def test_a_unit_for_the_format_gets_the_products_and_the_attention(half):
    plain, x = transformer(half)
    exact = results(copy.deepcopy(plain).double(), x)
    with timings.adopting(timings_where(half, 1e-6)):
        assert f"matrix product in {str(half).removeprefix('torch.')}" in (table := ft.explain(plain, x))
        assert "PyTorch: the processor's unit for this type is quicker" in table
        found = results(ft.accelerate(plain), x)
    assert relative_error(joined(found), joined(exact)) < 2 * torch.finfo(half).eps


@HALVES
def test_a_double_backward(half):
    def penalty(model, x):
        (slope,) = torch.autograd.grad(model(x).float().sum(), x, create_graph=True)
        assert slope.dtype is x.dtype
        return joined(torch.autograd.grad(slope.float().square().sum(), [model[0].weight, model[2].weight]))

    for layer in (nn.Linear(6, 8), nn.Conv1d(5, 8, 3)):
        last = nn.Linear(8 if type(layer) is nn.Linear else 4, 1)
        model, x = nn.Sequential(layer, nn.Tanh(), last).to(half), torch.randn(4, 5, 6).to(half).requires_grad_()
        exact = penalty(copy.deepcopy(model).double(), x.double())
        assert relative_error(penalty(ft.accelerate(model), x), exact) < 2 * torch.finfo(half).eps


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.own_process
def test_no_wide_copy_of_frozen_weights_lasts_until_the_backward_pass(whole_step):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))).bfloat16().requires_grad_(False)
    model[0].bias.requires_grad_()
    before = _native.arena_resident_bytes()
    results(ft.accelerate(model), torch.randn(40, 1024), whole_step)
    assert _native.arena_resident_bytes() - before < 24 * 2**20
