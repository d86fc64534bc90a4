"""`accelerate` on a whole update, and getting the plain model or function back."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from compare import assert_close, logged
from torch import nn

import fulltilt as ft


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 12), nn.Tanh(), nn.Linear(12, outputs))


class Gan:
    """With two optimizers, a schedule, a gradient penalty, clipping and an average of the weights."""

    def __init__(self, dtype):
        torch.manual_seed(0)
        self.generator, self.critic = mlp(3, 5).to(dtype), mlp(5, 1).to(dtype)
        self.average = copy.deepcopy(self.generator)
        self.of_generator = torch.optim.SGD(self.generator.parameters(), 0.05, momentum=0.5)
        self.of_critic = torch.optim.Adam(self.critic.parameters(), 0.01, eps=1e-2)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.of_critic, 0.9)

    def update(self, real, noise):
        fake = self.generator(noise)
        between = (0.3 * real + 0.7 * fake.detach()).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        loss = (self.critic(fake.detach()) - self.critic(real)).mean() + (slope.norm(dim=1) - 1).square().mean()
        self.of_critic.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.critic.parameters(), 0.5)
        self.of_critic.step()
        self.schedule.step()
        self.of_generator.zero_grad()
        F.softplus(-self.critic(fake)).mean().backward()
        self.of_generator.step()
        with torch.no_grad():
            for mean, weight in zip(self.average.parameters(), self.generator.parameters(), strict=True):
                mean.lerp_(weight, 0.1)
        return loss.item()


class DecoratedGan(Gan):
    @ft.accelerate
    def update(self, real, noise):
        return super().update(real, noise)


@pytest.mark.parametrize("is_decorated", [False, True])
def test_an_update_with_several_optimizers(is_decorated):
    exact, ours = Gan(torch.float64), (DecoratedGan if is_decorated else Gan)(torch.float32)
    update = ours.update if is_decorated else ft.accelerate(ours.update)
    for size in (8, 8, 8, 5, 9, 8):
        real, noise = torch.randn(size, 5), torch.randn(size, 3)
        assert update(real, noise) == pytest.approx(exact.update(real.double(), noise.double()), rel=1e-4)
    for name in ("generator", "critic", "average"):
        for found, wanted in zip(*(getattr(each, name).parameters() for each in (ours, exact)), strict=True):
            assert_close(found, wanted, 1e-4)
    with logged() as log:
        update(real, noise)
    assert not {"linear", "tanh", "norm", "addcdiv"} & {name for name, _ in log.fallbacks}


def test_gradients_accumulate_and_a_spent_graph_says_so():
    model = mlp(3, 1)
    exact, x = copy.deepcopy(model).double(), torch.randn(4, 3)

    def backward(model, x):
        (loss := (output := model(x)).square().sum()).backward()
        return output, loss

    for _ in range(3):
        results = ft.accelerate(backward)(model, x)
        backward(exact, x.double())
    assert_close(model[0].weight.grad, exact[0].weight.grad)
    for result in results:
        with pytest.raises(RuntimeError, match="a second time"):
            result.sum().backward()


def test_results_that_pytorch_could_go_back_from_apart_stay_apart():
    def both(actor, critic, x):
        value, action = critic(x), actor(x)
        value.sum().backward()
        return action

    actor, critic, x = mlp(3, 2), mlp(3, 1), torch.randn(4, 3)
    action = ft.accelerate(both)(actor, critic, x)
    assert actor[0].weight.grad is None
    action.sum().backward()
    assert_close(actor[2].bias.grad, torch.full((2,), 4.0))


@ft.accelerate
def doubled(x):
    return 2 * x


def test_a_function_can_be_copied_pickled_and_unwrapped():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert doubled.__name__ == "doubled"
    for duplicate in (copy.deepcopy, lambda function: pickle.loads(pickle.dumps(function))):
        assert ft.accelerate(duplicate(ft.accelerate(F.relu)), enabled=False) is F.relu
    assert ft.accelerate(F.relu, enabled=False) is F.relu


def test_a_generator_is_refused():
    with pytest.raises(TypeError, match="yields"):
        ft.accelerate(lambda: (yield))


@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_the_plain_model_comes_back_with_all_its_parts(precision):
    models = ft.accelerate(nn.ModuleDict({"actor": mlp(3, 2)}), precision=precision)
    models["actor"](torch.randn(4, 3))
    assert b"fulltilt" in pickle.dumps(models)
    assert ft.accelerate(models, enabled=False) is models
    assert b"fulltilt" not in pickle.dumps(models)
    with logged() as log:
        models["actor"](torch.randn(4, 3))
    assert not log.steps


def test_clipping_returns_the_norm_and_a_hook_on_the_step_still_runs():
    model, x, called = mlp(5, 2), torch.randn(8, 5), []
    optimizer = torch.optim.AdamW(model.parameters())

    @ft.accelerate
    def update():
        optimizer.zero_grad()
        model(x).square().sum().backward()
        wanted = nn.utils.get_total_norm([each.grad for each in model.parameters()])
        assert_close(nn.utils.clip_grad_norm_(model.parameters(), 0.1), wanted)
        assert_close(nn.utils.get_total_norm([each.grad for each in model.parameters()]), torch.tensor(0.1))
        optimizer.step()

    for count in range(6):
        if count == 3:
            optimizer.register_step_post_hook(lambda *_: called.append(True))
        update()
    assert len(called) == 3
    assert {int(state["step"]) for state in optimizer.state.values()} == {6}
