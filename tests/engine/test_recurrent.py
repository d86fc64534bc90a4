"""Recurrent layers against float64."""

import copy

import pytest
import torch
from compare import assert_close, check_function, on_kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence

import fulltilt as ft
from fulltilt.engine.sharding.shard import Shard, working_on

pytestmark = pytest.mark.usefixtures("any_size", "each_instruction_set")

KINDS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn_tanh": nn.RNN,
    "rnn_relu": lambda *a, **k: nn.RNN(*a, **k, nonlinearity="relu"),
}


@settings(max_examples=120)
@given(
    st.sampled_from(sorted(KINDS)),
    st.tuples(*map(st.sampled_from, ([1, 2, 9, 30], [1, 3, 9, 20], [1, 5, 33], [1, 7, 16, 40], [1, 2, 3]))),
    st.tuples(*[st.booleans()] * 6),
)
def test_values_and_gradients(kind, sizes, choices):
    (steps, batch, features, size, layers), (bias, batch_first, both_ways, packed, has_state, twice) = sizes, choices
    torch.manual_seed(steps + batch)
    layer = KINDS[kind](features, size, layers, bias=bias, batch_first=batch_first, bidirectional=both_ways)
    names, lengths = [name for name, _ in layer.named_parameters()], torch.randint(1, steps + 1, (batch,))

    def run(x, hidden, memory, *weights):
        x = pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False) if packed else x
        state = None if not has_state else (hidden, memory) if kind == "lstm" else hidden
        output, final = functional_call(layer, dict(zip(names, weights, strict=True)), (x, state))
        return output[0] if packed else output, final

    x = torch.randn((batch, steps, features) if batch_first else (steps, batch, features), requires_grad=True)
    states = [torch.randn(layers * (1 + both_ways), batch, size, requires_grad=True) for _ in range(2)]
    with torch.backends.mkldnn.flags(enabled=not twice):
        log = check_function(run, x, *states, *layer.parameters(), twice=twice and steps < 10, scale=1.0)
    assert log.kernels == [kind] * layers


def test_frozen_weights_get_no_gradient_and_evaluation_needs_none():
    plain, x = nn.GRU(5, 8, 2), torch.randn(9, 4, 5)
    plain.weight_hh_l0.requires_grad_(False)
    model = ft.accelerate(copy.deepcopy(plain))
    model(x)[0].mul_(2).sum().backward()
    assert [name for name, each in model.named_parameters() if each.grad is None] == ["weight_hh_l0"]
    with torch.inference_mode(), on_kernels("gru gru"):
        assert_close(model(x)[0], plain(x)[0])


def test_dropout_between_layers_gives_a_shard_its_own_rows():
    model, x = ft.accelerate(nn.LSTM(5, 30, 3, dropout=0.5)), torch.randn(4, 7, 5)

    def output(rows):
        torch.manual_seed(0)
        with working_on(Shard(rows.start, len(rows), 7)), on_kernels("lstm lstm lstm"):
            return model(x[:, rows.start : rows.stop])[0]

    whole = output(range(7))
    assert_close(torch.cat([output(range(4)), output(range(4, 7))], 1), whole)
    assert not torch.allclose(whole, model.eval()(x)[0], atol=1e-3)


@pytest.mark.parametrize("lengths", [[9, 8, 7, 7, 3, 2, 2], [2, 9, 5, 7, 3, 1, 2]])
def test_dropout_in_a_packed_sequence_follows_each_sample(lengths):
    model, x = ft.accelerate(nn.GRU(5, 30, 3, dropout=0.5)), torch.randn(9, 7, 5)
    is_sorted = lengths == sorted(lengths, reverse=True)

    def final_states(first, last):
        torch.manual_seed(0)
        packed = nn.utils.rnn.pack_padded_sequence(x[:, first:last], lengths[first:last], enforce_sorted=is_sorted)
        with working_on(Shard(first, last - first, 7)):
            return model(packed)[1]

    whole = final_states(0, 7)
    assert_close(torch.cat([final_states(0, 4), final_states(4, 7)], 1), whole)
    model.eval()
    assert not torch.allclose(whole, final_states(0, 7), atol=1e-3)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_projections_are_left_to_pytorch():
    plain, x = nn.LSTM(5, 8, proj_size=3), torch.randn(9, 4, 5)
    with on_kernels(""):
        assert torch.equal(ft.accelerate(copy.deepcopy(plain))(x)[0], plain(x)[0])
