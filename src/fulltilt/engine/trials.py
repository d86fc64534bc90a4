"""The runs of a model that `explain` measures. They change neither the model nor what the engine knows of it."""

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fulltilt.engine.lazy.observing import Stopwatch, sole_runner, stopwatch
from fulltilt.engine.lazy.runner import Runner
from fulltilt.engine.nested import tensors_in
from fulltilt.engine.profiler import Profiler, Work
from fulltilt.engine.saved_tensors import preserving_buffers

MOST_ROUNDS, MOST_SECONDS = 25, 2.0  # of a race, which has at least one round


class Race(NamedTuple):
    """Median seconds of a pass."""

    plain: float
    engine: float
    in_plans: float  # a part of the engine's
    steps_aside: bool


class Trials:
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, self._args, self._kwargs = model, args, kwargs
        # This run also warms PyTorch up.
        with self._isolated(None):
            outputs = self._forward(None)
            self._weights = [each for each in model.parameters() if each.requires_grad]
            self.has_backward = bool(outputs and self._weights)
            try:
                self._backward(outputs, list(map(torch.ones_like, outputs)))
            except RuntimeError:  # a reentrant checkpoint insists on writing to `grad`
                self.has_backward = False

    def race(self) -> Race:
        """Plain PyTorch and the engine's replays take turns, so a noisy machine slows them alike."""
        runner, plain, ours = Runner(), list[float](), list[tuple[float, float]]()
        with _set(stopwatch, watch := Stopwatch()):
            self._time(runner)  # it records and compiles
            end = time.perf_counter() + MOST_SECONDS
            while not plain or (len(plain) < MOST_ROUNDS and time.perf_counter() < end):
                for account in runner.accounts.values():
                    account.calls_aside = 0
                plain.append(self._time(None))
                watch.seconds = 0.0
                ours.append((self._time(runner), watch.seconds))
        steps_aside = any(account.calls_aside for account in runner.accounts.values())
        return Race(statistics.median_low(plain), *statistics.median_low(ours), steps_aside)

    def profile(self) -> list[Work]:
        """The work in a replay."""
        runner, profiler = Runner(), Profiler(self._model)
        for _ in range(2):
            with self._isolated(runner), profiler.observing():
                outputs = self._forward(runner)
                with profiler.timing_backward(outputs):
                    self._backward(outputs, list(map(torch.ones_like, outputs)))
            del outputs
        return profiler.work()

    def _time(self, runner: Runner | None) -> float:
        with self._isolated(runner):
            start = time.perf_counter()
            outputs = self._forward(runner)
            paused = time.perf_counter()
            upstream = list(map(torch.ones_like, outputs))
            start += time.perf_counter() - paused
            self._backward(outputs, upstream)
            del outputs
            return time.perf_counter() - start

    def _forward(self, runner: Runner | None) -> list[Tensor]:
        """The outputs that have a gradient."""
        model, args, kwargs = self._model, self._args, self._kwargs
        output = model(*args, **kwargs) if runner is None else runner.run(model, args, kwargs, model.training)
        return [tensor for tensor in tensors_in(output) if tensor.requires_grad]

    def _backward(self, outputs: list[Tensor], upstream: list[Tensor]) -> None:
        if self.has_backward:
            # The inputs, or tensors that the model keeps, may have a graph that is still needed.
            torch.autograd.grad(outputs, self._weights, upstream, retain_graph=True, allow_unused=True)

    @contextmanager
    def _isolated(self, runner: Runner | None) -> Iterator[None]:
        """Without a runner, even an accelerated model runs in PyTorch. Every run draws the same numbers."""
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            with preserving_buffers(self._model), torch.random.fork_rng(devices=[]), _set(sole_runner, runner or self):
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def _set(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
