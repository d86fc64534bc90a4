import random
import re
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compare import Call
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulltilt as ft
from fulltilt.engine import entry, profiler, trials
from fulltilt.engine.lazy import observing


def rows(model, x):
    """Each row's layer and what it does, with its output, its count and what runs it."""
    headings, *table = ft.explain(model, x).partition("\n\n")[0].splitlines()[2:]
    starts = [match.start() for match in re.finditer(r"[A-Z]", headings)]
    cells = [[line[start:end].strip() for start, end in pairwise([*starts, None])] for line in table]
    return {(layer, does): (output, int(count), runner) for layer, does, output, count, _, runner in cells}


class Bessel(nn.Module):
    """It has no kernel."""

    def forward(self, x):
        return torch.i0(x)


@pytest.fixture
def model():
    layers = [nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(), Bessel()]
    return nn.Sequential(*layers, nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 36, 2))


@pytest.fixture
def x():
    return torch.randn(8, 64, 16, 16)


def test_each_layer_has_its_kernel_or_a_reason(model, x):
    table = rows(model, x)
    assert table["0", "conv2d"] == ("8x64x16x16", 1, "Winograd F(4x4, 3x3) convolution")
    assert table["1, 2, 3", "batch_norm + relu + max_pool2d"] == ("8x64x8x8", 1, "one fused pass")
    assert table["5", "i0"][-1] == "PyTorch: no kernel for it"
    assert table["8", "linear"][-1] == "matrix product"


def test_a_small_model_is_on_the_kernels_too():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2), Call(lambda x: (x * 2 + 1).exp().softmax(1)))
    table = rows(model, torch.randn(5, 3))
    assert not [runner for *_, runner in table.values() if "PyTorch" in runner]
    assert " + ".join(does for _, does in table).startswith("linear + tanh + linear + mul + add + exp + softmax")


def generators():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


