"""Tensors that change, or turn out to be something else, without a word to autograd."""

import copy
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from compare import Call, accelerated_and_exact, assert_close, assert_same_state, logged
from torch import nn

import fulltilt as ft

USES = {
    "linear": lambda x, w: F.linear(x, w),
    "product": lambda x, w: x @ w,
    "transposed product": lambda x, w: x @ w.t(),
    "convolution": lambda x, w: F.conv1d(x[None], w[..., None])[0],
    "scale": lambda x, w: x * w,
    "scale by a view": lambda x, w: x * w[0],
}


@pytest.fixture(params=[12, 320], ids=["small", "large"])
def size(request):
    return request.param


def check_passes(pair, size, run=lambda model, x: model(x)):
    for _ in range(3):
        x, upstream = torch.randn(2, size, size)
        outputs = [run(model, x.to(next(model.parameters()).dtype)) for model in pair]
        assert_close(*outputs, 1e-4)
        for output in outputs:
            output.backward(upstream.to(output.dtype))
        assert_same_state(*pair)


def layers(size):
    return nn.Linear(size, size), nn.Linear(size, size, bias=False)


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("use", USES)
def test_weights_swapped_through_data_and_back(use, is_inside, size):
    """PyTorch's backward pass sees the weights that were swapped in if it saved a view, and otherwise the old ones."""

    def swapped(layer, function):
        exact = layer.weight.data
        layer.weight.data = exact.flip(0) * 2
        result = function()
        layer.weight.data = exact
        return result

    def forward(x, first, second):
        h = first(x)
        return swapped(second, lambda: USES[use](h, second.weight)) if is_inside else USES[use](h, second.weight)

    pair = accelerated_and_exact(Call(forward, *layers(size)))
    check_passes(pair, size, lambda model, x: model(x) if is_inside else swapped(model.layers[1], lambda: model(x)))


@pytest.mark.parametrize("is_made_by_numpy", [False, True])
@pytest.mark.parametrize("is_used_again", [False, True])
@pytest.mark.parametrize("use", USES)
def test_a_write_through_numpy_reaches_only_later_calls(use, is_used_again, is_made_by_numpy, size):
    def forward(x, first, second):
        before = USES[use](first(x), second.weight)
        np.negative(second.array, out=second.array)
        return before + 3 * USES[use](x, second.weight) if is_used_again else before

    pair = accelerated_and_exact(Call(forward, *layers(size)))
    for layer in (model.layers[1] for model in pair):
        layer.array = layer.weight.detach().numpy()
        if is_made_by_numpy:
            layer.weight = nn.Parameter(torch.from_numpy(array := layer.array.copy()))
            layer.array = array
    for x in torch.randn(3, size, size):
        assert_close(pair[0](x), pair[1](x.double()), 1e-4)


def test_a_write_to_more_than_is_worth_copying():
    def forward(x):
        before = torch.from_numpy(array) * x
        array[:] += 1
        return before

    array = np.ones(5_000_000, np.float32)
    assert ft.accelerate(forward)(torch.tensor(2.0)).unique().tolist() == [2]


@pytest.mark.parametrize("origin", ["PyTorch", "a file", "NumPy"])
def test_running_statistics_that_numpy_reads_have_moved(origin, tmp_path):
    norm, means, x = nn.BatchNorm1d(3), np.zeros(3, np.float32), torch.randn(8, 3)
    if origin == "a file":
        torch.save(norm, tmp_path / "norm.pt")
        norm = torch.load(tmp_path / "norm.pt", weights_only=False)
    if origin == "NumPy":
        norm.running_mean = torch.from_numpy(means)
    else:
        means = norm.running_mean.numpy()
    _, seen = ft.accelerate(lambda: (norm(x), means.copy()))()
    assert_close(torch.from_numpy(seen), 0.1 * x.mean(0))


class Counting(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (F.linear, torch.conv1d, torch.cat):
            cls.calls += 1
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("use", ["linear", "convolution", "in a list", "as a keyword"])
def test_a_subclass_beside_a_placeholder_is_asked_as_in_pytorch(use):
    uses = USES | {"in a list": lambda x, w: torch.cat([x, w]), "as a keyword": lambda x, w: F.linear(x, weight=w)}
    weight, x = torch.randn(6, 6).as_subclass(Counting), torch.randn(6, 6)
    plain, results = Call(lambda x, first: uses[use](first(x).relu(), weight), nn.Linear(6, 6)), []
    for model in (ft.accelerate(copy.deepcopy(plain)), plain):
        Counting.calls = 0
        results.append(model(x))
        assert (type(results[-1]), Counting.calls) == (Counting, 1)
    assert_close(*results)


def test_a_large_result_of_our_own_is_watched_only_once_numpy_has_it():
    def forward(x, writes):
        h = x.exp()
        array = h.numpy() if writes else h.data_ptr()
        result = (h * 2).sin()
        if writes:
            array[:] = 0
        return result

    x = torch.zeros(5_000_000)
    for writes, flushes in ((False, 2), (True, 3)):
        with logged() as log:
            assert_close(ft.accelerate(forward)(x, writes), torch.full_like(x, 2).sin())
        assert log.flushes == flushes


def test_a_counter_counts_as_in_pytorch():
    def forward(x, layer):
        before = layer(x) * counter
        assert counter.add_(1) is counter
        other.add_(1).add_(1, alpha=2)
        return before + layer(x) * counter

    model, x = ft.accelerate(Call(forward, layer := nn.Linear(3, 3))), torch.randn(4, 3)
    counter, other = torch.tensor(0), torch.tensor(5)
    for count in range(1, 5):
        with torch.no_grad():
            assert_close(model(x), layer(x) * (2 * count - 1))
        assert (int(counter), counter._version, int(other), other._version) == (count, count, 5 + 3 * count, 2 * count)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is mapped")
def test_weights_that_safetensors_has_mapped_are_not_copied(tmp_path):
    model = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(5)))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "weights")
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    with logged() as log:
        ft.accelerate(model)(torch.ones(8, 1500))
    assert log.flushes == 1
