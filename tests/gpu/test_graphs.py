import copy
import itertools
import os
import random
import types
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler
from torch.utils.checkpoint import checkpoint

import fulltilt as ft
from fulltilt.engine import extension
from fulltilt.engine.step import SplitStep
from fulltilt.errors import InputError

MOMENTUM = partial(SGD, lr=0.05, momentum=0.9)
ADAM = partial(Adam, lr=0.01, eps=1e-4)
STRENGTH = 1.0


def network(*extra):
    features = [nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*features, nn.Dropout(0.2), nn.Linear(288, 5), *extra)


class Pair:
    """The same training through TrainStep and in plain PyTorch."""

    def __init__(self, device, model=None, optimizer=MOMENTUM, loss=F.cross_entropy, precision="float32"):
        self.device, self.loss, self.steps = device, loss, 0
        self.models = [(model or network()).to(device)]
        self.models.append(copy.deepcopy(self.models[0]))
        self.optimizers = [optimizer(each.parameters()) for each in self.models]
        self.step = ft.TrainStep(self.models[0], loss, self.optimizers[0], precision=precision)

    def plain_step(self, x, y):
        self.optimizers[1].zero_grad()
        loss = self.loss(self.models[1](x), y)
        loss.backward()
        self.optimizers[1].step()
        return loss.detach()

    def batch(self, size=6):
        self.steps += 1
        torch.manual_seed(self.steps)
        random.seed(self.steps)
        np.random.seed(self.steps)
        return torch.randn(size, 1, 8, 8, device=self.device), torch.randint(5, (size,), device=self.device)

    def train(self, steps, size=6, after_step=lambda: None):
        losses = [], []
        for _ in range(steps):
            losses[0].append(self.step(*self.batch(size)))
            self.steps -= 1
            losses[1].append(self.plain_step(*self.batch(size)))
            after_step()
        close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)
        close(*losses)  # only now, so that a loss which a later replay overwrote would show
        close(*(model.state_dict() for model in self.models))
        close(*(optimizer.state_dict()["state"] for optimizer in self.optimizers), check_device=False)

    def change(self, action):
        for model, optimizer in zip(self.models, self.optimizers, strict=True):
            action(model, optimizer)


