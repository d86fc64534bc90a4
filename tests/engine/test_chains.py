"""Whole models through `accelerate`, against the untouched model in float64."""

import copy
from collections import Counter
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from compare import Call, accelerated_and_exact, assert_close, check_pass, logged
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st
from torch import nn

import fulltilt as ft

pytestmark = pytest.mark.usefixtures("any_size")

WIDTH = 6


def conv(size=3, **options):
    return nn.Conv2d(WIDTH, WIDTH, size, padding=size // 2, **options)


def norm():
    layer = nn.BatchNorm2d(WIDTH, eps=0.01)  # a nearly dead channel would otherwise magnify all rounding
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    return layer


def add_in_place(x, first, second):
    out = second(first(x))
    out += x
    return out


def add_into_the_other(x, first, second, third):
    out = first(x)
    out += third(second(x))
    return F.relu(out, inplace=True)


def relu_as_a_statement(x, layer):
    out = layer(x)
    out.relu_()
    return out * 2


def change_through_a_view(x, layer):
    out = layer(x)
    out.view(len(out), -1)[:, ::2] *= 3
    return out + 1


def change_through_a_transpose(x, layer):
    out = layer(x)
    out.transpose(2, 3).mul_(2)
    return out + 1


def change_what_was_read_before(x, layer):
    out = layer(x)
    before = out + 1
    return F.relu(out, inplace=True) * before


def change_an_alias(x, layer):
    out = layer(x)
    F.dropout2d(out, training=False).relu_()
    return out * 2


def change_without_grad(x, layer):
    out = layer(x)
    with torch.no_grad():
        out /= 2
        out.tanh_()
    return out + x


def add_into_a_slice(x, layer):
    whole = torch.cat([x, x], 1)
    part = whole[:, :WIDTH]
    part += layer(x)
    part.clamp_min_(0)
    return whole[:, 2 : 2 + WIDTH]


# Each block, and the ops that it becomes.
BLOCKS = {
    "change without grad": (lambda: Call(change_without_grad, conv()), "conv2d div tanh add"),
    "add into a slice": (lambda: Call(add_into_a_slice, conv()), "cat conv2d"),
    "conv": (conv, "conv2d"),
    "pointwise": (lambda: conv(1), "conv2d"),
    "depthwise": (lambda: conv(groups=WIDTH), "conv2d"),
    "reflected": (lambda: conv(padding_mode="reflect"), "conv2d"),
    "strided": (lambda: conv(stride=2), "conv2d"),
    "transposed": (lambda: nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2), "conv_transpose2d"),
    "batch norm": (norm, "batch_norm"),
    "frozen norm": (lambda: norm().eval(), "batch_norm"),
    "group norm": (lambda: nn.GroupNorm(2, WIDTH), "group_norm"),
    "instance norm": (lambda: nn.InstanceNorm2d(WIDTH, affine=True), "instance_norm"),
    "relu": (nn.ReLU, "relu"),
    "gelu": (nn.GELU, "gelu"),
    "tanh method": (lambda: Call(lambda x: x.tanh()), "tanh"),
    "in-place leaky": (lambda: nn.Sequential(conv(), nn.LeakyReLU(0.2, inplace=True)), "conv2d leaky_relu"),
    "in-place silu": (lambda: nn.Sequential(norm(), nn.SiLU(inplace=True)), "batch_norm+silu"),
    "in-place relu6": (lambda: nn.Sequential(norm(), nn.ReLU6(inplace=True)), "batch_norm+hardtanh"),
    "mish": (nn.Mish, "mish"),
    "idle dropout": (lambda: nn.Dropout().eval(), ""),
    "max pool": (lambda: nn.MaxPool2d(2, ceil_mode=True), "max_pool2d"),
    "average pool": (lambda: Call(lambda x: F.avg_pool2d(x, 3, 1, 1)), "avg_pool2d"),
    "uneven pool": (lambda: nn.AdaptiveAvgPool2d(7), ""),
    "residual": (lambda: Call(lambda x, a, b: torch.relu(x + b(a(x))), conv(), norm()), "conv2d batch_norm+add+relu"),
    "doubled": (lambda: Call(lambda x, a: (y := a(x)).add(y).sigmoid(), norm()), "batch_norm add sigmoid"),
    "gated": (
        lambda: Call(lambda x, a: x * a(x.mean((2, 3), keepdim=True)).sigmoid(), conv(1)),
        "mean conv2d+sigmoid mul",
    ),
    "joined": (
        lambda: Call(lambda x, a, b: b(torch.cat([x, a(x)], 1)), conv(), nn.Conv2d(2 * WIDTH, WIDTH, 1)),
        "conv2d cat conv2d",
    ),
    "upsampled": (lambda: nn.Upsample(scale_factor=1.5), ""),
    "per pixel": (
        lambda: Call(lambda x, a: a(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Linear(WIDTH, WIDTH)),
        "linear",
    ),
    "shuffled": (lambda: Call(lambda x: x.contiguous().view(len(x), 2, -1).flip(1).view(x.shape)), "flip"),
    "branch on a value": (lambda: Call(lambda x: x * 2 if x.sum() > 0 else x * 3), "sum gt conv2d mul"),
    "add in place": (lambda: Call(add_in_place, conv(), norm()), "conv2d batch_norm+add"),
    "add into the other": (
        lambda: Call(add_into_the_other, conv(), conv(1), norm()),
        "conv2d conv2d batch_norm+add+relu",
    ),
    "relu as a statement": (lambda: Call(relu_as_a_statement, norm()), "batch_norm+relu mul"),
    "change through a transpose": (lambda: Call(change_through_a_transpose, conv()), "conv2d add"),
    "change what was read before": (lambda: Call(change_what_was_read_before, conv()), "conv2d add relu mul"),
    "change an alias": (lambda: Call(change_an_alias, conv()), "conv2d mul"),
}


def ops_of(log):
    """A call that takes several nodes is listed once."""
    return [name for last, name in pairwise(["", *log.ops]) if name != last or name in log.kernels]


def check(model, x, ops):
    log = check_pass(*accelerated_and_exact(model), x, None)
    assert ops is None or ops_of(log) == ops.split()
    return log


@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_between_two_convolutions(name):
    build, ops = BLOCKS[name]
    check(nn.Sequential(conv(), build(), conv()), torch.randn(3, WIDTH, 9, 8), f"conv2d {ops} conv2d")


@pytest.mark.parametrize("name", ["residual", "gated", "joined", "mish", "upsampled", "reflected"])
def test_the_layout_changes_only_at_the_end_and_for_pytorch(name):
    with logged() as log:
        ft.accelerate(nn.Sequential(conv(), BLOCKS[name][0](), conv()))(torch.randn(3, WIDTH, 9, 8))
    assert log.copies == log.flushes == (2 if name in ("upsampled", "reflected") else 1)


@settings(max_examples=200, phases=[Phase.generate])
@given(st.lists(st.sampled_from(sorted(BLOCKS)), min_size=2, max_size=5), st.integers(0, 1000), st.booleans())
def test_random_models(names, seed, channels_last):
    torch.manual_seed(seed)
    model = nn.Sequential(conv(), *(BLOCKS[name][0]() for name in names))
    model.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    x, generator = torch.randn(3, WIDTH, 17, 18), torch.get_rng_state()
    try:
        check_pass(copy.deepcopy(model), copy.deepcopy(model).double(), x, None, tolerance=2e-5)
    except (AssertionError, RuntimeError, ValueError):
        reject()  # PyTorch refuses it, or it is so ill-conditioned that plain float32 comes near the tolerance too
    torch.set_rng_state(generator)
    ran = Counter("+".join(check(model, x, None).ops).split("+"))
    expected = Counter(" ".join(["conv2d", *(BLOCKS[name][1] for name in names)]).replace("+", " ").split())
    # A sum, or a change in place, is left to PyTorch if its tensors have been materialized.
    for name in ("conv2d", "conv_transpose2d", "linear", "batch_norm", "max_pool2d", "avg_pool2d", "gelu"):
        assert ran[name] == expected[name] or "branch on a value" in names  # which may compute a layer twice


@pytest.mark.parametrize("change", ["relu_", "tanh_", "abs_"])
def test_a_change_without_grad_keeps_the_history(change):
    def straight_through(x, layer):
        out = layer(x)
        with torch.no_grad():
            getattr(out, change)()
        return out

    check(Call(straight_through, conv()), torch.randn(3, WIDTH, 5, 4), f"conv2d {change[:-1]}")


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_black_background_keeps_relus_shut(layer):
    model = nn.Sequential(layer(32, 32, 3, padding=1), nn.ReLU(), layer(32, 32, 3, bias=False), nn.ReLU())
    nn.init.zeros_(model[0].bias)
    x = F.pad(torch.randn(8, 32, 3, 3), (6, 7, 6, 7))
    assert ft.explain(model, x).count("Winograd") == 2
    check(model, x, f"{'conv2d' if layer is nn.Conv2d else 'conv_transpose2d'} relu " * 2)


def test_a_change_through_a_view_reaches_the_tensor():
    check(Call(change_through_a_view, conv()), torch.randn(3, WIDTH, 5, 4), "conv2d add")


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, WIDTH, 5, 4), (1, WIDTH, 5, 1), (3, WIDTH, 1, 2)])
def test_outputs_have_pytorchs_strides(shape, memory_format):
    plain = nn.Sequential(conv(), nn.ReLU()).to(memory_format=memory_format)
    x = torch.randn(shape).to(memory_format=memory_format)
    with logged() as log:
        assert ft.accelerate(copy.deepcopy(plain))(x).stride() == plain(x).stride()
    assert log.ops == ["conv2d", "relu"]


