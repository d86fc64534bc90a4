"""Layer norm, RMS norm, embeddings and cross-entropy against float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from compare import Call, check_function, on_kernels
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fulltilt as ft

pytestmark = pytest.mark.usefixtures("any_size", "each_instruction_set")

SHAPES = st.tuples(st.integers(1, 4), st.sampled_from([1, 7, 150]), st.sampled_from([3, 16, 37, 1100]))


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@given(SHAPES, st.integers(1, 2), st.integers(0, 2), st.booleans())
def test_layer_norm(shape, dims, parameters, twice):
    torch.manual_seed(sum(shape))
    affine = [leaf(*shape[-dims:]) for _ in range(parameters)]
    log = check_function(
        lambda x, *rest: F.layer_norm(x, shape[-dims:], *rest, eps=0.01), leaf(*shape), *affine, twice=twice, scale=1.0
    )
    assert log.kernels == ["layer_norm"]


def test_a_large_mean_does_not_swamp_the_variance():
    check_function(lambda x: F.layer_norm(x, (768,)), (torch.randn(50, 768) + 100).requires_grad_())


def as_hugging_face_has_it(x, weight):
    x = x.to(x.dtype)
    variance = x.pow(2).mean(-1, keepdim=True)
    x = x * torch.rsqrt(variance + 1e-3)
    return weight * x.to(weight.dtype)


RMS_NORMS = {
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-3),
    "pow+mean+add+rsqrt+mul+mul": as_hugging_face_has_it,
    "mul+mean+add+rsqrt+mul+mul": lambda x, weight: ((x * x).mean(2, True) + 1e-3).rsqrt() * x * weight,
}


@given(SHAPES, st.sampled_from(sorted(RMS_NORMS)), st.booleans())
def test_rms_norm(shape, ops, twice):
    torch.manual_seed(sum(shape))
    assert check_function(RMS_NORMS[ops], leaf(*shape), leaf(shape[-1]), twice=twice, scale=1.0).kernels == [ops]


def test_what_only_looks_like_an_rms_norm():
    check_function(lambda x, y: y * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt(), leaf(5, 9), leaf(5, 9))
    check_function(lambda x, y: x * ((x * y).mean(-1, keepdim=True) + 9).rsqrt(), leaf(5, 9), leaf(5, 9))


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("padding", [None, 2, -1])
def test_embedding(padding, twice):
    indices = torch.randint(7, (4, 30)).t()
    log = check_function(lambda table: F.embedding(indices, table, padding).sin(), leaf(7, 19), twice=twice)
    assert log.ops == ["embedding", "sin"]


@given(
    st.integers(1, 9),
    st.sampled_from([1, 5, 64, 2500]),
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([0.0, 0.2]),
    st.booleans(),
)
def test_cross_entropy(rows, classes, reduction, smoothing, twice):
    torch.manual_seed(rows)
    targets = torch.randint(classes, (rows,))
    targets[1::3] = -100
    scores = (torch.randn(rows, classes) * 5).requires_grad_()
    log = check_function(
        lambda x: F.cross_entropy(x, targets, reduction=reduction, label_smoothing=smoothing),
        scores,
        twice=twice,
        scale=1.0,
    )
    assert log.kernels == ["cross_entropy"]


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_scores_that_are_not_finite_give_pytorchs_losses(poison):
    scores, targets = torch.randn(3, 70), torch.tensor([0, 1, 2])
    scores[0, 0] = scores[1, 69] = poison
    loss = nn.CrossEntropyLoss(reduction="none")
    with on_kernels("cross_entropy"):
        found = ft.accelerate(Call(lambda x: loss(x, targets)))(scores)
    torch.testing.assert_close(found, loss(scores, targets), equal_nan=True)


def test_scores_may_be_changed_once_their_loss_is_known():
    def loss(x):
        result = F.cross_entropy(scores := x * 2, torch.arange(5))
        scores[0] = 0
        return result

    check_function(loss, leaf(5, 70))


def test_indices_out_of_range_raise_pytorchs_errors():
    with pytest.raises(IndexError, match="out of range in self"):
        ft.accelerate(nn.Embedding(7, 3))(torch.tensor([7]))
    with pytest.raises(IndexError, match="Target 9 is out of bounds"):
        ft.accelerate(nn.CrossEntropyLoss())(torch.randn(1, 9), torch.tensor([9]))