@pytest.mark.parametrize(
    "optimizer",
    [
        ADAM,
        MOMENTUM,
        partial(SGD, lr=0.05),
        partial(SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(AdamW, lr=0.01, eps=1e-4, amsgrad=True, weight_decay=0.1),
    ],
)
def test_replays_train_as_pytorch_does_with_live_rates_and_odd_batches(device, replays, notices, optimizer):
    pair = Pair(device, optimizer=optimizer)
    schedulers = [lr_scheduler.ExponentialLR(each, 0.9) for each in pair.optimizers]
    for steps, size in [(8, 6), (1, 4), (4, 6)]:
        pair.train(steps, size, lambda: [scheduler.step() for scheduler in schedulers])
    assert (replays, notices()) == ([9, 6], [])
    ours, theirs = (each.state_dict()["param_groups"] for each in pair.optimizers)
    assert ours == theirs
    assert type(ours[0]["lr"]) is float
    assert all(parameter.is_contiguous() for parameter in pair.models[0].parameters())


def test_recording_leaves_no_trace_on_the_generator(device, replays):
    pair = Pair(device)
    x, y = pair.batch()
    draws = []
    for step in (pair.step, pair.plain_step):
        torch.manual_seed(1)
        losses = [step(x, y) for _ in range(8)]
        draws.append((losses, torch.rand(3, device=device)))
    torch.testing.assert_close(*draws, rtol=1e-3, atol=1e-4)
    assert replays == [5, 2]


def move_weight(model, optimizer):
    model[5].weight.data = model[5].weight.data * 0.5


def reload(model, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    model.load_state_dict({name: tensor * 0.9 for name, tensor in model.state_dict().items()})


CHANGES = {
    "frozen norm": lambda model, _: model[1].eval(),
    "dropout rate": lambda model, _: setattr(model[4], "p", 0.6),
    "frozen layer": lambda model, _: model[0].requires_grad_(False),
    "new layer": lambda model, _: model.append(nn.Tanh()),
    "moved weight": move_weight,
    "betas": lambda _, optimizer: optimizer.param_groups[0].update(betas=(0.5, 0.9)),
    "decay": lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=0.3),
    "reloaded": reload,
    "state dropped": lambda _, optimizer: optimizer.state.clear(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_recorded_again(device, replays, notices, change):
    pair = Pair(device, optimizer=ADAM)
    pair.train(7)
    pair.change(CHANGES[change])
    pair.train(8)
    assert len(replays) > 2
    assert replays[-1] > 0
    assert notices() == []


@pytest.mark.parametrize(
    ("hook", "reasons"),
    [
        (lambda model, _: model[5].register_forward_hook(lambda layer, args, output: output * 2), []),
        (lambda model, _: model[5].weight.register_hook(lambda gradient: gradient * 2), ["has a hook"]),
        (lambda model, _: model[5].register_full_backward_hook(lambda _, of_x, __: (of_x[0] * 2,)), ["backward hook"]),
    ],
)
def test_a_hook_added_later_runs(device, notices, hook, reasons):
    pair = Pair(device)
    pair.train(7)
    pair.change(hook)
    pair.train(5)
    assert all(reason in notice for reason, notice in zip(reasons, notices(), strict=True))


def test_hooks_of_the_optimizer_run(device, replays):
    pair, calls = Pair(device), []
    pair.train(7)
    pair.optimizers[0].register_step_post_hook(lambda *_: calls.append(1))
    pair.train(3)
    assert (len(calls), replays) == (3, [7, 1])


def global_loss(output, y):
    return STRENGTH * F.cross_entropy(output, y)


@pytest.mark.parametrize("place", ["global", "closure", "attribute", "module", "array", "environment"])
def test_a_value_that_the_loss_reads_stays_live(device, replays, monkeypatch, place):
    strength, settings, array = 1.0, types.SimpleNamespace(strength=1.0), np.ones(1)
    monkeypatch.setitem(globals(), "config", module := types.ModuleType("config"))
    module.strength = 1.0
    losses = {
        "global": global_loss,
        "closure": lambda output, y: strength * F.cross_entropy(output, y),
        "attribute": lambda output, y: settings.strength * F.cross_entropy(output, y),
        "module": lambda output, y: config.strength * F.cross_entropy(output, y),  # noqa: F821
        "array": lambda output, y: float(array[0]) * F.cross_entropy(output, y),
        "environment": lambda output, y: float(os.environ.get("STRENGTH", 1)) * F.cross_entropy(output, y),
    }
    pair = Pair(device, loss=losses[place])
    pair.train(5)
    assert replays == [2]
    strength = settings.strength = module.strength = array[0] = 0.25
    monkeypatch.setitem(globals(), "STRENGTH", 0.25)
    monkeypatch.setenv("STRENGTH", "0.25")
    pair.train(5)


class Later(nn.Module):
    """From its call number `first` on, it does something else."""

    def __init__(self, action, first):
        super().__init__()
        self.action, self.first, self.calls = action, first, itertools.count(1)

    def forward(self, x):
        return self.action(self, x) if next(self.calls) >= self.first else x


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return -STRENGTH * upstream


reverse = Reversed.apply
scripted = torch.jit.CompilationUnit("def doubled(x):\n    return x.tanh() * 2\n").doubled


def kept(layer, x):
    layer.kept = x.detach() * 2
    return x


def with_hook(_, x):
    x.register_hook(lambda gradient: gradient * 3)
    return x


def without_gradient(_, x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x / scale


def in_place(_, x):
    x = x.clone()
    x[:, 0] = x[:, 1].mul_(2)
    return x.max(1, keepdim=True).values + sum(x.chunk(5, 1)) + x


def reseeded(_, x):
    torch.manual_seed(5)
    return x * torch.rand_like(x)


# With what the notice says, where no graph can serve.
ACTIONS = {
    "another number": (lambda _, x: x * 2, None),
    "without gradient": (without_gradient, None),
    "in place": (in_place, None),
    "a branch on a value": (lambda _, x: x * 0.5 if x[0, 0] > 0 else x, "waits for the GPU"),
    "a shape from values": (lambda _, x: x / len((x > 0).nonzero()), "waits for the GPU"),
    "a number from Python": (lambda _, x: x * random.random(), "keeps changing"),
    "a number from NumPy": (lambda _, x: x * np.random.rand(), "keeps changing"),
    "a kept result": (kept, "keeps a tensor"),
    "a hook on a result": (with_hook, "function"),
    "an autograd function": (lambda _, x: reverse(x), "autograd function"),
    "TorchScript": (lambda _, x: scripted(x), "TorchScript"),
    "a checkpoint": (lambda _, x: checkpoint(F.dropout, x.tanh(), use_reentrant=False), "checkpointing"),
    "a reentrant checkpoint": (lambda _, x: checkpoint(F.dropout, x.tanh(), use_reentrant=True), "autograd function"),
    "a seed": (reseeded, "generator"),
    "vmap": (lambda _, x: torch.vmap(torch.tanh)(x.sin()), "transform"),
}


@pytest.mark.parametrize("first", [1, 3, 7])
@pytest.mark.parametrize("name", ACTIONS)
def test_the_models_python_runs_once_in_each_step_whatever_it_does(device, replays, notices, name, first):
    action, reason = ACTIONS[name]
    pair = Pair(device, network(Later(action, first)))
    pair.train(24)
    ours, theirs = (model[-1] for model in pair.models)
    assert next(ours.calls) == next(theirs.calls) == 25
    torch.testing.assert_close(*(getattr(layer, "kept", 0) for layer in (ours, theirs)), rtol=1e-2, atol=1e-3)
    if reason is None:
        assert (replays[-1] > 10, notices()) == (True, [])
    else:
        assert [reason in notice for notice in notices()] == [True]


def test_a_step_that_prints_is_replayed_and_prints(device, replays, capsys):
    Pair(device, network(Later(lambda _, x: print(end=".") or x, 1))).train(8)
    assert (replays, capsys.readouterr().out) == ([5, 2], "." * 16)


def test_an_error_in_a_replayed_step_reaches_the_caller(device, replays):
    pair = Pair(device, network(Later(lambda _, x: x.view(7), 6)))
    pair.train(5)
    with pytest.raises(RuntimeError, match="invalid for input"):
        pair.step(*pair.batch())
    assert pair.models[0][1].num_batches_tracked == 6


def test_gradients_outside_the_optimizer_add_up_as_in_pytorch(device, notices):
    pair = Pair(device, optimizer=lambda parameters: MOMENTUM(list(parameters)[1:]))
    pair.train(6)
    torch.testing.assert_close(*(model[0].weight.grad for model in pair.models), rtol=1e-3, atol=1e-4)
    assert "not in the optimizer" in notices()[0]


def test_a_model_that_changes_after_every_step_stops_being_recorded(device, replays, notices):
    pair = Pair(device)
    pair.train(24, after_step=lambda: pair.change(lambda model, _: setattr(model[4], "p", pair.steps / 100)))
    assert replays == []
    assert ["keeps changing" in notice for notice in notices()] == [True]


@pytest.mark.parametrize("optimizer", [partial(RMSprop, lr=1e-3, eps=1e-3), partial(ADAM, fused=False), ADAM])
def test_an_update_that_cannot_be_replayed_follows_replayed_gradients(device, replays, optimizer):
    pair = Pair(device, optimizer=optimizer)
    schedulers = [lr_scheduler.OneCycleLR(each, 0.002, total_steps=20) for each in pair.optimizers]  # moves momentum
    pair.train(9, after_step=lambda: [scheduler.step() for scheduler in schedulers])
    assert replays == [6]


@pytest.mark.parametrize("faulty_graph", [0, 1])
@pytest.mark.parametrize("fault", ["idle", "out of memory"])
def test_a_faulty_graph_is_never_used(device, recorder_class, monkeypatch, notices, fault, faulty_graph):
    record, numbers = recorder_class.record, itertools.count()

    def faulty_record(self, work):
        replay, result = record(self, work)
        if next(numbers) != faulty_graph:
            return replay, result
        if fault == "out of memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return lambda: None, result

    monkeypatch.setattr(recorder_class, "record", faulty_record)
    Pair(device).train(10)
    assert [("other results" if fault == "idle" else fault) in notice for notice in notices()] == [True]


def test_a_loop_may_make_its_own_gradients_between_replays(device, replays):
    pair = Pair(device, optimizer=ADAM)
    split = SplitStep(pair.models[0], F.cross_entropy, pair.optimizers[0])

    def step(x, y):
        if pair.steps in (1, 8, 9):
            split.clear_gradients()
            loss = F.cross_entropy(split.forward(x), y)
            parameters = list(pair.models[0].parameters())
            for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                parameter.grad = gradient
        else:
            loss = split.compute_gradients(x, y)
        assert split.update()
        return loss.detach()

    pair.step = step
    pair.train(12)
    assert replays == [6, 3]


class Views(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def test_a_model_that_needs_plain_strides_gets_them(device, replays):
    model = network()
    model[3] = Views()
    Pair(device, model).train(5)
    assert replays == [2]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("Connection closed")])
def test_other_errors_reach_the_caller_without_a_second_pass(device, error):
    passes = []

    class Fails(nn.Module):
        def forward(self, x):
            passes.append(x.shape)
            raise error

    pair = Pair(device, network(Fails()))
    with pytest.raises(type(error), match=str(error)):
        pair.step(*pair.batch())
    assert len(passes) == 1


def test_convolutions_run_channels_last_and_tuned_but_leave_no_sign_of_it(device):
    seen = []

    class Looks(nn.Module):
        def forward(self, x):
            seen.append((x.stride(1), torch.backends.cudnn.benchmark))
            return x

    model = nn.Sequential(nn.Conv2d(1, 8, 3), Looks()).to(device)
    step = ft.TrainStep(model, lambda output, _: output.view(-1).mean(), MOMENTUM(model.parameters()))
    step(torch.randn(4, 1, 8, 8, device=device), None)
    assert (seen, torch.backends.cudnn.benchmark) == ([(1, True)], False)


def test_batches_that_are_not_tensors(device, replays):
    pair = Pair(device, loss=lambda output, y: F.cross_entropy(output, y["labels"]))
    tensors = pair.batch

    def batch(size):
        x, y = tensors(size)
        return x, {"labels": y}

    pair.batch = batch
    pair.train(5)
    assert replays == []


@pytest.mark.parametrize("prepare", [ft.accelerate, lambda model: model.append(nn.TransformerEncoderLayer(5, 1, 8))])
def test_other_models_are_replayed(device, replays, notices, prepare):
    (model := network())[4].p = 0  # the stand-in's tensors are the CPU's, where the engine draws masks of its own
    Pair(device, prepare(model), partial(SGD, lr=0.01)).train(5)
    assert (replays, notices()) == ([2], [])


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_is_replayed_and_learns(device, replays, notices, precision):
    if device.type == "cuda" and precision == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    pair = Pair(device, optimizer=ADAM, precision=precision)
    x, y = pair.batch()
    losses = [pair.step(x, y) for _ in range(20)]
    assert losses[-1] < 0.2 * losses[0]
    assert (len(replays), min(replays) > 0, notices()) == (2, True, [])
    before = copy.deepcopy(pair.models[0].state_dict())
    if precision == "float16":
        pair.step(x * 1e6, y)
        torch.testing.assert_close(pair.models[0].state_dict(), before, rtol=0, atol=0)


def test_graphs_can_be_turned_off(device, replays, notices, monkeypatch):
    monkeypatch.setenv("FULLTILT_CUDA_GRAPHS", "0")
    Pair(device, optimizer=ADAM).train(8)
    assert (replays, notices()) == ([], [])
    monkeypatch.setenv("FULLTILT_CUDA_GRAPHS", "off")
    with pytest.raises(InputError, match="Set it to 0"):
        Pair(device)


def test_without_the_extension_nothing_could_guard_a_graph(device, replays, monkeypatch):
    monkeypatch.setattr(extension, "load", lambda: "they cannot be loaded")
    Pair(device, optimizer=ADAM).train(8)
    assert replays == []


def test_a_capture_uses_no_autograd_node_that_an_older_output_keeps_alive(device, replays):
    pair = Pair(device)
    weight = pair.models[0][5].weight
    held, node = (weight + 1).sum(), get_gradient_edge(weight).node
    pair.train(5)
    assert (replays, get_gradient_edge(weight).node is node) == ([2], False)
    weight.grad = None
    held.backward()
    assert weight.grad.eq(1).all()


def test_a_hook_on_such_a_node_runs_at_every_step(device, replays, notices):
    pair, calls = Pair(device), []
    node = get_gradient_edge(pair.models[0][5].weight).node
    node.register_hook(lambda *_: calls.append(1))
    pair.train(6)
    assert (len(calls), replays, ["has a hook" in notice for notice in notices()]) == (6, [], [True])