IMAGE_OPS = "conv2d elu+avg_pool2d conv2d batch_norm+add+tanh conv2d silu linear"
SIGNAL_OPS = "conv1d batch_norm+gelu+max_pool1d conv1d tanh mean linear batch_norm+relu linear"


# These two have few kinks. Over many steps some value lands within rounding of one, and then even plain float32 parts
# ways with float64.
def image_network():
    residual = Call(lambda x, a, b: torch.tanh(x + b(a(x))), conv(), norm())
    body = [nn.Conv2d(3, WIDTH, 5), nn.ELU(), nn.AvgPool2d(2), residual, conv(groups=WIDTH), nn.SiLU()]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(WIDTH * 36, 4)), (3, 16, 16), IMAGE_OPS


def signal_network():
    body = [nn.Conv1d(2, 20, 9, 2), nn.BatchNorm1d(20), nn.GELU(), nn.MaxPool1d(3), nn.Conv1d(20, 24, 3, dilation=2)]
    head = [nn.Tanh(), Call(lambda x: x.mean(-1)), nn.Linear(24, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)]
    return nn.Sequential(*body, *head), (2, 100), SIGNAL_OPS


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("build", [image_network, signal_network])
def test_training_follows_the_untouched_model(build):
    model, sample, ops = build()
    exact = copy.deepcopy(model).double()
    # A large epsilon, because Adam would blow the rounding noise of a zero gradient up to a full step.
    optimizer, exact_optimizer = (torch.optim.AdamW(each.parameters(), 3e-3, eps=1e-3) for each in (model, exact))
    step = ft.TrainStep(model, F.cross_entropy, optimizer)
    for batch in [16, 16, 9] * 8:
        x, y = torch.randn(batch, *sample), torch.randint(4, (batch,))
        loss = step(x, y)
        exact_optimizer.zero_grad()
        wanted = F.cross_entropy(exact(x.double()), y)
        wanted.backward()
        exact_optimizer.step()
        assert_close(loss, wanted, 1e-4)
    for found, wanted in zip(model.state_dict().values(), exact.state_dict().values(), strict=True):
        assert_close(found, wanted, 1e-3, scale=0.1)
    with torch.no_grad(), logged() as log:
        assert_close(ft.accelerate(model).eval()(x), exact.eval()(x.double()), 1e-3)
    assert ops_of(log) == ops.split()
    with logged() as log:
        step(x, y)
    assert list(dict.fromkeys(ops_of(log)[len(ops.split()) :])) == ["cross_entropy"]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_same_seed_and_thread_count_give_the_same_bits(threads):
    def train():
        torch.manual_seed(3)
        layers = [
            nn.Conv2d(3, 40, 3),
            nn.BatchNorm2d(40),
            nn.ReLU(),
            nn.Conv2d(40, 40, 3),
            nn.MaxPool2d(2),
            nn.Dropout(),
        ]
        model = nn.Sequential(*layers, nn.Conv2d(40, 40, 3, groups=40), nn.Flatten(), nn.Linear(40 * 64, 5))
        step = ft.TrainStep(model, F.cross_entropy, torch.optim.Adam(model.parameters()))
        for _ in range(4):
            step(torch.randn(16, 3, 24, 24), torch.randint(5, (16,)))
        return model.state_dict()

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        torch.testing.assert_close(train(), train(), rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)
