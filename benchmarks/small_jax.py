"""Three of the small models in JAX, with the same weights and batch, and each whole step under `jax.jit`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from small_models import DIFFUSIVITY, RATE
from torch import Tensor, nn

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

Layers = list[tuple[jax.Array, jax.Array]]


def perceptron(layers: Layers, x: jax.Array, activation: Callable[[jax.Array], jax.Array] = jax.nn.relu) -> jax.Array:
    for weight, bias in layers[:-1]:
        x = activation(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def classifier_loss(layers: Layers, x: jax.Array, y: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(perceptron(layers, x)), y[:, None], axis=1).mean()


def critic_loss(layers: Layers, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.square(perceptron(layers, x) - y).mean()


def heat_loss(layers: Layers, points: jax.Array, y: jax.Array) -> jax.Array:
    slopes_at = jax.grad(lambda points: perceptron(layers, points, jnp.tanh).sum())
    # Forward over reverse, which is the quickest way to a second derivative in JAX.
    slopes, curvatures = jax.jvp(slopes_at, (points,), (jnp.zeros_like(points).at[:, 0].set(1),))
    return jnp.square(slopes[:, 1:] - DIFFUSIVITY * curvatures[:, :1] - y).mean()


LOSSES = {"mlp": classifier_loss, "critic": critic_loss, "heat-equation": heat_loss}


def trainer(name: str, model: nn.Module, *batch: Tensor) -> Callable[[], jax.Array]:
    """A function that takes a step with Adam, waits for it, and returns the loss."""

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
        layers, means, squares, count = state
        loss, gradients = jax.value_and_grad(LOSSES[name])(layers, x, y)
        count += 1
        means = jax.tree.map(lambda mean, g: BETA1 * mean + (1 - BETA1) * g, means, gradients)
        squares = jax.tree.map(lambda square, g: BETA2 * square + (1 - BETA2) * g * g, squares, gradients)
        rate, correction = RATE / (1 - BETA1**count), 1 - BETA2**count
        layers = jax.tree.map(
            lambda w, m, s: w - rate * m / (jnp.sqrt(s / correction) + EPSILON), layers, means, squares
        )
        return (layers, means, squares, count), loss

    def array(tensor: Tensor) -> jax.Array:
        return jnp.array(tensor.detach().numpy(), device=jax.devices("cpu")[0])

    layers = [(array(each.weight.T), array(each.bias)) for each in model.modules() if isinstance(each, nn.Linear)]
    state = layers, jax.tree.map(jnp.zeros_like, layers), jax.tree.map(jnp.zeros_like, layers), jnp.zeros(())
    x, y = map(array, batch)

    def step() -> jax.Array:
        nonlocal state
        state, loss = update(state, x, y)
        return loss.block_until_ready()  # all the results of one call become ready together

    return step
