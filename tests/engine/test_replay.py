"""Whatever changes after many equal steps, a replay gives PyTorch's values."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from compare import assert_close
from torch import nn

import fulltilt as ft
from fulltilt.engine.lazy import recording, trace


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)
        self.middle, self.other, self.head = nn.Linear(20, 9), nn.Linear(20, 9), nn.Linear(9, 3)
        self.scale, self.takes_other, self.keeps, self.kept, self.limit, self.detour = (
            0.5,
            False,
            False,
            None,
            1e9,
            False,
        )

    def forward(self, x):
        h = self.norm(self.conv(x)).tanh().flatten(1)
        h = (self.other if self.takes_other else self.middle)(h) * self.scale
        if self.keeps:
            self.kept = h
        if h.abs().mean() > self.limit:  # Python reads a value in mid-step
            h = h / len(x)
        if self.detour:
            with ThreadPoolExecutor(1) as thread:
                h = thread.submit(torch.sin, h).result()
        return self.head(F.silu(h))


def loss_of(scores, y):
    return F.cross_entropy(scores, y) + 0.1 * scores.square().mean()


def own_loop(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = loss_of(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


WAYS = {
    "TrainStep": lambda model, optimizer: ft.TrainStep(model, loss_of, optimizer),
    "model": lambda model, optimizer: own_loop(ft.accelerate(model), optimizer),
    "function": lambda model, optimizer: ft.accelerate(own_loop(model, optimizer)),
}
OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
    lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-2),  # so that rounding noise is not scaled up to a step
]


def replace_a_weight(run, draw):
    old, group = run.model.head.weight, run.optimizer.param_groups[0]
    run.model.head.weight = nn.Parameter(old.detach().flip(0))
    group["params"] = [run.model.head.weight if each is old else each for each in group["params"]]


def change_the_state(run, draw):
    state = copy.deepcopy(run.optimizer.state_dict())
    for each in state["state"].values():
        each.get("exp_avg", each.get("momentum_buffer")).mul_(draw)
    run.optimizer.load_state_dict(state)


def toggle(name):
    return lambda run, draw: setattr(run.model, name, not getattr(run.model, name))


def set_data(weight, change):
    weight.data = change(weight.data)


CHANGES = {
    "a number": lambda run, draw: setattr(run.model, "scale", draw),
    "a number to one": lambda run, draw: setattr(run.model, "scale", 1),
    "a branch": toggle("takes_other"),
    "a branch on a value": lambda run, draw: setattr(run.model, "limit", -run.model.limit),
    "the mode": lambda run, draw: run.model.train(not run.model.training),
    "a shape": lambda run, draw: setattr(run, "batch", 1 + int(20 * draw)),
    "a batch of one": lambda run, draw: setattr(run, "batch", 1),
    "the input's strides": lambda run, draw: setattr(run, "is_transposed", not run.is_transposed),
    "a weight's strides": lambda run, draw: set_data(run.model.middle.weight, lambda data: data.t().contiguous().t()),
    "a module's hook": lambda run, draw: run.model.middle.register_forward_hook(lambda _, __, output: output + draw),
    "a backward hook": lambda run, draw: run.model.head.register_full_backward_hook(lambda _, g, __: (g[0] * draw,)),
    "a weight's hook": lambda run, draw: run.model.head.bias.register_hook(lambda gradient: gradient * draw),
    "an accumulator's hook": lambda run, draw: run.held.extend(
        [
            node := torch.autograd.graph.get_gradient_edge(run.model.norm.bias).node,
            node.register_prehook(lambda g: (-g[0],)),
        ]
    ),
    "a frozen weight": lambda run, draw: run.model.conv.weight.requires_grad_(not run.model.conv.weight.requires_grad),
    "a replaced weight": replace_a_weight,
    "a weight's memory": lambda run, draw: set_data(run.model.conv.weight, lambda data: data * draw),
    "a weight through NumPy": lambda run, draw: run.model.middle.bias.detach().numpy().fill(draw),
    "the rate": lambda run, draw: run.optimizer.param_groups[0].update(lr=0.05 * draw),
    "the decay": lambda run, draw: run.optimizer.param_groups[0].update(weight_decay=draw, maximize=draw < 0.3),
    "the optimizer's state": change_the_state,
    "the state to nothing": lambda run, draw: run.optimizer.state.clear(),
    "a result that is kept": toggle("keeps"),
    "a result for another thread": toggle("detour"),
    "the step to another thread": lambda run, draw: setattr(run, "is_elsewhere", not run.is_elsewhere),
}


def take_step(run, x, y):
    x = x.to(run.model.head.bias.dtype)
    x = x.transpose(1, 2).contiguous().transpose(1, 2) if run.is_transposed else x
    if not run.is_elsewhere:
        return run.step(x, y)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run.step, x, y).result()


def check_changes(way, make_optimizer, changes, draws):
    net, runs = Net(), []
    for model, prepare in ((copy.deepcopy(net).double(), own_loop), (net, WAYS[way])):
        optimizer = make_optimizer(model.parameters())
        settings = {"batch": 6, "is_transposed": False, "is_elsewhere": False, "held": []}
        runs.append(SimpleNamespace(model=model, optimizer=optimizer, step=prepare(model, optimizer), **settings))
    exact, ours = runs
    for count, name in [(8, None), *((3, name) for name in changes)]:
        draw = draws.uniform(0.1, 0.9)
        for run in runs if name else ():
            CHANGES[name](run, draw)
        for _ in range(count):
            x, y = torch.randn(exact.batch, 2, 7), torch.randint(3, (exact.batch,))
            assert_close(take_step(ours, x, y), take_step(exact, x, y), 1e-4)
            for found, wanted in zip(ours.model.parameters(), exact.model.parameters(), strict=True):
                assert_close(found.grad, wanted.grad, 2e-4, scale=0.1)
            for found, wanted in zip(ours.model.state_dict().values(), exact.model.state_dict().values(), strict=True):
                assert_close(found, wanted, 2e-4, scale=0.1)
            assert_close(ours.model.kept, exact.model.kept, 2e-4)
            assert ours.model.kept is None or ours.model.kept.requires_grad


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", CHANGES)
def test_each_change_and_its_repeat(change, way):
    check_changes(way, OPTIMIZERS[len(change) % 2], [change] * 2, random.Random(0))


@pytest.mark.parametrize("seed", range(12))
def test_any_series_of_changes(seed):
    draws = random.Random(seed)
    torch.manual_seed(seed)
    check_changes(list(WAYS)[seed % 3], draws.choice(OPTIMIZERS), draws.choices(list(CHANGES), k=8), draws)


@pytest.fixture
def work(monkeypatch):
    """Each call that is recorded, and each program that is compiled."""
    done = []
    for owner, name in ((recording.Recorder, "record"), (trace.Trace, "compile")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, f=original: done.append(f.__name__) or f(*given))
    return done


def small_step(way, model=None):
    model = model or nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.2), nn.GELU(), nn.Linear(8, 3))
    return model, WAYS[way](model, torch.optim.Adam(model.parameters()))


def batch(size):
    return torch.randn(size, 5), torch.randint(3, (size,))


@pytest.mark.parametrize("way", WAYS)
def test_changing_sizes_and_numbers_are_replayed(way, work):
    model, step = small_step(way)
    for size in range(2, 60):
        if size == 6:
            assert {"record", "compile"} == set(work)
            work.clear()
        model[1].p = 1 / size
        step(*batch(size))
    assert work == []


@pytest.mark.parametrize("way", WAYS)
def test_a_replay_has_the_bits_of_a_first_call(way):
    """So a resumed run, which starts with an empty record, is exact."""
    model, step = small_step(way)
    for size in (4, 9, 30, 7):
        step(*batch(size))
    twin, fresh = small_step(way, ft.accelerate(copy.deepcopy(model), enabled=False))
    data, results = batch(11), []
    for each, take in ((model, step), (twin, fresh)):
        torch.manual_seed(1)
        results.append([take(*data), *(weight.grad for weight in each.parameters())])
    assert all(map(torch.equal, *results))


def test_a_whole_step_needs_no_autograd(monkeypatch):
    _, step = small_step("TrainStep")
    _, update = small_step("function")
    monkeypatch.setattr(torch.autograd, "backward", None)
    for take in (step, update) * 2:
        assert take(*batch(4)).isfinite()


def test_the_record_is_bounded(monkeypatch):
    monkeypatch.setattr(trace, "LARGEST_RECORD", 200)
    sizes, record = [], recording.Recorder.record
    monkeypatch.setattr(
        recording.Recorder, "record", lambda self, *given: sizes.append(self.size) or record(self, *given)
    )

    @ft.accelerate
    def wander(x, turns):
        for turn in turns:
            x = x.sin() if turn else x.cos()
        return x

    draws, x = random.Random(0), torch.randn(3)
    for _ in range(60):
        turns = [draws.random() < 0.5 for _ in range(12)]
        assert_close(wander(x, turns), wander.__wrapped__(x.double(), turns))
    assert len(sizes) > 300 > max(sizes)


HOLDS = {
    "itself": lambda gradient: gradient,
    "a view": lambda gradient: gradient[0],
    "its data": lambda gradient: gradient.data,
    "an array": lambda gradient: gradient.numpy(),
    "a capsule's tensor": torch.from_dlpack,
    "its storage": lambda gradient: gradient.untyped_storage(),
}


@pytest.mark.parametrize("hold", HOLDS)
def test_a_gradient_that_is_kept_is_not_overwritten(hold):
    model, step = small_step("TrainStep")
    for _ in range(3):
        step(*batch(4))
    kept = HOLDS[hold](model[0].weight.grad)
    before = kept.tolist()
    for _ in range(3):
        step(*batch(4))
    assert kept.tolist() == before


def test_a_convolution_is_replayed_for_sizes_nearby(work):
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 3, 3, 2, 1)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    exact = copy.deepcopy(model).double()
    step = ft.TrainStep(model, F.cross_entropy, torch.optim.SGD(model.parameters(), 0.0))
    for number, (size, height) in enumerate(zip(range(17, 25), range(34, 48, 2), strict=False)):
        if number == 2:
            work.clear()
        x, y = torch.randn(size, 3, height, height + 1), torch.randint(3, (size,))
        exact.zero_grad()
        F.cross_entropy(exact(x.double()), y).backward()
        step(x, y)
        assert_close(model[0].weight.grad, exact[0].weight.grad, 2e-4)
    assert work == []
