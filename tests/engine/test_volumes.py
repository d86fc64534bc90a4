"""3-D convolutions, norms and pools against float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from compare import accelerated_and_exact, assert_close, check_function, check_pass
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

pytestmark = pytest.mark.usefixtures("any_size", "each_instruction_set")


def triples(least, most):
    return st.tuples(*[st.integers(least, most)] * 3)


@given(
    triples(1, 7), triples(1, 3), triples(1, 2), triples(0, 2), triples(1, 2), st.sampled_from([1, 2]), st.booleans()
)
def test_convolution(lengths, taps, stride, padding, dilation, groups, twice):
    assume(all(n + 2 * p > (k - 1) * d for n, k, p, d in zip(lengths, taps, padding, dilation, strict=True)))
    torch.manual_seed(sum(lengths))
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((2, 5 * groups, *lengths), (18, 5, *taps), (18,))]
    log = check_function(
        lambda *given: F.conv3d(*given, stride, padding, dilation, groups), *tensors, twice=twice, scale=1.0
    )
    assert log.kernels == ["conv3d"]


@given(triples(1, 5), triples(1, 4), triples(1, 3), triples(0, 1), triples(1, 2), st.sampled_from([1, 2]), st.data())
def test_transposed_convolution(lengths, taps, stride, padding, dilation, groups, data):
    sizes = zip(lengths, stride, padding, taps, dilation, strict=True)
    assume(all((n - 1) * s + (k - 1) * d >= 2 * p for n, s, p, k, d in sizes))
    extra, outputs = tuple(data.draw(st.integers(0, each - 1)) for each in stride), data.draw(st.sampled_from([1, 7]))
    torch.manual_seed(sum(lengths))
    shapes = (2, 10, *lengths), (10, outputs, *taps), (outputs * groups,)
    log = check_function(
        lambda *given: F.conv_transpose3d(*given, stride, padding, extra, groups, dilation),
        *(torch.randn(shape, requires_grad=True) for shape in shapes),
        twice=data.draw(st.booleans()),
        scale=1.0,
    )
    assert log.kernels == ["conv_transpose3d"]


@pytest.mark.parametrize(
    ("pool", "ops"),
    [
        (nn.AdaptiveAvgPool3d(1), "+adaptive_avg_pool3d"),
        (nn.MaxPool3d((1, 2, 2)), "+max_pool3d"),
        (nn.AvgPool3d((2, 6, 1)), "+avg_pool3d"),
        (nn.MaxPool3d(2), " max_pool3d"),
        (nn.MaxPool3d(3, 2, 1), " max_pool3d"),
    ],
)
@pytest.mark.parametrize(
    ("name", "norm"),
    [("batch_norm", nn.BatchNorm3d(8)), ("group_norm", nn.GroupNorm(2, 8)), ("instance_norm", nn.InstanceNorm3d(8))],
)
def test_norms_and_pools_keep_the_kernels_layout(name, norm, pool, ops):
    model = nn.Sequential(nn.Conv3d(3, 8, 3, padding="same"), norm, nn.Tanh(), pool, nn.Conv3d(8, 4, 1))
    log = check_pass(
        *accelerated_and_exact(copy.deepcopy(model)), torch.randn(2, 3, 4, 6, 6), f"conv3d {name}+tanh{ops} conv3d"
    )
    assert log.copies <= 2  # the result, and the input's gradient


@given(
    triples(3, 7),
    triples(1, 3),
    triples(1, 3),
    st.booleans(),
    st.sampled_from(["max", "padded", "unpadded"]),
    st.data(),
)
def test_pools_with_any_window(lengths, size, stride, ceil_mode, kind, data):
    padding = tuple(data.draw(st.integers(0, each // 2)) for each in size)

    def pool(x):
        if kind == "max":
            return F.max_pool3d(x, size, stride, padding, ceil_mode=ceil_mode)
        return F.avg_pool3d(x, size, stride, padding, ceil_mode, kind == "padded")

    ties = torch.randint(4, (2, 11, *lengths)).float().requires_grad_()
    assert len(check_function(pool, ties, twice=data.draw(st.booleans())).kernels) == 1


def test_gradients_in_a_batch():
    plain = nn.Sequential(nn.Conv3d(3, 8, 3, padding=1), nn.MaxPool3d(2), nn.Upsample(scale_factor=2))
    x, upstream = torch.randn(2, 3, 4, 6, 6, requires_grad=True), torch.randn(3, 2, 8, 4, 6, 6)
    models = accelerated_and_exact(plain)
    found = torch.autograd.grad(models[0](x), x, upstream, is_grads_batched=True)[0]
    assert_close(found, torch.autograd.grad(models[1](x.double()), x, upstream.double(), is_grads_batched=True)[0])
