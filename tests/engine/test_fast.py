"""`precision="fast"`. The integer kernels are forced on, so that they are tested also where they would not gain."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compare import Call, fast_errors, relative_error, run_fast, timings_where
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulltilt as ft
from fulltilt import _native
from fulltilt.engine import arithmetic, extension, timings
from fulltilt.errors import InputError

PRODUCT, LAYER = 5e-4, 3e-3
FLOAT32 = 2e-6  # an error above this shows that the integers were used

WITH_INTEGERS = [kernels for kernels in _native.usable_kernels() if kernels.has_integers()]
pytestmark = pytest.mark.usefixtures("any_size", "any_size_is_timed")


@pytest.fixture(autouse=True, scope="module", params=WITH_INTEGERS, ids=lambda kernels: kernels.name)
def _integers(request):
    extension.load()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "kernels", request.param)
        with timings.adopting(timings_where("integers")):
            yield


SIZES = st.sampled_from([5, 17, 48, 101, 390, 1100])
VALUES = {
    "normal": torch.randn,
    "positive": torch.rand,
    "sparse": lambda *shape: torch.randn(shape).relu(),
    "heavy tails": lambda *shape: torch.randn(shape) ** 5,
    "outlying features": lambda *shape: torch.randn(shape) * (1 + 100 * (torch.rand(shape[-1]) < 0.02)),
}


@settings(max_examples=60)
@given(SIZES, SIZES, SIZES, st.sampled_from(sorted(VALUES)), st.integers(0, 1000))
def test_linear_layers(rows, inputs, outputs, values, seed):
    torch.manual_seed(seed)
    found = fast_errors(F.linear, VALUES[values](rows, inputs), torch.randn(outputs, inputs))
    assert min(found) > FLOAT32
    assert max(found) < PRODUCT


@settings(max_examples=60)
@given(st.sampled_from([3, 24, 70, 130]), st.sampled_from([9, 64]), st.sampled_from([1, 3, 4, 5, 7]), st.data())
def test_convolutions(inputs, outputs, taps, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    stride, dims = data.draw(st.sampled_from([1, 1, 2])), data.draw(st.sampled_from([1, 2]))
    x = VALUES[data.draw(st.sampled_from(["normal", "sparse"]))](3, inputs, *[[200], [19, 22]][dims - 1])
    convolve = (F.conv1d, F.conv2d)[dims - 1]
    weight = torch.randn(outputs, inputs, *[taps] * dims)
    assert max(fast_errors(lambda *given: convolve(*given, None, stride, taps // 2), x, weight)) < LAYER


@pytest.mark.parametrize(
    ("shape", "taps"), [((5, 290, 18, 17), (3, 3)), ((5, 290, 18, 17), (5, 5)), ((5, 290, 1, 230), (1, 8))]
)
def test_winograd_over_several_blocks_of_channels_and_tiles(shape, taps):
    x, weight = VALUES["sparse"](*shape), torch.randn(270, 290, *taps)
    found = fast_errors(lambda *given: F.conv2d(*given, padding=(taps[0] // 2, taps[1] // 2)), x, weight)
    assert min(found) > 20 * FLOAT32  # Winograd's own rounding in floats is less
    assert max(found) < LAYER


@pytest.mark.parametrize(
    ("length", "depth", "causal"), [(7, 5, False), (100, 64, True), (301, 40, True), (301, 72, False)]
)
def test_attention(length, depth, causal):
    found = fast_errors(
        lambda *given: F.scaled_dot_product_attention(*given, is_causal=causal),
        *2 * torch.randn(3, 2, 3, length, depth),
    )
    assert min(found) > FLOAT32
    assert max(found) < LAYER


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    layers = kind(37, 70, 2, bidirectional=True)
    names = [name for name, _ in layers.named_parameters()]

    def run(x, *weights):
        layers.to(x.dtype)
        return torch.func.functional_call(layers, dict(zip(names, weights, strict=True)), x)[0]

    found = fast_errors(run, torch.randn(30, 9, 37), *layers.parameters())
    assert min(found) > FLOAT32
    assert max(found) < LAYER


@pytest.mark.parametrize("depth", [1, 2, 3, 64, 1024, 3000])
def test_the_worst_case_does_not_overflow(depth):
    """Rows that equal the columns give the largest sums there can be."""
    for x in (torch.ones(8, depth), -torch.eye(8, depth) - 1e-3, torch.rand(1, depth).expand(8, depth).contiguous()):
        assert relative_error(run_fast(F.linear, x, x), x.double() @ x.double().T) < PRODUCT


@pytest.mark.parametrize("exponents", [range(-20, 8), range(-30, 31)])
def test_each_sample_keeps_its_own_accuracy_whatever_its_size(exponents):
    x, weight = torch.randn(len(exponents), 200) * 10.0 ** torch.tensor(exponents)[:, None], torch.randn(90, 200)
    assert relative_error(run_fast(F.linear, x, weight), x.double() @ weight.double().T, dim=1) < PRODUCT
    assert relative_error(run_fast(F.linear, weight, x), weight.double() @ x.double().T, dim=0) < PRODUCT


def test_zeros_stay_exact():
    x, weight = torch.randn(60, 50), torch.randn(40, 50, requires_grad=True)
    x[3], x[:, 7] = 0, 0
    output = run_fast(F.linear, x, weight)
    output.backward(torch.randn(60, 40))
    assert not output[3].any()
    assert not weight.grad[:, 7].any()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("poisoned", range(3))
@pytest.mark.parametrize("place", [0, 1234, -1])
def test_nan_and_infinity_show_where_they_do_in_floats(poison, poisoned, place):
    x, weight, upstream = tensors = torch.randn(70, 51), torch.randn(45, 51), torch.randn(70, 45)
    tensors[poisoned].view(-1)[place] = poison
    inputs = x.requires_grad_(), weight.requires_grad_()
    results = [(y, *torch.autograd.grad(y, inputs, upstream)) for y in (run_fast(F.linear, *inputs), F.linear(*inputs))]
    torch.testing.assert_close(*results, rtol=0, atol=0.01, equal_nan=True)


def test_a_nan_among_zeros_shows():
    x = torch.zeros(20, 40)
    x[3, 5] = math.nan
    assert torch.equal(run_fast(F.linear, x, torch.randn(30, 40)).isnan().all(1), torch.arange(20) == 3)


def network():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 10))


def test_a_model_stays_fast_through_copies_and_a_second_call():
    model, x = ft.accelerate(network()), torch.randn(50, 64)
    in_floats = model(x)
    assert "integers" not in ft.explain(model, x)
    in_integers = ft.accelerate(model, precision="fast")(x)
    assert FLOAT32 < relative_error(in_integers, in_floats) < LAYER
    assert "matrix product in 16-bit integers" in ft.explain(model, x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), ft.accelerate(model)):
        assert torch.equal(twin(x), in_integers)


def test_only_the_fast_part_of_a_model_is_fast():
    model = ft.accelerate(
        nn.Sequential(nn.Linear(64, 64), ft.accelerate(nn.Linear(64, 64), precision="fast"), network())
    )
    rows = ft.explain(model, torch.randn(50, 64)).splitlines()
    assert [row.split()[0] for row in rows if "integers" in row] == ["1"]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_recomputes_in_the_same_arithmetic(use_reentrant):
    layers, x = network(), torch.randn(50, 64, requires_grad=True)
    gradients = []
    for call in (lambda x, layers: layers(x), lambda x, layers: checkpoint(layers, x, use_reentrant=use_reentrant)):
        ft.accelerate(Call(call, layers), precision="fast")(x).square().sum().backward()
        gradients.append(x.grad)
        x.grad = None
    assert torch.equal(*gradients)


def test_a_step_and_fit_follow_float32_closely():
    x, y = torch.randn(64, 64), torch.randint(10, (64,))
    start, weights = network(), {}
    for precision in ("float32", "fast"):
        stepped, fitted = copy.deepcopy(start), copy.deepcopy(start)
        ft.TrainStep(stepped, F.cross_entropy, torch.optim.SGD(stepped.parameters(), 0.1), precision=precision)(x, y)
        ft.fit(
            fitted,
            (x, y),
            epochs=1,
            batch_size=64,
            optimizer=lambda p: torch.optim.SGD(p, 0.1),
            precision=precision,
            device="cpu",
        )
        weights[precision] = [model[0].weight - start[0].weight for model in (stepped, fitted)]
    assert all(10 * FLOAT32 < relative_error(*pair) < LAYER for pair in zip(*weights.values(), strict=True))
    assert not arithmetic.is_fast.get()


def test_a_processor_that_gains_little_keeps_floats():
    with timings.adopting(timings_where("integers", 0.95)):
        assert max(fast_errors(F.linear, torch.randn(300, 400), torch.randn(500, 400))) < FLOAT32


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(3, 50, 130), (140, 130), (140,)]),
        (lambda x, weight: x @ weight, [(150, 130), (130, 140)]),
        (lambda *given: F.gelu(F.linear(*given)), [(150, 130), (140, 130), (140,)]),
        (lambda *given: F.conv2d(*given).tanh(), [(3, 130, 7, 8), (140, 130, 1, 1), (140,)]),
        (F.conv_transpose1d, [(3, 130, 50), (130, 140, 1), (140,)]),
    ],
)
def test_a_bfloat16_unit_gets_all_three_products(function, shapes):
    """Without the hardware, PyTorch imitates it."""
    with timings.adopting(timings_where(torch.bfloat16, 1e-6)):
        found = fast_errors(function, *(0.1 * torch.randn(shape) for shape in shapes))
    assert min(found[:3]) > 1e-3
    assert max(found) < 6e-3


def test_accelerate_refuses_mixed_precision():
    with pytest.raises(InputError, match="Choose float32 or fast"):
        ft.accelerate(network(), precision="bfloat16")


def test_the_manuals_example(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "fast-precision.md").read_text(encoding="utf-8")
    exec(manual.split("```python")[1].split("```")[0], {})
    assert capsys.readouterr().out.count("in 16-bit integers") == 2
