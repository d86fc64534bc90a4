"""Small models of the kinds that people train on a CPU by choice, each with a batch and a loss."""

import copy
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical, MixtureSameFamily, Normal

RATE = 1e-3
DIFFUSIVITY = 0.1


class Supervised(NamedTuple):
    build: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, Tensor]]
    loss: Callable[[Any, Tensor], Tensor]


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def regression(*shape: int, outputs: int = 1) -> Callable[[], tuple[Tensor, Tensor]]:
    return lambda: (torch.randn(shape), torch.randn(shape[0], outputs))


def adam(model: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), RATE, fused=True)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


class HeatEquation(nn.Module):
    """Physics-informed: at each point (x, t), the source that its temperature would need."""

    def __init__(self) -> None:
        super().__init__()
        self.temperature = perceptron(2, 40, 40, 40, 1, activation=nn.Tanh)

    def forward(self, points: Tensor) -> Tensor:
        points = points.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(self.temperature(points).sum(), points, create_graph=True)
        (curvatures,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
        return slopes[:, 1:] - DIFFUSIVITY * curvatures[:, :1]


class Forecaster(nn.Module):
    """It reads a series, and then feeds on its own forecasts."""

    def __init__(self, width: int = 48, horizon: int = 6) -> None:
        super().__init__()
        self.cell, self.head, self.horizon = nn.LSTMCell(1, width), nn.Linear(width, 1), horizon

    def forward(self, series: Tensor) -> Tensor:
        state = None
        for value in series.split(1, dim=1):
            state = self.cell(value, state)
        forecasts = [self.head(state[0])]
        while len(forecasts) < self.horizon:
            state = self.cell(forecasts[-1], state)
            forecasts.append(self.head(state[0]))
        return torch.cat(forecasts, dim=1)


def mixture_loss(outputs: Tensor, y: Tensor) -> Tensor:
    logits, means, log_deviations = outputs.chunk(3, dim=1)
    mixture = MixtureSameFamily(Categorical(logits=logits), Normal(means, log_deviations.exp()))
    return -mixture.log_prob(y[:, 0]).mean()


def dqn_update() -> Callable[[], Tensor]:
    """Double Q-learning, with clipped gradients and a target network that follows slowly."""
    online = perceptron(8, 128, 128, 4)
    target, optimizer = copy.deepcopy(online), adam(online)
    states, next_states = torch.randn(64, 8), torch.randn(64, 8)
    actions, rewards, goes_on = torch.randint(4, (64, 1)), torch.randn(64, 1), (torch.rand(64, 1) > 0.05).float()

    def update() -> Tensor:
        with torch.no_grad():
            best = online(next_states).argmax(1, keepdim=True)
            wanted = rewards + 0.99 * goes_on * target(next_states).gather(1, best)
        loss = F.smooth_l1_loss(online(states).gather(1, actions), wanted)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(online.parameters(), 10.0)
        optimizer.step()
        with torch.no_grad():
            for slow, quick in zip(target.parameters(), online.parameters(), strict=True):
                slow.lerp_(quick, 0.005)
        return loss.detach()

    return update


def gan_update() -> Callable[[], Tensor]:
    """For points on a circle."""
    generator, judge = perceptron(16, 64, 64, 2), perceptron(2, 64, 64, 1, activation=nn.LeakyReLU)
    of_generator, of_judge = adam(generator), adam(judge)
    angles = 2 * math.pi * torch.rand(128)
    real, yes, no = torch.stack([angles.cos(), angles.sin()], dim=1), torch.ones(128, 1), torch.zeros(128, 1)
    loss_fn = F.binary_cross_entropy_with_logits

    def update() -> Tensor:
        fake = generator(torch.randn(128, 16))
        descend(of_judge, loss_fn(judge(real), yes) + loss_fn(judge(fake.detach()), no))
        return descend(of_generator, loss_fn(judge(fake), yes))

    return update


SUPERVISED = {
    "mlp": Supervised(
        lambda: perceptron(32, 96, 48, 5), lambda: (torch.randn(64, 32), torch.randint(5, (64,))), F.cross_entropy
    ),
    "critic": Supervised(lambda: perceptron(14, 256, 256, 1), regression(256, 14), F.mse_loss),
    "heat-equation": Supervised(HeatEquation, regression(200, 2), F.mse_loss),
    "forecaster": Supervised(Forecaster, regression(32, 24, outputs=6), F.l1_loss),
    "mixture-density": Supervised(
        lambda: perceptron(4, 64, 64, 3 * 5, activation=nn.Tanh), regression(128, 4), mixture_loss
    ),
}
# These are more than a loss and one optimizer's step, so they are accelerated as functions.
UPDATES = {"dqn": dqn_update, "gan": gan_update}
