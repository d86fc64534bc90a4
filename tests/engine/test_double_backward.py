"""`torch.autograd.grad` in the middle of a step. The tables of the other calls take each one's second derivative."""

import copy

import pytest
import torch
from compare import assert_close, logged
from expressions import check_changing, check_like_pytorch, check_smooth, table
from torch import nn

import fulltilt as ft


@table("""
    grad(x.sin().sum(), x) | grad(x.sin() * v, (x, v), y, create_graph=True)
    y = x.exp(); grad((y * y).sum(), (x, y), create_graph=True)
    grad((x.sin().sum(), x * y), [x], [None, z], create_graph=True) | grad(x.sum(), x, create_graph=True)[0] * y
    g = grad(x.tanh().sum(), x, create_graph=True)[0]; g = grad(g.sum(), x, create_graph=True)[0]; g * 1
    grad((x.mT * 2).square().sum(), x, create_graph=True)[0].view(a, -1).norm(dim=1)
    y = x[..., :1]; grad((y.sin() * x).sum(), y, create_graph=True)[0] * 1
    y = (x * U + z * (1 - U)).requires_grad_(); grad((y @ w.T).tanh().sum(), y, create_graph=True)[0].square().sum()
    y = (X * 2).requires_grad_(); grad((y * v).sin().sum(), y, create_graph=True)[0] * 1
    grad(F.dropout(x, 0.0).relu().square().sum(), (x, x), create_graph=True)[1] * 1
""")
def test_on_a_plan(line):
    check_smooth(line)


@table("""
    grad(x * 2, x) | grad((x * 2).sum(), y) | grad((x * 2).sum(), (x, y), allow_unused=True) | grad(x * 2, x, v)
    grad((x * 2).sum(), (x, y), materialize_grads=True)[0] | grad((x * 2).sum(), Y) | grad((X * 2).sum(), y)
    grad((x * 2).detach().sum(), x) | grad((x * 2, y * 2), x, z) | grad(v.sin(), v, W, is_grads_batched=True)
    y = x.erfc(); grad((y * x).sum(), x, create_graph=True)
    y = x.erfc(); grad((y * x).sum(), (x, y), create_graph=True)
    y = x * 2; y.register_hook(torch.neg); grad(y.sin().sum(), x, retain_graph=True)
    y = x.erfc(); y.register_hook(torch.neg); grad(y.sin().sum(), y, retain_graph=True)
    y = x * 2; y.retain_grad(); grad(y.sin().sum(), x, retain_graph=True), y.grad
    torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(w * 2)
    torch.autograd.functional.hessian(lambda row: row.clamp(-1, 1).norm() * row.max(), V * 2, vectorize=True)
""")
def test_refused_or_unusual(line):
    check_like_pytorch(line)


@table("(grad((x @ w.T * t).tanh().sum(), x, create_graph=True)[0].norm(dim=-1) - 1).square().mean()")
def test_changing_sizes_and_numbers(line):
    check_changing(line)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.SiLU, nn.Softplus])
def test_a_physics_informed_step_is_one_plan(activation):
    def step(model, points):
        u = model(points := points.clone().requires_grad_())
        (slopes,) = torch.autograd.grad(u, points, torch.ones_like(u), create_graph=True)
        (curvatures,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
        (slopes[:, 1] + u[:, 0] * slopes[:, 0] - 0.1 * curvatures[:, 0]).square().mean().backward()

    model = nn.Sequential(nn.Linear(2, 20), activation(), nn.Linear(20, 20), activation(), nn.Linear(20, 1))
    exact, points = copy.deepcopy(model).double(), torch.randn(50, 2)
    with logged() as log:
        ft.accelerate(step)(model, points)
    step(exact, points.double())
    assert log.flushes == 1
    for parameter, twin in zip(model.parameters(), exact.parameters(), strict=True):
        assert_close(parameter.grad, twin.grad, 1e-4)
