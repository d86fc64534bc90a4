"""The native update against torch.optim's own, in float64."""

import copy
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from compare import assert_close
from torch import nn, optim

from fulltilt.engine.update import update

pytestmark = pytest.mark.usefixtures("each_instruction_set")

OPTIMIZERS = [
    optim.Adam,
    partial(optim.Adam, betas=(0.5, 0.9), eps=1e-3, weight_decay=0.1, amsgrad=True),
    partial(optim.Adam, maximize=True, fused=True),
    partial(optim.Adam, weight_decay=0.1, decoupled_weight_decay=True, foreach=True),
    partial(optim.AdamW, weight_decay=0.2),
    optim.SGD,
    partial(optim.SGD, momentum=0.9, dampening=0.2, weight_decay=0.1),
    partial(optim.SGD, momentum=0.8, nesterov=True, maximize=True),
]


def parameters():
    tensors = [torch.randn(shape) for shape in [(), (1,), (37,), (300, 211), (0,), (5, 3, 2, 2)]]
    return [nn.Parameter(t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t) for t in tensors]


def give_gradients(ours, twins, skip=None):
    for index, (parameter, twin) in enumerate(zip(ours, twins, strict=True)):
        parameter.grad = None if index == skip else torch.randn_like(parameter)
        twin.grad = None if index == skip else parameter.grad.to(twin.dtype, copy=True)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_groups_schedulers_and_state_behave_as_in_pytorch(make):
    ours = parameters()
    twins = [nn.Parameter(parameter.detach().double()) for parameter in ours]
    optimizer, exact = (make([{"params": p[:3]}, {"params": p[3:], "lr": 0.03}], lr=0.1) for p in (ours, twins))
    schedules = [optim.lr_scheduler.ExponentialLR(each, 0.8) for each in (optimizer, exact)]
    versions = []
    for step in range(8):
        give_gradients(ours, twins, skip=2 if step == 3 else None)
        if step == 5:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        with torch.profiler.profile() if step == 7 else warnings.catch_warnings(action="error") as profile:
            update(optimizer)
            schedules[0].step()
        exact.step()
        schedules[1].step()
        versions.append(ours[3]._version)
    assert not [event for event in profile.events() if "Optimizer.step" in event.name]
    assert versions == sorted(set(versions))
    for parameter, twin in zip(ours, twins, strict=True):
        assert optimizer.state[parameter].keys() == exact.state[twin].keys()
        if parameter.numel():
            assert_close(parameter, twin)
            for name, value in exact.state[twin].items():
                assert_close(optimizer.state[parameter][name], value)


@pytest.mark.parametrize("make", [optim.SGD, optim.Adam, optim.AdamW])
def test_a_weight_of_minus_infinity_stays_so(make):
    mask = nn.Parameter(torch.tensor([0, float("-inf")]))
    optimizer, mask.grad = make([mask], lr=0.1), torch.zeros(2)
    for _ in range(3):
        update(optimizer)
    assert mask.tolist() == [0, float("-inf")]


class Halving(optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["lr"] /= 2
        super().step()


@pytest.mark.parametrize("make", [optim.RMSprop, Halving, optim.Adam])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_other_optimizers_and_types_step_themselves(make, dtype):
    ours = [nn.Parameter(torch.randn(50, dtype=dtype))]
    twins = copy.deepcopy(ours)
    optimizer, plain = make(ours, lr=0.1), make(twins, lr=0.1)
    for _ in range(3):
        give_gradients(ours, twins)
        update(optimizer)
        plain.step()
    torch.testing.assert_close(ours[0], twins[0])


def test_step_hooks_and_a_replaced_step_are_called():
    weights = parameters()
    give_gradients(weights, copy.deepcopy(weights))
    optimizer, hook = optim.SGD(weights, 0.1), mock.Mock()
    with optimizer.register_step_post_hook(hook):
        update(optimizer)
    optimizer.step = hook
    update(optimizer)
    optim.lr_scheduler.StepLR(optimizer := optim.SGD(weights, 0.1), 1)
    optimizer.step = partial(hook, optimizer.step)
    update(optimizer)
    assert hook.call_count == 3


def test_state_that_decays_never_becomes_denormal():
    weight = nn.Parameter(torch.ones(100))
    optimizer = optim.Adam([weight], betas=(0.5, 0.5))
    weight.grad = torch.full((100,), 1e-15)
    for _ in range(120):
        update(optimizer)
        weight.grad.zero_()
        for name in ("exp_avg", "exp_avg_sq"):
            value = float(optimizer.state[weight][name][0])
            assert value == 0 or value >= torch.finfo(torch.float32).tiny
    assert torch.tensor(1e-38) * 0.01 > 0  # and the caller's own arithmetic is as it was
