"""The ways of training a network that are compared, and how they are timed."""

import random
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from networks import Network
from torch import Tensor

import fulltilt as ft

WAYS = ("default", "tuned", "compile", "accelerate", "TrainStep")
STEPS_PER_ROUND, BATCHES = 3, 4


class Contestant:
    """All start from the same weights, see the same batches, and use cross-entropy and Adam.

    `tuned` is PyTorch with channels-last and fused Adam, and `compile` adds torch.compile to that. `accelerate` is the
    user's own loop with fused Adam.
    """

    def __init__(self, network: Network, way: str) -> None:
        torch.manual_seed(0)
        self.model = model = network.build()
        shape = network.batch_shape
        self.batches = [(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(BATCHES)]
        if way in ("tuned", "compile") and len(shape) == 4:
            model.to(memory_format=torch.channels_last)
            self.batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in self.batches]
        fused = way in ("tuned", "compile", "accelerate") or None
        self.optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=fused)
        self.forward: Callable[[Tensor], Tensor] = model
        if way in ("compile", "accelerate"):
            self.forward = torch.compile(model) if way == "compile" else ft.accelerate(model)
        self.step = ft.TrainStep(model, F.cross_entropy, self.optimizer) if way == "TrainStep" else self._own_loop
        self.seconds: list[float] = []
        self.losses: list[float] = []

    def _own_loop(self, x: Tensor, y: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.forward(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def run(self, steps: int) -> None:
        for _ in range(steps):
            start = time.perf_counter()
            self.losses.append(float(self.step(*self.batches[len(self.seconds) % BATCHES])))
            self.seconds.append(time.perf_counter() - start)


def race(contestants: list[Contestant], seconds: float = 4.0) -> list[float]:
    """Median milliseconds a step. Contestants take turns in short rounds, so a noisy machine slows them alike."""
    for contestant in contestants:
        contestant.run(STEPS_PER_ROUND)
    rounds, end = 0, time.perf_counter() + seconds
    while rounds < 7 or time.perf_counter() < end:
        rounds += 1
        # In a new order each round, since each inherits the caches of the one before.
        for contestant in random.Random(rounds).sample(contestants, len(contestants)):
            contestant.run(STEPS_PER_ROUND)
    return [1e3 * statistics.median(contestant.seconds[STEPS_PER_ROUND:]) for contestant in contestants]
