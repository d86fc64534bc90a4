"""A workload in TensorFlow: channels-last, with fused batch norm and Adam, as one graph. A signal is a flat image."""

from typing import Any

import numpy as np
import tensorflow as tf

from fulltilt.bench.workloads import EPSILON, MOMENTUM, RATE, Array, Workload

VERSION = tf.__version__


def find_device(kind: str, index: int) -> str | None:
    devices = tf.config.list_logical_devices({"cpu": "CPU", "cuda": "GPU"}.get(kind, kind))
    return str(devices[index].name) if index < len(devices) else None


class Trainer:
    def __init__(self, workload: Workload, device: str) -> None:
        self._workload, self._device = workload, device
        x, y = workload.batch()
        with tf.device(device):
            self._x, self._y = tf.constant(self._as_image(x).transpose(0, 2, 3, 1)), tf.constant(y)
            self._weights = [
                tf.Variable(self._as_image(each).transpose(2, 3, 1, 0) if each.ndim > 2 else each)
                for each in workload.weights()
            ]
            self._running = [tf.Variable(tf.zeros((2, stage.channels))) for stage in workload.stages]
            self._optimizer = tf.compat.v1.train.AdamOptimizer(RATE, epsilon=1e-10)
        self._step = tf.function(self._stepped)
        self._last_loss = tf.zeros(())

    def gradients(self) -> list[Array]:
        """In PyTorch's order of dimensions."""
        found = (each.numpy() for each in tf.function(self._differentiate)()[1])
        return [each.transpose(3, 2, 0, 1) if each.ndim == 4 else each for each in found]

    def step(self) -> Any:
        self._last_loss = self._step()
        return self._last_loss

    def wait(self) -> None:
        self._last_loss.numpy()

    def _stepped(self) -> Any:
        loss, gradients = self._differentiate()
        self._optimizer.apply_gradients(zip(gradients, self._weights, strict=True))
        return loss

    def _differentiate(self) -> tuple[Any, list[Any]]:
        with tf.device(self._device), tf.GradientTape() as tape:
            x, is_image = self._x, self._workload.dimensions == 2
            for index, stage in enumerate(self._workload.stages):
                filters, scale, shift = self._weights[3 * index : 3 * index + 3]
                half = [stage.taps // 2] * 2
                padding = [[0, 0], half if is_image else [0, 0], half, [0, 0]]
                x = tf.nn.conv2d(x, filters, stage.stride, padding if stage.stride > 1 else "SAME")
                x, *statistics = tf.compat.v1.nn.fused_batch_norm(x, scale, shift, epsilon=EPSILON)
                self._running[index].assign_add(MOMENTUM * (tf.stack(statistics) - self._running[index]))
                x = tf.nn.relu(x)
                if stage.pool > 1:
                    window = [stage.pool if is_image else 1, stage.pool]
                    x = tf.nn.max_pool2d(x, window, window, "VALID")
            scores = tf.matmul(tf.reduce_mean(x, (1, 2)), self._weights[-2], transpose_b=True) + self._weights[-1]
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(self._y, scores))
        return loss, tape.gradient(loss, self._weights)

    @staticmethod
    def _as_image(values: Array) -> Array:
        return values if values.ndim == 4 else np.expand_dims(values, 2)
