"""The layers' plans serve sizes that change from step to step, and give the bits that a plan for one size gives."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from compare import Call
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fulltilt as ft
from fulltilt.engine.lazy import fusion

pytestmark = pytest.mark.usefixtures("any_size")

SIZES = [(3, 5), (4, 7), (5, 6), (6, 9), (7, 8), (2, 11), (9, 10), (8, 12), (1, 7), (3, 1), (1, 1), (6, 6)]
WIDTH = 16


def hand_written(x, project, gain):
    normalised = gain.weight * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt())
    query, key, value = project(normalised).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    angles = torch.arange(x.shape[1])[:, None] * torch.linspace(0.1, 1, 8)
    query = query * angles.cos() + torch.cat((-query[..., 4:], query[..., :4]), -1) * angles.sin()
    later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    return F.dropout((query @ key.mT / 3).masked_fill(later, -math.inf).softmax(-1), 0.2) @ value


def packed(x, layers):
    lengths = torch.arange(len(x)) % x.shape[1] + 1
    return layers(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1]


def pooled(x, norm):
    x = F.max_pool1d(norm(F.pad(x.mT, (1, 2))).relu(), 2)
    return torch.cat([F.interpolate(x, scale_factor=2), torch.stack([x, x], -1).flatten(2)], 1).mean(2)


MODELS = {
    "transformer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 24, activation="gelu", batch_first=True),
    "hand-written": lambda: Call(hand_written, nn.Linear(WIDTH, 3 * WIDTH), nn.RMSNorm(WIDTH)),
    "lstm": lambda: Call(
        lambda x, layers: layers(x)[0], nn.LSTM(WIDTH, 9, 2, batch_first=True, dropout=0.3, bidirectional=True)
    ),
    "packed": lambda: Call(packed, nn.GRU(WIDTH, 9, 2, dropout=0.3)),
    "pooled": lambda: Call(pooled, nn.BatchNorm1d(WIDTH, momentum=None)),
    "convolution": lambda: Call(lambda x, layer: layer(F.pad(x.mT, (2, 0))).relu(), nn.Conv1d(WIDTH, 20, 3)),
}


def results(model, x):
    torch.manual_seed(1)
    output = model(x := x.clone().requires_grad_())
    gradients = torch.autograd.grad(output, [x, *model.parameters()], torch.randn(output.shape))
    return [output, *gradients, *model.buffers()]


@pytest.mark.parametrize("name", MODELS)
def test_the_bits_do_not_depend_on_earlier_sizes(name):
    plain = MODELS[name]()
    model = ft.accelerate(copy.deepcopy(plain))
    for size in SIZES:
        plain.load_state_dict(model.state_dict())
        x = torch.randn(*size, WIDTH)
        for found, wanted in zip(results(model, x), results(ft.accelerate(copy.deepcopy(plain)), x), strict=True):
            assert torch.equal(found, wanted)
            assert found.stride() == wanted.stride()


@pytest.mark.parametrize("name", [name for name in MODELS if name != "convolution"])
def test_new_sizes_need_no_new_plans(name, monkeypatch):
    model, fuse, compiled = ft.accelerate(MODELS[name]()), fusion.fuse, []
    for size in [(20, 41), (21, 42), (23, 45), (24, 47), (22, 44)]:
        results(model, torch.randn(*size, WIDTH))
    monkeypatch.setattr(fusion, "fuse", lambda *given: compiled.append(given) or fuse(*given))
    for size in [(25, 43), (19, 46), (26, 49)]:
        results(model, torch.randn(*size, WIDTH))
    assert not compiled
