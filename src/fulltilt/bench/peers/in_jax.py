"""A workload in JAX: channels-last, with the whole step compiled."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fulltilt.bench.workloads import EPSILON, MOMENTUM, RATE, Array, Workload

VERSION = jax.__version__


def find_device(kind: str, index: int) -> Any:
    try:
        return jax.devices(kind)[index]
    except (RuntimeError, IndexError):
        return None


class Trainer:
    def __init__(self, workload: Workload, device: Any) -> None:
        weights, (x, y) = workload.weights(), workload.batch()
        running = [np.zeros((2, stage.channels), np.float32) for stage in workload.stages]
        means, squares = ([np.zeros_like(weight) for weight in weights] for _ in range(2))
        self._state = jax.device_put((weights, means, squares, running, np.float32(0)), device)
        self._batch = jax.device_put((np.moveaxis(x, 1, -1), y), device)
        self._differentiate = jax.value_and_grad(partial(_loss, workload), has_aux=True)
        self._step = jax.jit(self._stepped)

    def gradients(self) -> list[Array]:
        return list(jax.jit(self._differentiate)(self._state[0], *self._batch)[1])

    def step(self) -> Any:
        self._state, loss = self._step(self._state, self._batch)
        return loss

    def wait(self) -> None:
        jax.block_until_ready(self._state)

    def _stepped(self, state: Any, batch: Any) -> Any:
        weights, means, squares, running, count = state
        (loss, statistics), gradients = self._differentiate(weights, *batch)
        count += 1
        means = jax.tree.map(lambda mean, gradient: 0.9 * mean + 0.1 * gradient, means, gradients)
        squares = jax.tree.map(lambda square, gradient: 0.999 * square + 0.001 * gradient**2, squares, gradients)
        weights = [
            weight - RATE * mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
            for weight, mean, square in zip(weights, means, squares, strict=True)
        ]
        running = jax.tree.map(lambda old, new: old + MOMENTUM * (new - old), running, statistics)
        return (weights, means, squares, running, count), loss


def _loss(workload: Workload, weights: list[Any], x: Any, y: Any) -> tuple[Any, list[Any]]:
    count, statistics = workload.dimensions, []
    positions, axes = tuple(range(1, count + 1)), "HW"[:count]
    for index, stage in enumerate(workload.stages):
        filters, scale, shift = weights[3 * index : 3 * index + 3]
        layouts = f"N{axes}C", f"OI{axes}", f"N{axes}C"
        padding = [(stage.taps // 2,) * 2] * count
        x = jax.lax.conv_general_dilated(x, filters, [stage.stride] * count, padding, dimension_numbers=layouts)
        mean, variance = x.mean((0, *positions)), x.var((0, *positions))
        statistics.append(jnp.stack([mean, variance]))
        x = jax.nn.relu((x - mean) * (scale * jax.lax.rsqrt(variance + EPSILON)) + shift)
        if stage.pool > 1:
            window = (1, *[stage.pool] * count, 1)
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
    scores = jax.nn.log_softmax(x.mean(positions) @ weights[-2].T + weights[-1])
    return -jnp.take_along_axis(scores, y[:, None], 1).mean(), statistics
