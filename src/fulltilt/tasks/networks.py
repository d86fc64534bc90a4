"""The built-in networks, sized to the data."""

import math
from collections import OrderedDict
from collections.abc import Callable

from torch import nn

from fulltilt.errors import InputError

MAX_LAYER_WEIGHTS = 1 << 28  # 4 GiB, with the gradient and Adam's two moments


def deep_mnist(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Two 5x5 convolutions and two dense layers: the classic network for MNIST."""
    channels, height, width = input_shape
    if min(height, width) < 4:
        raise InputError(f"deep-mnist needs images of at least 4x4 pixels, not {height}x{width}. Use --model mlp.")
    return _sequence(
        conv1=nn.Conv2d(channels, 32, 5, padding=2),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(32, 64, 5, padding=2),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc1=_dense(64 * (height // 4) * (width // 4), 1024),
        relu3=nn.ReLU(),
        dropout=nn.Dropout(0.5),
        fc2=nn.Linear(1024, num_classes),
    )


def mlp(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """One hidden layer of 32 units."""
    return _sequence(
        flatten=nn.Flatten(), fc1=_dense(math.prod(input_shape), 32), relu=nn.ReLU(), fc2=nn.Linear(32, num_classes)
    )


# Stored runs name these and their layers, so a change of architecture needs a new name.
NETWORKS: dict[str, Callable[[tuple[int, ...], int], nn.Module]] = {"deep-mnist": deep_mnist, "mlp": mlp}


def _sequence(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def _dense(inputs: int, outputs: int) -> nn.Module:
    if inputs * outputs > MAX_LAYER_WEIGHTS:
        raise InputError(
            f"Inputs of this size need a layer of {inputs * outputs:,} weights, over the limit of "
            f"{MAX_LAYER_WEIGHTS:,}. Use smaller images, or your own network with --model FILE.py:FUNCTION."
        )
    return nn.Linear(inputs, outputs)
