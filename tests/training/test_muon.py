import copy

import pytest
import torch
from torch import nn

from fulltilt.training.muon import Muon

SHAPES = [(48, 24, 3, 3), (17, 5, 3), (40, 1, 3, 3), (1, 7, 1, 1)]


def by_singular_values(matrix):
    """The iteration acts on each singular value alone."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm()
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_its_steps_match_float64(layout):
    drawn = map(torch.randn, SHAPES)
    weights = [nn.Parameter(each.to(memory_format=layout) if each.dim() == 4 else each) for each in drawn]
    exact, means = [each.detach().double() for each in weights], [0] * len(weights)
    optimizer = Muon(weights, lr=0.1, momentum=0.6)
    for step in range(4):
        optimizer.param_groups[0]["lr"] = rate = 0.1 / (step + 1)
        for place, weight in enumerate(weights):
            weight.grad = torch.randn_like(weight) * 10.0 ** (-2 * step)
            means[place] = 0.6 * means[place] + weight.grad.double()
            update = by_singular_values((weight.grad.double() + 0.6 * means[place]).flatten(1)).reshape(weight.shape)
            exact[place] = exact[place] * len(weight) ** 0.5 / exact[place].norm() - rate * update
        optimizer.step()
    for weight, expected in zip(weights, exact, strict=True):
        torch.testing.assert_close(weight.detach().double(), expected, rtol=0, atol=2e-5)


def test_a_zero_or_missing_gradient_moves_nothing():
    zero, missing = (nn.Parameter(torch.eye(4)[..., None]) for _ in range(2))
    zero.grad = torch.zeros_like(zero)
    Muon([zero, missing], lr=1, momentum=0.6).step()
    assert torch.equal(zero, missing)


@pytest.mark.paced
def test_a_resumed_optimizer_gives_the_same_bits_even_for_a_tiny_filter():
    def step(weight, optimizer, number):
        weight.grad = torch.randn(weight.shape, generator=torch.manual_seed(number))
        optimizer.step()

    optimizer = Muon([weight := nn.Parameter(torch.randn(5, 3, 3))], lr=0.1, momentum=0.6)
    for number in range(40):
        step(weight, optimizer, number)
    resumed = Muon([twin := nn.Parameter(weight.detach().clone())], lr=0.1, momentum=0.6)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(weight, optimizer, 40)
    step(twin, resumed, 40)
    assert torch.equal(weight, twin)