@pytest.mark.parametrize("enabled", [False, True])
def test_it_changes_nothing(model, x, enabled):
    model.append(Call(lambda x: x * random.random() * np.random.rand()))
    kind = type(ft.accelerate(model, enabled=enabled))
    pending = model(x).sum()
    state = {name: value.clone() for name, value in model.state_dict().items()}
    before = generators()
    ft.explain(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert generators() == before
    assert type(model) is kind
    assert all(parameter.grad is None for parameter in model.parameters())
    pending.backward()


def test_it_says_what_keeps_a_whole_model_off_the_kernels(model, x):
    with torch.autocast("cpu"):
        assert ft.explain(model, x) == "PyTorch runs the whole model: autocast is on."
    assert rows(model.double(), x.double())["0", "conv2d"][-1] == "PyTorch: float64, not float32"


def test_it_follows_the_live_model(model, x):
    kept = []
    with ft.accelerate(model)[1].register_forward_hook(lambda module, inputs, output: kept.append(output)):
        assert ("1", "batch_norm") in rows(model, x)
    assert ("1", "batch_norm") not in rows(model, x)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return 2 * ctx.saved_tensors[0] * upstream


def test_no_computation_is_left_out():
    scripted = torch.jit.CompilationUnit("def swish(x):\n    return x * torch.sigmoid(x)\n").swish

    def forward(x, gru, attention):
        h = gru(x)[0]
        h = attention(h, h, h)[0].sort()[0]
        h[0] = 1
        return F.scaled_dot_product_attention(scripted(h), Square.apply(h), torch.vmap(torch.cos)(h).double().float())

    table = rows(Call(forward, nn.GRU(3, 4), nn.MultiheadAttention(4, 2)), torch.randn(5, 2, 3))
    own = ["sort", "__setitem__", "swish", "mul", "SquareBackward", "cos", "scaled_dot_product_attention"]
    assert set(table) >= {("layers.0", "gru"), ("layers.1", "bmm + softmax + bmm")}
    assert {does for _, does in table} >= {*own}
    assert table["(model)", "mul"][-1] == "PyTorch: inside an autograd.Function"
    assert table["(model)", "double"][-1] == "PyTorch: no kernel for it"


class Wrapper(nn.Module):
    """Reaches its layers as PEFT's models do."""

    def __init__(self, base_model):
        super().__init__()
        self.base_model = base_model

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "base_model" else getattr(self.base_model, name)

    def forward(self, x):
        return self.blocks(x)


def test_equal_layers_keep_their_own_names(x):
    table = rows(nn.Sequential(nn.Conv2d(64, 64, 1), Bessel(), nn.Conv2d(64, 64, 1), Bessel()), x)
    assert table["0", "conv2d"][1] == table["2", "conv2d"][1] == 1


def test_repeated_blocks_are_listed_once_under_their_own_names(x):
    base = nn.Module()
    blocks = [nn.Sequential(nn.Conv2d(64, 64, 1), Bessel()) for _ in range(12)]
    base.blocks = nn.Sequential(*blocks, nn.Sequential(nn.Conv2d(64, 8, 1)))
    table = rows(Wrapper(base), x)
    assert table["base_model.blocks.0.0", "conv2d"][:2] == ("8x64x16x16", 12)
    assert table["base_model.blocks.0.1", "i0"][1] == 12
    assert table["base_model.blocks.12.0", "conv2d"][:2] == ("8x8x16x16", 1)
    assert len(table) == 4  # with the copy to PyTorch's layout


@pytest.fixture
def spend(monkeypatch):
    """Moves a clock that otherwise stands still. On it, a plan takes 100 seconds to make and 3 to run."""
    clock, assemble = SimpleNamespace(now=0.0), observing.assemble

    def spend(seconds):
        clock.now += seconds

    def assemble_slowly(*arguments):
        spend(100)
        plan = assemble(*arguments)
        return SimpleNamespace(run=lambda *given: spend(3) or plan.run(*given))

    for module in (profiler, trials, observing):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(observing, "assemble", assemble_slowly)
    return spend


def test_the_verdict_weighs_both_passes_of_a_replay(x, spend):
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, upstream: spend(3) or upstream)

    def forward(x, conv):
        spend(50 if observing.observer.get() else 1)
        return Slow.apply(conv(x))

    verdict, largest = ft.explain(Call(forward, nn.Conv2d(64, 64, 3)), x).splitlines()[-2:]
    assert verdict == "Verdict: 60% of the step's time is on the kernels (10,000.0 ms, forward and backward)."
    assert largest.startswith(
        "The largest parts that are not: SlowBackward (it is an autograd.Function) 30%, Python between the calls 10%"
    )


@pytest.mark.parametrize("accelerated", ["nothing", "the model", "a layer", "a function"])
def test_it_opens_with_the_ratio_to_plain_pytorch(x, spend, accelerated):
    runs = []

    def body(x, conv):
        runs.append(is_plain := not torch.overrides.has_torch_function((x,)))
        spend(15 * is_plain)
        return conv(x)

    inner = Call(ft.accelerate(body, enabled=accelerated == "a function"), nn.Conv2d(64, 64, 3))
    model = nn.Sequential(ft.accelerate(inner, enabled=accelerated == "a layer"))
    first_line = ft.explain(ft.accelerate(model, enabled=accelerated == "the model"), x).splitlines()[0]
    assert first_line == "Speed: 2.50x that of plain PyTorch (6,000.0 ms against 15,000.0 ms, forward and backward)."
    assert runs == [True, False, True, False, False, False]  # no more than that, for a model as slow as this


@pytest.mark.paced
def test_it_says_when_the_engine_would_step_aside(model, x):
    assert "steps aside" not in ft.explain(model, x)
    tiny = ft.accelerate(nn.Linear(3, 4))
    with torch.no_grad():
        text = ft.explain(tiny, torch.randn(1, 3))
    assert "forward only). The engine steps aside" in text.splitlines()[0]
    assert "matrix product" in text
    assert entry.runners[id(tiny)].accounts == {}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(model, x, reentrant):
    text = ft.explain(Call(lambda x, body: checkpoint(body[1:], body[0](x), use_reentrant=reentrant), model), x)
    assert "Winograd" in text
    assert ("forward only" in text) == reentrant
