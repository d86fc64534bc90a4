"""The engine steps aside for the kinds of call on which it would lose, and only for those."""

import random

import pytest
import torch
import torch.nn.functional as F
from compare import Call
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulltilt as ft

pytestmark = pytest.mark.paced


class Spy(nn.Module):
    """Notes for each call whether a mode was listening."""

    def __init__(self):
        super().__init__()
        self.on_engine = []

    def forward(self, x):
        self.on_engine.append(torch.overrides.has_torch_function([x]))
        return x


def mlp(width=16):
    return nn.Sequential(
        nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3), Spy()
    )


def on_engine_at_last(model, x, calls=5):
    for _ in range(calls):
        model(x)
    return model[-1].on_engine[-1]


def test_another_type_is_left_to_pytorch():
    model = ft.accelerate(mlp().double())
    assert not on_engine_at_last(model, torch.randn(32, 16, dtype=torch.float64))
    assert on_engine_at_last(model.float(), torch.randn(32, 16))


def test_a_single_small_input_costs_a_batch_nothing():
    model = ft.accelerate(mlp(256))
    with torch.no_grad():
        assert not on_engine_at_last(model, torch.randn(1, 256))
        assert on_engine_at_last(model, torch.randn(2048, 256))
    assert on_engine_at_last(model, torch.randn(32, 256))


def test_a_slow_start_does_not_cost_the_rest_its_kernels():
    network = mlp()
    update = ft.accelerate(lambda x, is_ready: network(x) if is_ready else network[-1](x.long()))
    for is_ready in [False] * 10 + [True] * 40:
        update(torch.randn(32, 16), is_ready)
    assert network[-1].on_engine[9::40] == [False, True]


class Wandering(nn.Module):
    """No two of its steps make the same calls."""

    def __init__(self):
        super().__init__()
        self.layers, self.head, self.spy = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), nn.Linear(4, 3), Spy()

    def forward(self, x):
        for _ in range(8):
            x = random.choice([torch.tanh, torch.sin, F.gelu])(random.choice(self.layers)(x))
        return self.spy(self.head(F.dropout(x, 0.1, self.training)))


def test_a_model_that_never_repeats_itself_is_left_to_pytorch_and_resumes_exactly(tmp_path):
    data = torch.randn(40, 4), torch.randint(3, (40,))

    def train(out, *epochs):
        for count in epochs:
            torch.manual_seed(0)
            ft.fit(
                model := Wandering(), data, epochs=count, batch_size=8, scheduler=None, out=tmp_path / out, resume=True
            )
        return model

    unbroken = train("unbroken", 9)
    assert sum(unbroken.spy.on_engine) in range(10, 40)
    assert not any(unbroken.spy.on_engine[-5:])
    assert all(map(torch.equal, unbroken.parameters(), train("resumed", 2, 8, 9).parameters()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_runs_of_a_checkpoint_make_the_same_choice(reentrant):
    model = ft.accelerate(Call(F.dropout))
    for _ in range(5):
        x = torch.ones(100, requires_grad=True)
        with torch.no_grad():
            model(x)
        (output := checkpoint(model, x, use_reentrant=reentrant)).sum().backward()
        assert torch.equal(x.grad, output)
