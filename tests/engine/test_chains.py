"""Whole models through capture and rewriting, against the untouched model in float64."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from compare import accelerated_and_exact, assert_close, check_pass, on_kernels, warm_up
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st
from torch import nn

import fulltilt as ft

pytestmark = pytest.mark.usefixtures("any_size")

WIDTH = 6


class Call(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def conv(size=3, **options):
    return nn.Conv2d(WIDTH, WIDTH, size, padding=size // 2, **options)


def norm():
    layer = nn.BatchNorm2d(WIDTH)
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


BLOCKS = {
    "change without grad": lambda: Call(change_without_grad, conv()),
    "add into a slice": lambda: Call(add_into_a_slice, conv()),
    "conv": conv,
    "pointwise": lambda: conv(1),
    "depthwise": lambda: conv(groups=WIDTH),
    "reflected": lambda: conv(padding_mode="reflect"),
    "strided": lambda: conv(stride=2),
    "transposed": lambda: nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2),
    "batch norm": norm,
    "frozen norm": lambda: norm().eval(),
    "group norm": lambda: nn.GroupNorm(2, WIDTH),
    "instance norm": lambda: nn.InstanceNorm2d(WIDTH, affine=True),
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "tanh method": lambda: Call(lambda x: x.tanh()),
    "in-place leaky": lambda: nn.Sequential(conv(), nn.LeakyReLU(0.2, inplace=True)),
    "in-place silu": lambda: nn.Sequential(norm(), nn.SiLU(inplace=True)),
    "in-place relu6": lambda: nn.Sequential(norm(), nn.ReLU6(inplace=True)),
    "mish": nn.Mish,
    "idle dropout": lambda: nn.Dropout().eval(),
    "max pool": lambda: nn.MaxPool2d(2, ceil_mode=True),
    "average pool": lambda: Call(lambda x: F.avg_pool2d(x, 3, 1, 1)),
    "uneven pool": lambda: nn.AdaptiveAvgPool2d(7),
    "residual": lambda: Call(lambda x, a, b: torch.relu(x + b(a(x))), conv(), norm()),
    "doubled": lambda: Call(lambda x, a: (y := a(x)).add(y).sigmoid(), norm()),
    "gated": lambda: Call(lambda x, a: x * a(x.mean((2, 3), keepdim=True)).sigmoid(), conv(1)),
    "joined": lambda: Call(lambda x, a, b: b(torch.cat([x, a(x)], 1)), conv(), nn.Conv2d(2 * WIDTH, WIDTH, 1)),
    "upsampled": lambda: nn.Upsample(scale_factor=1.5),
    "per pixel": lambda: Call(lambda x, a: a(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Linear(WIDTH, WIDTH)),
    "shuffled": lambda: Call(lambda x: x.contiguous().view(len(x), 2, -1).flip(1).view(x.shape)),
    "graph break": lambda: Call(lambda x: x * 2 if x.sum() > 0 else x * 3),
    "add in place": lambda: Call(add_in_place, conv(), norm()),
    "add into the other": lambda: Call(add_into_the_other, conv(), conv(1), norm()),
    "relu as a statement": lambda: Call(relu_as_a_statement, norm()),
    "change through a transpose": lambda: Call(change_through_a_transpose, conv()),
    "change what was read before": lambda: Call(change_what_was_read_before, conv()),
    "change an alias": lambda: Call(change_an_alias, conv()),
}


def check(model, x):
    model, exact = accelerated_and_exact(model)
    warm_up(model, x)
    check_pass(model, exact, x)


@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_between_two_convolutions(name):
    check(nn.Sequential(conv(), BLOCKS[name](), conv()), torch.randn(3, WIDTH, 9, 8))


@settings(max_examples=80, phases=[Phase.generate])
@given(st.lists(st.sampled_from(sorted(BLOCKS)), min_size=2, max_size=4), st.integers(0, 1000))
def test_random_chains(names, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(conv(), *(BLOCKS[name]() for name in names))
    x, generator = torch.randn(3, WIDTH, 17, 18), torch.get_rng_state()
    try:
        check_pass(copy.deepcopy(model), copy.deepcopy(model).double(), x, nullcontext)
    except AssertionError:
        reject()  # so ill-conditioned that plain float32 misses the tolerance too
    torch.set_rng_state(generator)
    check(model, x)


@pytest.mark.parametrize("change", ["relu_", "tanh_", "abs_"])
def test_a_change_without_grad_keeps_the_history(change):
    def straight_through(x, layer):
        out = layer(x)
        with torch.no_grad():
            getattr(out, change)()
        return out

    check(Call(straight_through, conv()), torch.randn(3, WIDTH, 5, 4))


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_black_background_keeps_relus_shut(layer):
    model = nn.Sequential(layer(32, 32, 3, padding=1), nn.ReLU(), layer(32, 32, 3, bias=False), nn.ReLU())
    nn.init.zeros_(model[0].bias)
    x = F.pad(torch.randn(8, 32, 3, 3), (6, 7, 6, 7))
    assert ft.explain(model, x).count("Winograd") == 2
    check(model, x)


def test_a_change_through_a_view_reaches_the_tensor():
    check_pass(*accelerated_and_exact(Call(change_through_a_view, conv())), torch.randn(3, WIDTH, 5, 4))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, WIDTH, 5, 4), (1, WIDTH, 5, 1), (3, WIDTH, 1, 2)])
def test_outputs_have_pytorchs_strides(shape, memory_format):
    plain = nn.Sequential(conv(), nn.ReLU()).to(memory_format=memory_format)
    x = torch.randn(shape).to(memory_format=memory_format)
    with on_kernels():
        assert ft.accelerate(copy.deepcopy(plain))(x).stride() == plain(x).stride()


# These two have few kinks. Over many steps some value lands within rounding of one, and then even plain float32 parts
# ways with float64.
def image_network():
    residual = Call(lambda x, a, b: torch.tanh(x + b(a(x))), conv(), norm())
    body = [nn.Conv2d(3, WIDTH, 5), nn.ELU(), nn.AvgPool2d(2), residual, BLOCKS["depthwise"](), nn.SiLU()]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(WIDTH * 36, 4)), (3, 16, 16)


def signal_network():
    body = [nn.Conv1d(2, 20, 9, 2), nn.BatchNorm1d(20), nn.GELU(), nn.MaxPool1d(3), nn.Conv1d(20, 24, 3, dilation=2)]
    head = [nn.Tanh(), Call(lambda x: x.mean(-1)), nn.Linear(24, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)]
    return nn.Sequential(*body, *head), (2, 100)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("build", [image_network, signal_network])
def test_training_follows_the_untouched_model(build):
    model, sample = build()
    exact = copy.deepcopy(model).double()
    # A large epsilon, because Adam would blow the rounding noise of a zero gradient up to a full step.
    optimizer, exact_optimizer = (torch.optim.AdamW(each.parameters(), 3e-3, eps=1e-3) for each in (model, exact))
    step = ft.TrainStep(model, F.cross_entropy, optimizer)
    for batch in [16, 16, 9] * 8:
        x, y = torch.randn(batch, *sample), torch.randint(4, (batch,))
        with on_kernels():
            loss = step(x, y)
        exact_optimizer.zero_grad()
        wanted = F.cross_entropy(exact(x.double()), y)
        wanted.backward()
        exact_optimizer.step()
        assert_close(loss, wanted, 1e-4)
    for found, wanted in zip(model.state_dict().values(), exact.state_dict().values(), strict=True):
        assert_close(found, wanted, 1e-3, scale=0.1)
    with torch.no_grad(), on_kernels():
        assert_close(ft.accelerate(model).eval()(x), exact.eval()(x.double()), 1e-3)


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
