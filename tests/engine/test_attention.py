"""Attention against float64, however it is written."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from compare import Call, accelerated_and_exact, assert_close, check_function, check_pass, logged, on_kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fulltilt.engine.accelerate import on_engine
from fulltilt.engine.sharding.shard import Shard, working_on

pytestmark = pytest.mark.usefixtures("any_size", "each_instruction_set")

LENGTHS = st.sampled_from([1, 2, 7, 16, 49, 100, 300])
SDPA = "scaled_dot_product_attention"


def attend(*tensors, **options):
    return on_engine(nn.Identity(), F.scaled_dot_product_attention)(*tensors, **options)


def heads(batch, count, length, depth, interleaved=False):
    order = (0, 2, 1, 3) if interleaved else (0, 1, 2, 3)
    return torch.empty_permuted((batch, count, length, depth), order).normal_().requires_grad_()


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    batch, key_heads, group = (draw(st.integers(1, most)) for most in (2, 2, 3))
    queries, keys, interleaved = draw(LENGTHS), draw(LENGTHS), draw(st.booleans())
    depth = draw(st.sampled_from([1, 5, 16, 40, 72]))
    tensors = [
        heads(batch, key_heads * group, queries, depth, interleaved),
        heads(batch, key_heads, keys, depth, interleaved),
        heads(batch, key_heads, keys, draw(st.sampled_from([depth, depth, 11])), interleaved),
    ]
    shape = [size if draw(st.booleans()) else 1 for size in (batch, key_heads * group, queries, keys)]
    kind, noise = (
        draw(st.sampled_from(["none", "causal", "bias", "learnt", "mask"])),
        torch.randn(shape[draw(st.sampled_from([0, 2])) :]),
    )
    mask = {
        "bias": noise.masked_fill(noise > 1, -math.inf),
        "learnt": noise.clone().requires_grad_(),
        "mask": noise > -1,
    }.get(kind)
    return [*tensors, mask], {
        "is_causal": kind == "causal",
        "enable_gqa": group > 1,
        "scale": draw(st.sampled_from([None, 0.3])),
    }


@settings(max_examples=150)
@given(problems())
def test_values_and_gradients(problem):
    tensors, options = problem
    log = check_function(lambda *given: F.scaled_dot_product_attention(*given, **options), *tensors, scale=1.0)
    assert log.kernels == [SDPA]


@settings(max_examples=25)
@given(problems())
def test_second_derivatives(problem):
    tensors, options = problem
    with sdpa_kernel(SDPBackend.MATH):  # the only one of PyTorch's that has them
        check_function(
            lambda *given: F.scaled_dot_product_attention(*given, **options), *tensors, twice=True, scale=1.0
        )


@pytest.mark.parametrize("threads", [1, 5])
def test_one_long_head_is_shared_among_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        tensors = [heads(1, 1, 1100, 24) for _ in range(3)]
        check_function(lambda *given: F.scaled_dot_product_attention(*given, is_causal=True), *tensors)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("create_graph", [False, True])
def test_dropout_has_the_same_mask_in_both_passes(create_graph):
    query, key, value = heads(2, 3, 70, 8), heads(2, 3, 300, 8), heads(2, 3, 300, 8)
    torch.manual_seed(0)
    kept = attend(0 * query.detach(), key, torch.eye(300).expand(2, 3, -1, -1), dropout_p=0.3) > 0
    assert kept.float().mean() == pytest.approx(0.7, abs=0.01)
    centred = kept.float() - 0.7
    assert max(abs((centred * centred.roll(1, dim)).mean()) for dim in range(4)) < 0.003
    torch.manual_seed(0)
    found = attend(query, key, value, dropout_p=0.3)
    exact = (query.double() @ key.double().mT / math.sqrt(8)).softmax(-1) * kept / 0.7 @ value.double()
    assert_close(found, exact)
    upstream = torch.randn(found.shape)
    ours = torch.autograd.grad(found, (query, key, value), upstream, create_graph=create_graph)
    for each, wanted in zip(ours, torch.autograd.grad(exact, (query, key, value), upstream.double()), strict=True):
        assert_close(each, wanted)


def test_a_shard_gets_its_own_rows_of_the_mask():
    tensors = [heads(5, 2, 20, 8) for _ in range(3)]

    def output(rows):
        torch.manual_seed(0)
        with working_on(Shard(rows.start, len(rows), 5)):
            return attend(*(each[rows.start : rows.stop] for each in tensors), dropout_p=0.5)

    assert torch.equal(torch.cat([output(range(3)), output(range(3, 5))]), output(range(5)))


def test_nan_is_never_hidden():
    query, key, value = (heads(1, 1, 20, 8).detach() for _ in range(3))
    query[0, 0, 3, 1] = math.nan
    assert attend(query, key, value).isnan().any(3).flatten().nonzero().tolist() == [[3]]


FORMS = {
    "plain": (lambda scores, bias, mask: scores, ""),
    "scaled": (lambda scores, bias, mask: scores / 4 * 0.5, "div+mul+"),
    "biased": (lambda scores, bias, mask: bias + scores * 0.25, "mul+add+"),
    "masked": (lambda scores, bias, mask: scores.masked_fill(mask == 0, -math.inf), "masked_fill+"),
    "filled": (lambda scores, bias, mask: (scores + bias).masked_fill_(~mask.T, -1e9), "add+masked_fill+"),
    "chosen": (lambda scores, bias, mask: torch.where(mask, scores, -1e4), "where+"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(2, 3, 21, 8), (5, 21, 8)])
def test_the_hand_written_form(form, shape):
    def attention(query, key, value, bias, mask):
        scores = FORMS[form][0](query @ key.transpose(-2, -1), bias, mask)
        weights = F.softmax(scores, dim=-1).type_as(value)
        return (weights @ value).transpose(0, 1).contiguous()

    mask = torch.ones(21, 21, dtype=torch.bool).tril()
    mask[:, 4] = False  # so that the fifth query sees nothing in the filled form, and then attends evenly
    tensors = [torch.randn(each, requires_grad=True) for each in (shape, shape, shape, (21, 21))]
    log = check_function(attention, *tensors, mask)
    assert log.kernels == [f"matmul+{FORMS[form][1]}softmax+matmul"]


def as_in_swin(query, key, value, table, windows):
    scores = (query @ key.mT + table).view(2, 3, 4, 21, 21) + windows[None, :, None]
    return scores.view(6, 4, 21, 21).softmax(-1) @ value


def as_in_deberta(query, key, value, table, windows):
    query, key, value = (each.flatten(0, 1) for each in (query, key, value))
    relative = query @ table[0, :8] / 3 + (key @ table[1, :8]).mT
    scores = (relative + torch.bmm(query, key.mT)).view(6, 4, 21, 21)
    hidden = windows.detach().repeat(2, 1, 1)[:, None] > 1
    return torch.bmm(scores.masked_fill(hidden, -1e9).softmax(-1).view(24, 21, 21), value)


def scaled_between_biases(query, key, value, table, windows):
    return ((((query @ key.mT) * 0.5 + table) * 0.25 + windows[0, 0]) / 2 + windows[1]).softmax(-1) @ value


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("attention", [as_in_swin, as_in_deberta, scaled_between_biases])
def test_several_biases_in_any_grouping(attention, twice):
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(6, 4, 21, 8)] * 3 + [(4, 21, 21), (3, 21, 21)]]
    (kernel,) = (each for each in check_function(attention, *tensors, twice=twice).kernels if "softmax" in each)
    assert "add" in kernel


def test_a_bias_that_comes_from_a_norm():
    def attention(query, key, value, bias):
        scores = query @ key.mT
        return (scores + F.batch_norm(bias, None, None, training=True)).softmax(-1) @ value

    log = check_function(attention, *(heads(2, 3, 21, depth) for depth in (8, 8, 8, 21)))
    assert log.kernels == ["batch_norm", "matmul+add+softmax+matmul"]


def test_weights_that_the_model_returns_are_computed():
    def attention(query, key, value):
        weights = (query @ key.mT).softmax(-1)
        return weights @ value, weights

    assert check_function(attention, *(heads(2, 3, 21, 8) for _ in range(3))).kernels == []


def test_a_plain_softmax_over_no_keys_is_nan():
    def attention(x):
        return (x @ x.mT).masked_fill(torch.arange(9).view(9, 1) == 2, -math.inf).softmax(-1) @ x

    with on_kernels("matmul+masked_fill+softmax+matmul"):
        found = on_engine(nn.Identity(), attention)(x := heads(1, 2, 9, 4))
    assert torch.equal(found.isnan(), attention(x).isnan())


MASKINGS = {
    "masked_fill": lambda scores, mask: scores.masked_fill(~mask, -math.inf),
    "where": lambda scores, mask: torch.where(mask, scores, -math.inf),
    "add": lambda scores, mask: scores + torch.zeros(mask.shape).masked_fill(~mask, -math.inf),
}


@pytest.mark.parametrize("length", [5, 100, 300])
@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("cleans", [False, True])
def test_a_wholly_masked_row_has_nan_just_where_pytorch_does(masking, length, cleans):
    def attention(query, key, value, bias):
        scores = query @ key.mT / 3 if masking == "add" else query @ key.mT / 3 + bias
        return MASKINGS[masking](scores, mask).softmax(-1) @ value

    def results(call):
        output = call(*tensors)
        loss = (output.nan_to_num() if cleans else output).square().sum()
        return output, *torch.autograd.grad(loss, tensors, materialize_grads=True)

    mask = torch.ones(length, length, dtype=torch.bool).tril()
    mask[2] = False
    tensors = [*(heads(2, 2, length, 8) for _ in range(3)), torch.randn(length, length, requires_grad=True)]
    with logged() as log:
        found = results(on_engine(nn.Identity(), attention))
    assert len(log.kernels) == 1
    torch.testing.assert_close(found, results(attention), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(need_weights):
    padding = torch.arange(9) >= torch.tensor([[9], [5], [7]])

    def forward(x, attention):
        return attention(x, x, x, key_padding_mask=padding, need_weights=need_weights)[0]

    log = check_pass(
        *accelerated_and_exact(Call(forward, nn.MultiheadAttention(16, 2, batch_first=True))),
        torch.randn(3, 9, 16),
        None,
    )
    attention = "baddbmm+softmax+bmm" if need_weights else SDPA  # the weights are dropped, so they are never made
    assert (log.kernels.count("linear"), log.kernels.count(attention)) == (2, 1)


def test_multihead_attention_gives_the_weights_to_a_model_that_reads_them():
    model = Call(lambda x, attention: attention(x, x, x)[1], nn.MultiheadAttention(16, 2, bias=False))
    assert check_pass(*accelerated_and_exact(model), torch.randn(9, 3, 16), None).ops[-2:] == ["softmax", "mean"]


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("training", [True, False])
def test_a_whole_transformer(training):
    def forward(x, transformer):
        mask = nn.Transformer.generate_square_subsequent_mask(7, dtype=x.dtype)
        return transformer(x, x[:7], tgt_mask=mask)

    model = Call(forward, nn.Transformer(16, 2, 1, 1, 24, dropout=0.0)).train(training)
    log = check_pass(*accelerated_and_exact(copy.deepcopy(model)), torch.randn(9, 3, 16), None)
    assert [log.kernels.count(ops) for ops in (SDPA, "add+layer_norm", "layer_norm")] == [3, 5, 2]


def test_a_lone_key_gets_no_gradient_however_many_queries_see_it():
    torch.manual_seed(0)
    query, key, value = heads(1, 1, 300, 72), heads(1, 1, 1, 72), heads(1, 1, 1, 72)
    attend(query, key, value, scale=0.3).backward(torch.randn(1, 1, 300, 72))
    assert key.grad.abs().max() < 1e-6
