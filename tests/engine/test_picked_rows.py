"""A model that picks a few rows of a result computes only those, and nothing else about it changes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compare import Call, accelerated_and_exact, assert_close, check_function, check_pass
from torch import nn

import fulltilt as ft
from fulltilt.engine.lazy import fusion, picked_rows
from fulltilt.engine.ops.linear import Linear
from fulltilt.engine.sharding.shard import Shard, working_on

pytestmark = pytest.mark.usefixtures("any_size")

PICKS = {
    "first token": (lambda x: x[:, 0], 3),
    "last tokens": (lambda x: x[:, -2:], 6),
    "every fifth": (lambda x: x[:, 1::5], 9),
    "one sample": (lambda x: x[1], 14),
    "a token each": (lambda x: x[torch.arange(3), torch.tensor([13, 0, 4])], 3),
    "repeats": (lambda x: x[:, torch.tensor([2, 2, -1])], 9),
}


@pytest.fixture(autouse=True)
def rows(monkeypatch):
    """Those that each linear layer of the latest plan multiplies."""

    def fuse(*given):
        nodes = original(*given)
        products = [node for node in nodes if type(getattr(node.op, "product", node.op)) is Linear]
        found[:] = [int(node.output.numel() // node.output.shape[-1]) for node in products] or found
        return nodes

    found, original = [], fusion.fuse
    monkeypatch.setattr(picked_rows, "FEWEST_TO_SKIP", 1)
    monkeypatch.setattr(fusion, "fuse", fuse)
    return found


def block(x, first, second, gain, gate):
    x = x + x.cumsum(1).sin()
    hidden = x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain
    hidden = F.gelu(F.linear(hidden.view(-1, 10), first)).view(3, 14, 17)
    return F.layer_norm(x + F.linear(hidden, second) * gate, (10,))


def operands():
    return [
        torch.randn(shape, requires_grad=True) for shape in ((3, 14, 10), (17, 10), (10, 17), (1, 1, 10), (3, 1, 1))
    ]


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("name", PICKS)
def test_values_and_gradients(rows, name, twice):
    pick, count = PICKS[name]
    check_function(lambda *given: pick(block(*given)) * 2, *operands(), twice=twice)
    assert rows == [count, count]


@pytest.mark.parametrize(
    "use", [lambda x: (x[:, 0] * 2, x), lambda x: x[:, 0] + x.mean(1), lambda x: x[:, 1:] * 2, lambda x: x[..., 0] * 2]
)
def test_rows_that_something_reads_are_computed(rows, use):
    check_function(lambda *given: use(block(*given)), *operands())
    assert rows == [42, 42]


def test_a_transformers_last_layer(rows):
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True)
    model = Call(lambda x, *layers: layers[1](layers[0](x))[:, 0].tanh(), layer, copy.deepcopy(layer))
    check_pass(*accelerated_and_exact(model), torch.randn(3, 14, 16), None)
    assert rows[-3:] == [42, 3, 3]


@pytest.mark.parametrize("shard", [None, Shard(2, 3, 7)])
def test_dropout_keeps_its_mask(rows, shard):
    def forward(x, layer, keeps):
        whole = F.dropout(layer(x), 0.5)
        return whole[:, 3] * 1, keeps and whole

    x, layer, found = torch.randn(3, 14, 10), nn.Linear(10, 17), []
    for keeps in (True, False):
        torch.manual_seed(1)
        with working_on(shard):
            found.append(ft.accelerate(forward)(x, layer, keeps)[0])
    assert rows == [3]
    assert_close(*found)
